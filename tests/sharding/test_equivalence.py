"""Several ranks give the numbers of one process."""

from contextlib import chdir

import pytest
import torch

import longctx
from longctx.cli import app
from tests.sharding.commands import quick_or_slow, run_on_ranks, selected
from tests.tuning import curve

NO_DROPOUT = ["model.dropout=0", "model.attention_dropout=0"]
MODELS = {
    "yoco": ["model.n_layers=4", "model.n_attn_kv_heads=1", "model.activation_checkpointing=true"],
    "yoco_window": [
        "model.sliding_window=11",
        "model.tie_embeddings=true",
        "data.packing=true",
        "data.separate_documents=true",
    ],
    "yoco_packed": ["data.packing=true", "data.separate_documents=true"],
    "yoco_recall": [
        *("model.cross_rope=false", "model.cross_qk_norm=true", "model.scalable_softmax=true"),
        *("model.sliding_window=11", "data.packing=true", "data.separate_documents=true"),
        *("optim.name=muon", "optim.schedule=wsd", "optim.decay_share=0.5"),
    ],
    "yoco_delta": ["model.self_mixer=gated_delta_net", "model.self_loops=2", "model.activation_checkpointing=true"],
    "yoco_indexed": ["model.self_mixer=mamba2", "model.indexer.top_k=16", "model.activation_checkpointing=true"],
    "gpt2": ["model=gpt2_tiny", *NO_DROPOUT],
    "opt": ["model=opt_tiny", "model.embed_dim=16", "model.norm_first=false", *NO_DROPOUT],
    "qwen2": ["model=qwen2_tiny", "model.n_kv_heads=1"],
}
# Unequal token counts, accumulation, clipping that bites, and a length and a vocabulary that do not divide.
SETTINGS = [
    *("data.packing=false", "data.seq_len=127", "data.micro_batch_size=1", "optim.clip_norm=0.05", "optim.eps=1e-5"),
    *("trainer.max_steps=5", "model.vocab_size=267", "data.val_fraction=0.08"),
]
STRATEGIES = {
    "ddp": (2, ["strategy=ddp"]),
    "fsdp": (2, ["strategy=fsdp"]),
    "tp": (2, ["strategy=tp"]),
    "cp": (2, ["strategy=cp"]),
    "fsdp_tp": (4, ["strategy=fsdp_tp"]),
    "cp4": (4, ["strategy=cp"]),
    "cp_fsdp": (4, ["strategy=cp", "strategy.context_parallel=2"]),
    "cp_tp": (4, ["strategy=cp", "strategy.tensor_parallel=2"]),
}
CASES = [
    *((model, strategy) for model in ("yoco", "gpt2", "opt", "qwen2") for strategy in ("ddp", "fsdp", "tp", "fsdp_tp")),
    *((model, strategy) for model in ("yoco", "yoco_window", "yoco_packed") for strategy in ("cp", "cp4")),
    *(("yoco", "cp_fsdp"), ("yoco_window", "cp_tp"), ("qwen2", "cp")),
    *(("yoco_recall", strategy) for strategy in ("ddp", "fsdp", "tp", "cp", "fsdp_tp", "cp_tp")),
    *((model, strategy) for model in ("yoco_delta", "yoco_indexed") for strategy in ("ddp", "fsdp", "tp", "cp_tp")),
]
# `make test` has each family and each way of splitting, though not every pair, and starts two ranks only.
QUICK_CASES = [
    ("yoco", "fsdp"),
    ("gpt2", "ddp"),
    ("opt", "tp"),
    ("qwen2", "tp"),
    ("yoco_packed", "cp"),
    ("yoco_window", "cp"),
    ("yoco_recall", "tp"),
    ("yoco_recall", "cp"),
]
DECODED = ("yoco", "yoco_recall", "gpt2", "qwen2")  # the other tests compare with these runs too
GENERATE = ["generate", "--prompt", "the sea", "--max-new-tokens", "20", "--no-stop-at-eos", "--checkpoint"]
SCORE = ["eval", "perplexity", "--window", "32", "--average", "document", "--checkpoint", "yoco", "--data"]


def on(strategy):
    ranks, overrides = STRATEGIES[strategy]
    return [*overrides, f"trainer.devices={ranks}"]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory, quick, corpus_file):
    """The folder of all runs, and what each command printed."""

    def train(model, name, *more):
        return ["train", *quick, *SETTINGS, *MODELS[model], f"run_dir={name}", *more]

    def alone(*arguments):
        app(list(arguments), standalone_mode=False)

    commands = {2: {}, 4: {}}
    for model, strategy in selected(request, CASES):
        name = f"{model}-{strategy}"
        commands[STRATEGIES[strategy][0]][name] = train(model, name, *on(strategy))
    two, four = commands.values()
    two["relay2"] = ["train", "--resume", "relay", *on("tp"), "trainer.stop_at=2"]
    two["relay3"] = ["train", "--resume", "relay", *on("fsdp"), "trainer.stop_at=3"]
    two["muon_relay"] = ["train", "--resume", "muon_relay", *on("fsdp"), "trainer.stop_at=3"]
    four["relay4"] = ["train", "--resume", "relay", *on("fsdp_tp"), "trainer.stop_at=4"]
    for strategy, group in (("cp", two), ("fsdp_tp", four)):
        group[f"bf16-{strategy}"] = train("yoco", f"bf16-{strategy}", *on(strategy), "trainer.precision=bf16")
    for source in (*DECODED, "shards-2"):
        two[f"generate-{source}"] = [*GENERATE, source, "--world-size", "2"]
    four["generate4"] = [*GENERATE, "shards-2", "--world-size", "4"]
    for flag in ("--world-size", "--devices"):
        two[flag] = [*SCORE, str(corpus_file), flag, "2"]

    folder = tmp_path_factory.mktemp("ranks")
    with chdir(folder):
        for model in sorted({*DECODED, *(model for model, _ in selected(request, CASES))}):
            alone(*train(model, model))
        alone(*train("qwen2", "relay", "trainer.stop_at=1"))
        alone(*train("yoco_recall", "muon_relay", "trainer.stop_at=1"))
        alone("shard", "--world-size", "2", "--checkpoint", "yoco")
        printed = run_on_ranks(2, two)
        if any(item.path == request.path and item.get_closest_marker("slow") for item in request.session.items):
            printed |= run_on_ranks(4, four)
        for relay in ("relay", "muon_relay"):
            alone("train", "--resume", relay, "strategy=single")
    return folder, printed


def assert_same_training(run, single):
    assert min(curve(single, "grad_norm")) > 0.05
    assert curve(run, "tokens") == curve(single, "tokens")
    assert curve(run, "train_loss") == pytest.approx(curve(single, "train_loss"), abs=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(curve(single, "grad_norm"), rel=1e-4)
    assert curve(run, "val_loss")[-1] == pytest.approx(curve(single, "val_loss")[-1], abs=1e-4)
    torch.testing.assert_close(longctx.load(run).state_dict(), longctx.load(single).state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "strategy"),
    quick_or_slow(CASES, QUICK_CASES),
)
def test_training(results, model, strategy):
    assert_same_training(results[0] / f"{model}-{strategy}", results[0] / model)


@pytest.mark.parametrize("steps", [[2, 3], pytest.param([2, 3, 4], marks=pytest.mark.slow)])
def test_a_run_passes_from_one_process_through_tp_fsdp_and_both_and_back(results, steps):
    assert [results[1][f"relay{step}"]["step"] for step in steps] == steps
    assert_same_training(results[0] / "relay", results[0] / "qwen2")


def test_muon_passes_from_one_process_through_fsdp_and_back(results):
    assert results[1]["muon_relay"]["step"] == 3
    assert_same_training(results[0] / "muon_relay", results[0] / "yoco_recall")


@pytest.mark.parametrize("strategy", ["cp", pytest.param("fsdp_tp", marks=pytest.mark.slow)])
def test_mixed_precision(results, strategy):
    mixed, exact = (curve(results[0] / name, "train_loss") for name in (f"bf16-{strategy}", "yoco"))
    assert exact != mixed == pytest.approx(exact, abs=0.02)
    mixed, exact = (curve(results[0] / name, "grad_norm") for name in (f"bf16-{strategy}", "yoco"))
    assert mixed == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((f"generate-{name}", name) for name in DECODED),
        ("generate-shards-2", "yoco"),
        pytest.param("generate4", "yoco", marks=pytest.mark.slow),
    ],
)
def test_decoding(results, cli, name, source):
    assert results[1][name]["token_ids"] == cli(*GENERATE, results[0] / source, "--json").json["token_ids"]


@pytest.mark.parametrize("flag", ["--world-size", "--devices"])
def test_scoring(results, cli, corpus_file, monkeypatch, flag):
    monkeypatch.chdir(results[0])
    expected = cli(*SCORE, corpus_file, "--json").json
    for key in ("perplexity", "bits_per_byte", "scored_tokens", "documents"):
        assert results[1][flag][key] == pytest.approx(expected[key], rel=1e-5)

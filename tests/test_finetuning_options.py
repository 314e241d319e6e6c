"""The effect of each option in docs/finetuning-options.md. A test is named after the options that it covers.

vLLM's are in tests/inference/test_vllm.py, and `enable_tp` is in tests/sharding/test_tuning.py.
"""

import json
import math
from pathlib import Path
from statistics import fmean

import huggingface_hub
import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

import longctx
from longctx.checkpoints.runs import Run
from longctx.data.chat_labels import ChatLabeller
from longctx.models import device_map
from longctx.models.base import LanguageModel
from longctx.models.llama.frequencies import rotary_frequencies
from tests.helpers import assert_close, tiny_config
from tests.tuning import QUICK, base_model, chat, chats, curve, logits_of, newest, read_lines, write_records

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


@pytest.fixture(autouse=True)
def _inputs(_own_directory_and_seed):
    base_model()
    write_records("chats.jsonl", chats())


@pytest.fixture
def tune(cli):
    def run(*overrides, task="lora"):
        settings = [f"task={task}", "checkpoint=base", "data.path=chats.jsonl", "trainer.max_steps=1", "run_dir=run"]
        return cli("train", *QUICK, *settings, *overrides, "--force", "--json").json

    return run


@pytest.fixture
def ask(cli):
    def run(*options):
        common = ["--checkpoint", "base", "--data", "chats.jsonl", "--max-samples", 4, "--result-dir", "out", "--force"]
        result = cli("eval", "generation", *common, "--max-new-tokens", 5, *options, "--json").json
        return [row["prediction"] for row in read_lines(result["predictions"])]

    return run


@pytest.fixture
def calls(monkeypatch):
    """The `input_ids` and `attention_mask` of each call of a model's method, by its name."""

    def watch(method):
        seen, original = [], getattr(LanguageModel, method)

        def note(self, input_ids, *more, **options):
            seen.append((input_ids, options.get("attention_mask")))
            return original(self, input_ids, *more, **options)

        monkeypatch.setattr(LanguageModel, method, note)
        return seen

    return watch


def loaded(*overrides, source="base"):
    return logits_of(longctx.load(source, overrides))


def differ(a, b):
    return (a - b).abs().max() > 1e-2


def adapter_tensors():
    tensors = load_file(newest("run") / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model.model."): tensor for name, tensor in tensors.items()}


def publish(**generation):
    header = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(header | {"generation": generation}))


# Model options


def test_model_name_or_path_model_cache_dir_and_access_token(cli, tune, monkeypatch):
    assert cli("convert", "native-to-hf", "base", "snapshot").status == 0
    requests = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, **given: requests.append(given) or "snapshot")
    assert cli("convert", "hf-to-native", "someone/model", "own", "--cache-dir", "here", "--token", "hf_x1").status == 0
    assert {(request["cache_dir"], request["token"]) for request in requests} == {(Path("here"), "hf_x1")}

    monkeypatch.setenv("HF_TOKEN", "hf_x1")
    tune("checkpoint=someone/model", "optim.lr=1e-9", "eval.log_path=log.jsonl")
    assert_close(loaded(source="run"), loaded())
    assert '"someone/model"' in (newest("run") / "adapter_config.json").read_text()
    assert not any(b"hf_x1" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_dataset_cache_dir(tune):
    tune("data.cache_dir=own")
    assert len(list(Path("own").rglob("scored.bin"))) == 1


def test_data_root(cli, tune, monkeypatch):
    write_records("root/train.jsonl", chats(8))
    write_records("root/sub/valid.jsonl", chats(3))
    tune("data.root=root", "data.path=long-llm:train.jsonl[4]", "data.val_path=long-llm:sub/valid.jsonl")
    assert len(read_lines("run/validation_records.jsonl")) == 3
    score = ["eval", "generation", "--checkpoint", "base", "--method", "perplexity", "--data", "long-llm:train.jsonl"]
    assert cli(*score, "--data-root", "root", "--json").json["counts"]["kept"] == 8
    monkeypatch.setenv("LONGCTX_DATA_ROOT", "root")
    assert cli(*score).status == 0


def test_train_data_and_eval_data(cli, tune):
    write_records("texts.jsonl", [{"text": "the whale"}] * 3)
    write_records("valid.jsonl", chats(2))
    write_records("ids.jsonl", [{"input_ids": [9, 9, 9]}])
    trained = tune("data.path=[texts.jsonl,ids.jsonl]", "data.val_path=valid.jsonl", "optim.lr=1e-9")
    assert curve("run", "tokens") == [3 * len(longctx.load_tokenizer("base").encode("the whale")) + 2]

    alone = tune("data.path=null", "data.val_path=valid.jsonl", "run_dir=null")
    assert alone["metrics"]["loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert not Path("runs").exists()


def test_min_length_and_max_length(tune, calls):
    write_records("texts.jsonl", [{"text": "Z" * length} for length in (3, 6, 30)])
    batches = calls("loss")
    tune("data.path=texts.jsonl", "data.min_length=4", "data.seq_len=10", "data.micro_batch_size=1")
    assert sorted(ids.shape[1] + 1 for ids, _ in batches) == [7, 7, 10, 10]


def test_chat_template(cli, tune, calls):
    tokenizer, batches, prompts = longctx.load_tokenizer("base"), calls("loss"), calls("prefill")
    tune("data.chat_template=mistral", "data.seq_len=128")
    assert tokenizer.decode(batches[0][0][0]).startswith("[INST] ")
    assert cli("generate", "--checkpoint", "base", "--prompt", "cow?", "--chat-template", "llama-2").status == 0
    assert tokenizer.decode(prompts[0][0][0]) == "[INST] cow? [/INST]"


def test_padding_side(tune, calls):
    batches = calls("loss")
    right, left = (tune(f"data.padding_side={side}") for side in ("right", "left"))
    (right_ids, right_mask), (left_ids, mask) = batches
    assert (mask[:, 0].all(), mask[:, -1].all()) == (False, True)
    assert right_mask.equal(mask.flip(1))
    assert right_ids[mask.flip(1).bool()].equal(left_ids[mask.bool()])
    assert (left["train_loss"], left["val_loss"]) == pytest.approx((right["train_loss"], right["val_loss"]), rel=1e-4)


def test_attn_impl():
    def kernels(backend):
        with torch.profiler.profile() as profile:
            logits = longctx.load("base", [f"model.backend={backend}"])(torch.arange(30)[None])  # with gradients
        return logits, any("scaled_dot_product" in event.name for event in profile.events())

    (sdpa, fused), (eager, also_fused) = kernels("auto"), kernels("reference")
    assert (fused, also_fused) == (True, False)
    assert_close(sdpa, eager)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_dtype(name, dtype):
    model = longctx.load("base", [f"model.dtype={name}", f"model.compute_dtype={name}"])
    assert {each.dtype for each in (*model.parameters(), logits_of(model))} == {dtype}
    with pytest.raises(longctx.LongctxError, match="dtype=half is not valid"):
        longctx.load("base", ["model.dtype=half"])


def test_device_map_and_cpu(cli, ask, monkeypatch):
    assert_close(loaded("model.device_map=auto"), loaded())
    expected = ask()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (
        "PyTorch sees 0 GPUs"
        in cli("eval", "generation", "--checkpoint", "base", "--data", "chats.jsonl", "--device", "cuda").error
    )
    assert ask("--device", "cpu") == expected

    # The meta device stands in for a second one.
    monkeypatch.setattr("longctx.loading.modules.spread", lambda *_: [device_map.CPU, torch.device("meta")])
    monkeypatch.setattr("longctx.loading.modules.available_memory", lambda _: 2**30)
    model = longctx.load("base", ["model.device_map=auto"])
    assert all(each.is_meta == ("layers.1." in name) for name, each in model.named_parameters())


def test_batch_size(ask, calls):
    prompts = calls("prefill")
    assert ask() == ask("--batch-size", 3)
    assert [len(ids) for ids, _ in prompts] == [1, 1, 1, 1, 3, 1]


@pytest.mark.parametrize(
    "rope",
    [
        ["model.rope_theta=50"],
        ["model.rope_method=linear", "model.rope_factor=4"],
        ["model.rope_method=dynamic", "model.rope_factor=4", "model.max_position_embeddings=8"],
        ["model.rope_method=yarn", "model.rope_factor=4", "model.max_position_embeddings=8"],
        ["model.rope_method=llama3", "model.rope_factor=4", "model.max_position_embeddings=8"],
        ["model.sliding_window=3"],
    ],
    ids=" ".join,
)
def test_rope_theta_rope_method_rope_factor_max_position_embeddings_and_mistral_sliding_window(cli, tune, rope):
    plain = tune()["train_loss"]
    assert abs(tune(*rope, "optim.lr=1e-9")["train_loss"] - plain) > 1e-3
    assert differ(loaded(*rope), loaded())
    assert_close(loaded(source="run"), loaded(*rope))
    assert cli("convert", "native-to-hf", "run", "hf").status == 0
    assert_close(logits_of(transformers.AutoModelForCausalLM.from_pretrained("hf")), loaded(*rope))


def test_rope_method_yarn_with_the_authors_constants():
    d, base, f, length = 64, 1e4, 4, 4096
    own = {"rope_beta_fast": 128, "rope_beta_slow": 2, "rope_attention_factor": 1 + 0.07 * math.log(f)}
    config = tiny_config("llama", head_dim=d, rope_method="yarn", rope_factor=f, max_position_embeddings=length, **own)
    low, high = (d / 2 * math.log(length / (2 * math.pi * beta)) / math.log(base) for beta in (128, 2))
    pairs = torch.arange(d // 2).double()
    share = ((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
    frequencies, magnitude = rotary_frequencies(config, 1)
    torch.testing.assert_close(frequencies, base ** (-2 * pairs / d) * (1 - share + share / f))
    assert magnitude == own["rope_attention_factor"]


def test_lora_and_lora_unload(tune):
    adapter = f"adapter.path={tune()['checkpoint']}"
    merged, apart = (longctx.load("base", [adapter, f"adapter.merge={merge}"]) for merge in (True, False))
    assert differ(logits_of(merged), loaded())
    assert_close(logits_of(merged), logits_of(apart))
    assert merged.state_dict().keys() == longctx.load("base").state_dict().keys() != apart.state_dict().keys()


def test_load_in_4_bit(tune, capsys):
    four_bit, plain = longctx.load("base", ["model.load_in_4_bit=true"]), longctx.load("base")
    sizes = [sum(each.nbytes for each in model.model.layers.state_dict().values()) for model in (four_bit, plain)]
    assert sizes[0] < sizes[1] / 7
    tune("model.load_in_4_bit=true", "optim.lr=1e-9")
    assert differ(logits_of(four_bit), loaded())
    assert_close(loaded(source="run"), logits_of(four_bit))
    assert_close(loaded("model.load_in_4_bit=false", source="run"), loaded())
    requantised = longctx.load("run", ["adapter.merge=true"])
    assert requantised.state_dict().keys() == four_bit.state_dict().keys()
    assert "quantized again" in capsys.readouterr().err


def test_max_new_tokens(cli, ask):
    def length(*options):
        result = cli("generate", "--checkpoint", "base", "--prompt", "a", "--no-stop-at-eos", *options, "--json")
        return len(result.json["token_ids"])

    assert length() == 64
    publish(max_new_tokens=7)
    assert (length(), length("--max-new-tokens", 3)) == (7, 3)
    assert sum(map(len, ask("--max-new-tokens", 1))) < sum(map(len, ask()))


def test_do_sample_temperature_and_top_p(ask):
    greedy, sampled = ask(), ask("--do-sample")
    assert greedy != sampled != ask("--do-sample", "--seed", 1)
    assert sampled == ask("--temperature", 1) != ask("--temperature", 0.3)
    assert greedy == ask("--top-p", 1e-6) == ask("--no-do-sample", "--temperature", 1)
    publish(do_sample=True, temperature=0.3)
    assert (ask(), ask("--do-sample")) == (greedy, ask("--temperature", 0.3))
    assert ask("--do-sample", "--temperature", 1) == sampled


# Training options


def test_output_dir(tune):
    assert tune("run_dir=a/b", "model.rope_theta=77")["checkpoint"] == "a/b/checkpoints/step-0000001"
    assert Run(Path("a/b")).experiment().model["rope_theta"] == 77


def test_per_device_train_batch_size_and_per_device_eval_batch_size(tune, calls):
    training, validation, asking = calls("loss"), calls("token_losses"), calls("prefill")
    tune("data.micro_batch_size=2", "eval.batch_size=3", "eval.method=generation", "eval.max_new_tokens=2")
    assert [[len(ids) for ids, _ in seen] for seen in (training, validation, asking)] == [[2, 2], *[[3, 1] * 2] * 2]


class OwnLogger(CSVLogger):
    pass


@pytest.mark.parametrize("name", ["csv", "CSVLogger", f"{__name__}.OwnLogger"])
def test_report_to(tune, name):
    tune(f"logger={name}", "logger.args.version=7")
    (table,) = Path("run").glob("*/version_7/metrics.csv")
    assert {"train_loss", "val_loss"} <= set(table.read_text().splitlines()[0].split(","))


def test_eval_method_perplexity_is_a_mean_over_records(tune):
    result, model = tune(), longctx.load("run")
    labeller, rows = ChatLabeller(longctx.load_tokenizer("run")), []
    for record in chats()[-4:]:
        ids, scored = map(torch.tensor, labeller.encode(record["messages"]))
        losses = torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")
        rows.append(losses[scored[1:]].tolist())
    assert result["validation"] == pytest.approx({"perplexity": math.exp(fmean(map(fmean, rows)))}, rel=1e-5)
    assert result["val_loss"] == pytest.approx(fmean(loss for row in rows for loss in row), rel=1e-5)


def test_eval_method_generation_and_metrics(cli, tune):
    write_records("sounds.jsonl", [{"messages": chat("cow?", "moo")}, {"messages": chat("owl?", "hoot hoo")}] * 2)
    questions = [{"messages": chat("cow?", "Moo!", "and?", "no")}, {"prompt": "owl?", "answers": ["no", "hoo hoot"]}]
    Path("questions.json").write_text(json.dumps(questions))
    data = [
        "data.path=sounds.jsonl",
        "data.val_path=questions.json",
        "eval.method=generation",
        "eval.max_new_tokens=12",
    ]
    scores = tune(*data, "trainer.max_steps=30", "trainer.val_every=20", task="finetune")["validation"]
    expected = {"rouge-1": 1, "rouge-2": 0, "rouge-l": 0.75, "f1": 1}
    assert scores == pytest.approx(expected | {"perplexity": scores["perplexity"]})
    assert len(curve("run", "val_f1")) == 3
    assert read_lines("run/results/step-0000030/questions.result.jsonl") == [
        {"prediction": "moo", "target": "Moo!", "index": 0},
        {"prediction": "hoot hoo", "target": ["no", "hoo hoot"], "index": 1},
    ]

    alone = ["eval", "generation", "--checkpoint", "run", "--json"]
    assert cli(*alone, "--metric", "f1", "--result-dir", "out").json["metrics"] == {"f1": 1}
    assert cli(*alone).json["metrics"] == pytest.approx(expected)
    assert "--force" in cli(*alone, "--result-dir", "out").error
    assert "'rouge' or 'f1'" in cli(*alone, "--metric", "bleu").error


@pytest.mark.parametrize("method", ["perplexity", "generation"])
def test_eval_min_length_eval_max_length_and_max_eval_num(cli, tune, calls, method):
    write_records("valid.jsonl", [{"prompt": "Z" * length, "answer": "Z"} for length in (1, 20, 60, 21, 22)])
    rows = calls("token_losses" if method == "perplexity" else "prefill")
    limits = ["eval.min_length=20", "eval.max_length=50", "eval.max_samples=4", "eval.batch_size=1"]
    tune("data.val_path=valid.jsonl", f"eval.method={method}", *limits)
    (letter,) = longctx.load_tokenizer("base").encode("Z")
    assert sorted(int((ids == letter).sum()) - (method == "perplexity") for ids, _ in rows) == [20, 20, 21, 21]

    flags = ["--min-length", 20, "--max-length", 50, "--max-samples", 4, "--method", method, "--json"]
    counts = cli("eval", "generation", "--checkpoint", "base", "--data", "valid.jsonl", *flags).json["counts"]
    assert [counts[name] for name in ("records", "kept", "too_short", "too_long")] == [4, 2, 1, 1]


def test_lora_tune_lora_targets_and_lora_extra_params(tune):
    def changed():
        before, after = (longctx.load(source).state_dict() for source in ("base", "run"))
        return {name.split(".")[-2] for name in before if not before[name].equal(after[name])}

    tune()
    assert changed() == {"q_proj", "k_proj", "v_proj", "o_proj"}
    tune("task.lora.targets=[mlp.up_proj]", "task.lora.extra_params=[embed_tokens,norm]")
    assert changed() == {"up_proj", "embed_tokens", "norm", "input_layernorm", "post_attention_layernorm"}
    assert {"embed_tokens.weight", "layers.1.input_layernorm.weight"} < adapter_tensors().keys()
    tune(task="finetune")
    assert {"down_proj", "lm_head"} < changed()


def test_lora_rank_and_lora_alpha(tune):
    tune("task.lora.rank=5", "task.lora.alpha=15")
    a, b = (adapter_tensors()[f"layers.0.self_attn.k_proj.lora_{name}.weight"] for name in "AB")
    assert (a.shape, b.shape) == ((5, 32), (16, 5))
    before, after = (longctx.load(source).model.layers[0].self_attn.k_proj.weight for source in ("base", "run"))
    assert differ(before, after)
    assert_close(after, before + 3 * b @ a)


def test_lora_dropout(tune):
    def losses(dropout):
        tune(f"task.lora.dropout={dropout}", "trainer.max_steps=2")
        return curve("run", "train_loss")

    (first, second), (also_first, other_second) = losses(0), losses(0.5)
    assert (first == also_first, second == other_second) == (True, False)  # B starts at zero, and the base keeps all
    assert loaded("adapter.merge=false", source="run").equal(loaded("adapter.merge=false", source="run"))


def test_log_path(cli, tune):
    trained = tune("eval.log_path=logs/metrics.log", "trainer.max_steps=2", "trainer.val_every=1")
    alone = [
        cli("eval", name, "--checkpoint", "run", "--log-path", "logs/metrics.log", "--json").json
        for name in ("generation", "perplexity")
    ]
    at_start, *entries = read_lines("logs/metrics.log")
    assert at_start["metrics"]["loss"] == trained["val_loss_at_start"]
    assert [entry["step"] for entry in entries] == [1, 2, None, None]
    assert {tuple(entry) for entry in entries} == {("time", "command", "options", "step", "metrics")}
    assert (entries[1]["metrics"]["loss"], entries[2]["metrics"]) == (trained["val_loss"], alone[0]["metrics"])
    assert entries[0]["options"]["task"]["lora"]["rank"] == 32
    assert entries[3]["command"].startswith("longctx eval perplexity --checkpoint run")

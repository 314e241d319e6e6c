import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx.cache.layer import below
from longctx.compression import calibration
from longctx.compression.scorer import fit_scorer
from longctx.models.eviction.learned import SCORER, KeyScorer
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose, random_ids, saved, tiny_model
from tests.processes import Forked
from tests.sharding.commands import run_on_ranks
from tests.test_files import contents, files_of_at_most, killed_command

COMPRESS = ["compress", "source", "out", "--data", "text.txt", "compress.tail=16", "compress.samples=1"]
COMPRESS += ["compress.gate_steps=2", "compress.fill_tokens=900", "compress.scorer_tokens=500", "--json"]
GENERATE = ["generate", "--prompt", prose(30), "--max-new-tokens", "8", "--no-stop-at-eos", "--checkpoint"]


def source(variant="llama", **settings):
    Path("text.txt").write_text(prose(900))
    model = tiny_model(variant, vocab_size=264, **settings)
    saved(model, "source", open_tokenizer("bytes"))
    return model


@pytest.mark.parametrize(
    "variant",
    [
        "llama",
        "mistral",
        "gemma3",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen2", "qwen3", "smollm3", "phi3")),
    ],
)
def test_a_wide_budget_gives_a_smaller_cache_and_a_report(cli, variant):
    source(variant)
    result = cli(*COMPRESS, "compress.max_kl=9").json
    assert (result["split"], result["keep"], result["full_heads"]) == (1, None if variant == "mistral" else 0.1, None)
    assert result["results"][0]["kl"] == pytest.approx(0, abs=1e-6)
    assert result["results"][1]["kl"] > (1e-6 if variant == "mistral" else 1e-3)  # its own window is within the tail
    assert result["results"][0]["retrieval_error"] == 0 < result["results"][1]["retrieval_error"]
    assert json.loads(Path("out/report.json").read_text())["tried"]
    assert Path("out/report.png").read_bytes().startswith(b"\x89PNG")
    assert cli(*GENERATE, "out").status == 0


def test_with_every_step_off_it_is_the_source(cli):
    model, ids = source(), random_ids(1, 50)
    assert cli(*COMPRESS, "compress.full_heads=all", "compress.split=off", "compress.cache_dtype=auto").status == 0
    assert longctx.load("out").prefill(ids).equal(model.prefill(ids))
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("out", "source")), rtol=0, atol=0)


def test_a_tight_budget_gets_a_milder_result_or_a_refusal_from_the_stored_measurements(cli, monkeypatch):
    source(n_layers=4)  # the layer at the split is a linear function of the stream, so filling it alone is exact
    result = cli(*COMPRESS, "compress.max_kl=0.001").json
    assert (result["split"], result["keep"], result["results"][1]["kl"] < 0.001) == (3, None, True)
    monkeypatch.delattr(calibration, "predict")
    assert cli(*COMPRESS, "compress.max_kl=0.001", "--force").json["results"][1]["kl"] == result["results"][1]["kl"]


def test_a_budget_that_nothing_meets_writes_nothing(cli):
    source()
    assert "No choice meets the budget" in cli(*COMPRESS, "compress.max_kl=1e-12").error
    assert "Lower it" in cli(*COMPRESS, "compress.full_heads=5").error
    assert "cannot test a window of 500" in cli(*COMPRESS, "compress.window=500").error
    assert "Drop one" in cli(*COMPRESS, "compress.window=50", "compress.keep=0.5").error
    assert "Did you mean compress.max_kl" in cli(*COMPRESS, "compress.maxkl=5").error
    assert "nf4 cannot be stored" in cli(*COMPRESS, "model.quantization=nf4").error
    assert not Path("out").exists()


def test_without_data_the_model_writes_its_own_and_the_result_evicts_until_told_not_to(cli):
    model, ids = source(), random_ids(1, 200)
    command = [each for each in COMPRESS if each not in ("--data", "text.txt")]
    assert cli(*command, "compress.max_kl=9", "compress.split=off", "compress.cache_dtype=auto").json["keep"] == 0.1
    assert longctx.load("out").config.approximations == ["learned eviction to 10%"]
    assert not longctx.load("out").prefill(ids).allclose(model.prefill(ids), atol=0.01)
    for off in (["model.eviction.keep=1"], ["model.compression=null"]):
        assert longctx.load("out", off).prefill(ids).equal(model.prefill(ids))


def test_the_scorer_learns_what_it_is_shown():
    inputs = 5 + torch.randn(41_000, 16) * torch.logspace(-2, 2, 16)
    targets = torch.stack([100 * inputs[:, 0], (inputs[:, -1] - 5).abs() / 100], 1)
    parameters = fit_scorer({1: [(inputs[:40_000], targets[:40_000])]}, layers=3, width=32, seed=0)
    (scorer := KeyScorer(3, 2, 4, 32)).load_state_dict(below(parameters, f"{SCORER}."))
    assert ((scorer(inputs[40_000:], 1) - targets[40_000:]).square().mean(0) < 0.1 * targets.var(0)).all()


def test_a_model_that_cannot_evict_gets_windowed_heads(cli):
    source(rope_method="dynamic", rope_factor=2)
    result = cli(*COMPRESS, "compress.max_kl=9").json
    assert (result["keep"], result["full_heads"], result["window"]) == (None, 0, result["length"] // 8)
    assert "follow a text's length" in cli(*COMPRESS, "compress.keep=0.5", "--force").error


@pytest.mark.parametrize("half", ["compress.full_heads=2", "compress.keep=0.5"])
def test_the_result_is_a_model_like_any_other_or_is_refused_by_name(cli, half):
    source()
    assert cli(*COMPRESS, "compress.max_kl=9", half, "compress.cache_dtype=auto").status == 0
    small, dense = (cli("plan", "--checkpoint", name, "--context", 500, "--json").json for name in ("out", "source"))
    assert 2 * small["cache_bytes_per_token"] == dense["cache_bytes_per_token"]
    assert small["prefill_flops"] < 0.6 * dense["prefill_flops"]
    assert cli("eval", "perplexity", "--checkpoint", "out", "--data", "text.txt").status == 0
    assert cli("shard", "--world-size", 2, "--checkpoint", "out").status == 0
    split = run_on_ranks(2, {"generate": [*GENERATE, "shards-2", "--world-size", "2"]})["generate"]
    assert split["token_ids"] == cli(*GENERATE, "out", "--json").json["token_ids"]
    refusal = cli("convert", "native-to-hf", "out").error
    assert (refusal.count("model.compression=null"), ". " in refusal, len(refusal) < 200) == (1, False, True)
    assert "cannot be trained" in cli("train", "task=lora", "checkpoint=out", "data.path=text.txt").error
    assert "compresses its cache already" in cli("compress", "out", "again").error


def test_a_narrow_caches_rounding_does_not_count_against_the_split(cli):
    source()
    narrow = [*COMPRESS, "compress.cache_dtype=int4", "compress.full_heads=all", "--force"]
    rounding = cli(*narrow, "compress.split=off", "compress.max_kl=9").json["results"][1]["kl"]
    assert cli(*narrow, f"compress.max_kl={2 * rounding}").json["split"] == 1


def test_the_report_is_of_the_weights_that_are_stored(cli):
    source()
    _, stored, unquantized = cli(*COMPRESS, *FIXED, "compress.keep=1", "model.quantization=int4").json["results"]
    assert stored["approximations"] == longctx.load("out").config.approximations
    assert stored["approximations"] == ["int4 weights", *unquantized["approximations"]]
    assert stored["kl"] > 2 * unquantized["kl"]


FIXED = ["compress.keep=0.5", "compress.split=1", "compress.max_kl=9"]


@pytest.mark.parametrize("call", [*(pytest.param(call, marks=pytest.mark.slow) for call in (1, 7, -8)), -2, -1])
def test_killed_as_it_writes_it_leaves_its_whole_result_or_none(cli, monkeypatch, call):
    """The calls are those that publish a file: of the measurements first, and then of the checkpoint."""
    source()
    monkeypatch.setenv("LONGCTX_CACHE", "straight")
    calls = []
    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *given, real=real: calls.append(given) or real(*given))
        assert cli(*COMPRESS, *FIXED).status == 0
    expected = Path("out").rename("expected")

    monkeypatch.setenv("LONGCTX_CACHE", "killed")
    with Forked(killed_command, call % len(calls), *COMPRESS, *FIXED) as process:
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert Path("out").exists() == (call == -1)
    if call != -1:
        assert cli(*COMPRESS, *FIXED).status == 0
    for name in ("config.json", "model.safetensors"):
        assert Path("out", name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.parametrize("room", [1000, 50_000], ids=["for no measurement", "for no checkpoint"])
def test_out_of_disk_it_says_so_and_leaves_no_result(cli, monkeypatch, room):
    source()
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    with files_of_at_most(room):
        outcome = cli(*COMPRESS, *FIXED)
    assert ("Free some space" in outcome.error, Path("out").exists(), list(Path().rglob(".*partial"))) == (1, 0, [])
    assert cli(*COMPRESS, *FIXED).status == 0


def test_a_damaged_measurement_is_made_again(cli, monkeypatch):
    source()
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    assert cli(*COMPRESS, *FIXED).status == 0
    whole = contents("cache")
    for path in Path("cache/compress").glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    assert cli(*COMPRESS, *FIXED, "--force").status == 0
    assert contents("cache") == whole != {}

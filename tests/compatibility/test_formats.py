"""What a release stored opens whole in every later one. The folders here are never edited: see README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx.checkpoints.migrations import differences_v1, identity_v1
from longctx.errors import CheckpointError
from tests.helpers import assert_close

FORMAT_1 = Path(__file__).parent / "format_1"
EXPECTED = load_file(FORMAT_1 / "expected.safetensors") | load_file(FORMAT_1 / "expected_more.safetensors")
EXPECTED |= load_file(FORMAT_1 / "expected_avx2.safetensors")
TEXT = "the captain saw a whale, 世界"


@pytest.fixture(autouse=True)
def _a_copy():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["checkpoint", "run", "shards", "adapter"])
def test_a_model_has_its_logits_and_its_tokenizer(name):
    ids = torch.tensor([longctx.load_tokenizer(name).encode(TEXT)])
    assert ids.equal(EXPECTED[f"{name}.ids"])
    assert_close(longctx.load(name)(ids)[0, -1], EXPECTED[f"{name}.logits"])


def test_the_run_resumes_with_its_optimizer_and_its_order_of_samples(cli):
    assert cli("eval", "perplexity", "--checkpoint", "run").status == 0
    assert cli("train", "--resume", "run", "--json").json["step"] == 4
    assert_close(longctx.load("run")(EXPECTED["run.ids"])[0, -1], EXPECTED["resumed.logits"])


def test_the_shards_merge(cli):
    assert cli("merge", "shards", "merged").status == 0
    assert_close(longctx.load("merged")(EXPECTED["shards.ids"])[0, -1], EXPECTED["shards.logits"])


def test_the_saved_cache_goes_on(cli):
    generate = ["generate", "--checkpoint", "checkpoint", "--no-stop-at-eos", "--max-new-tokens", 8, "--json"]
    assert cli(*generate, "--cache", "text.cache").json["token_ids"] == EXPECTED["cache.tokens"].tolist()


@pytest.mark.parametrize(
    "header",
    [
        *("checkpoint/config.json", "checkpoint/longctx_tokenizer.json", "run/run.json", "shards/manifest.json"),
        "adapter/longctx_adapter.json",
    ],
)
def test_a_newer_format_is_refused_by_name(header):
    path = Path(header)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 9, "model": "of the future"}))
    with pytest.raises(CheckpointError, match=f"{header} has format version 9.*Upgrade"):
        longctx.load_tokenizer(path.parent)


def test_a_newer_run_is_not_resumed_and_a_newer_cache_not_read(cli):
    Path("run/run.json").write_text('{"format_version": 2}')
    assert "run.json has format version 2" in cli("train", "--resume", "run").error
    cache = Path("text.cache")
    cache.write_bytes(cache.read_bytes().replace(b'format_version\\": 1', b'format_version\\": 9'))
    assert "text.cache has format version 9" in cli("generate", "--checkpoint", "checkpoint", "--cache", cache).error


@pytest.mark.parametrize("name", ["yoco", "yoco_window", "mistral", "beacon", "beacon_append", "gpt2"])
def test_each_kind_of_cache_goes_on(name):
    model = longctx.load(f"caches/{name}")
    cache = longctx.load_cache(model, f"caches/{name}.cache")
    assert_close(model(EXPECTED["caches.ids"], cache=cache)[:, -1], EXPECTED[f"caches.{name}"])


def test_a_setting_that_is_newer_than_a_cache_counts_as_its_default():
    model = longctx.load("caches/mistral")
    stored = {name: value for name, value in identity_v1(model).items() if name != "rope_truncate"}
    assert differences_v1(stored, identity_v1(model)) == []
    assert differences_v1(stored, identity_v1(model) | {"rope_truncate": False}) == ["rope_truncate"]


@pytest.mark.parametrize("run", ["beacon_run", "four_bit_run", "routers_run"])
def test_each_task_resumes(cli, run):
    for path in (Path(run, "run.json"), Path(run, "config.yaml")):
        path.write_text(path.read_text().replace("$FOLDER", str(Path.cwd())))
    assert cli("train", "--resume", run, "--json").json["step"] == 4
    ids = torch.arange(5, 21)[None]
    losses = longctx.load(run).token_losses(ids[:, :-1], ids[:, 1:], as_decoded=True)
    torch.testing.assert_close(losses, EXPECTED[f"{run}.resumed"], atol=1e-3, rtol=1e-3)  # Adam magnifies rounding


def test_ruler_goes_on(cli):
    shutil.copytree(FORMAT_1.with_name("ruler_1"), "ruler/stored")
    before = Path("ruler/stored/trials.jsonl").read_text()
    cells = ["--length", 500, "--task", "vt", "--task", "niah_single_2", "--haystack", "text.txt", "--no-chat"]
    # A third sample of each is new, and the needles in prose have changed since.
    assert "4 of 6 samples to run" in cli("eval", "ruler", "--checkpoint", "checkpoint", *cells, "--samples", 3).err
    assert Path("ruler/stored/trials.jsonl").read_text().startswith(before)


def test_the_needle_test_goes_on(cli):
    cell = ["--length", 160, "--depth", 0.5, "--trials", 3, "--haystack", "text.txt", "--no-chat"]
    assert "1 of 3 trials to run" in cli("eval", "needle", "--checkpoint", "checkpoint", *cell, "--out", "needle").err

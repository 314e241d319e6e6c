"""Quantized and compressed models, their caches, and sweeps open as they were first written. See README.md."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx.compression import gates
from longctx.compression.calibration import Calibration
from longctx.compression.settings import CompressSettings
from longctx.compression.teacher import Teacher
from longctx.errors import CheckpointError
from longctx.inference.prefix_files import open_folder
from longctx.loading.sources import open_checkpoint
from longctx.tokenizers import open_tokenizer
from tests.helpers import assert_close
from tests.inference.scheduling import ask, scheduler_for

FORMAT_2 = Path(__file__).parent / "format_2"
IDS = torch.arange(40)[None] * 7 % 31
CACHES = {"bf16": "quantized", "int8": "quantized", "int4": "quantized", "compressed": "compressed"}
SWEEP = ["train", "--multirun", "optim.lr=1e-3,3e-3", "run_dir=sweep", "data.path=text.txt", "tokenizer=bytes"]
SWEEP += ["model=llama_tiny", "model.dim=8", "model.hidden_dim=8", "model.n_heads=2", "model.n_layers=1"]
SWEEP += ["data.seq_len=16", "optim.warmup_steps=1", "trainer.max_steps=2", "trainer.precision=fp32", "--json"]


@pytest.fixture
def expected():
    shutil.copytree(FORMAT_2, ".", dirs_exist_ok=True)
    return load_file("expected.safetensors")


def load(name, *overrides):
    """With the formulas, since each instruction set's kernels round in their own way."""
    return longctx.load(name, ["model.backend=reference", *overrides])


def model_of_cache(name):
    return load(CACHES[name], *[f"model.cache_dtype={name}"] * (name != "compressed"))


def calibration():
    model = load("compressed", "model.compression=null").requires_grad_(False)
    checkpoint = replace(open_checkpoint("compressed"), open_tokenizer=lambda: open_tokenizer("bytes"))
    teacher = Teacher(checkpoint, torch.device("cpu"), length=448, seed=0)
    return Calibration(model, teacher, list(range(4, 260)) * 9, CompressSettings(gate_steps=2), [])


@pytest.mark.parametrize("name", ["quantized", "compressed"])
def test_a_model_has_its_logits(expected, name):
    assert json.loads(Path(name, "config.json").read_text())["format_version"] == 2
    torch.testing.assert_close(load(name).prefill(IDS), expected[name], atol=1e-2, rtol=0)  # for a tie in the cache


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_goes_on(expected, name):
    model = model_of_cache(name)
    logits = model(IDS[0, :2, None], cache=longctx.load_cache(model, f"{name}.cache"))
    torch.testing.assert_close(logits, expected[f"{name}.cache"], atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "file", ["quantized/model.safetensors", "compressed/model.safetensors", "int4.cache", "compressed.cache"]
)
def test_a_flipped_bit_is_refused(expected, file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        load(Path(file).parent) if "/" in file else longctx.load_cache(model_of_cache(Path(file).stem), file)


def test_the_prefix_cache_of_a_compressed_model_is_found(expected):
    with open_folder(Path("prefixes")) as folder:
        answer = ask(scheduler_for(load("compressed"), folder=folder), IDS[0].tolist())
    assert (answer.cached, answer.tokens) == (37, expected["prefixes"].tolist())


def test_a_measurement_is_read(expected, monkeypatch):
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    monkeypatch.delattr(gates, "head_scores")
    Path("cache/compress").mkdir(parents=True)
    shutil.copyfile(
        "measurement.safetensors", "cache/compress/2e25c01a7eef044cc18b015e0335a667.safetensors"
    )  # as it was named
    assert calibration().scores.equal(expected["measurement"])


def test_the_sweep_goes_on(expected, cli):
    shutil.copy(FORMAT_2.parent / "format_1/text.txt", ".")
    rows = cli(*SWEEP).json["runs"]
    assert_close(torch.tensor([row["val_loss"] for row in rows]), expected["sweep"])
    notes = Path("sweep/sweep.json")
    notes.write_text(notes.read_text().replace('"format_version": 1', '"format_version": 9'))
    assert "sweep.json has format version 9" in cli(*SWEEP).error

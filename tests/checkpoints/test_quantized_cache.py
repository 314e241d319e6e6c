"""A matrix is quantized once, and what is kept of it never changes a result."""

import os
from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints import quantized_cache
from longctx.files.cache_folder import clear_cache
from longctx.models.quantization.integer import Integer
from tests.helpers import saved, tiny_model

IDS = torch.arange(1, 9)[None]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCTX_CACHE", str(tmp_path / "kept"))
    monkeypatch.setattr(quantized_cache, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(quantized_cache, "_LEAST_FREE_BYTES", 0)
    saved(tiny_model("llama"), "model")
    return tmp_path / "kept" / "quantized"


@pytest.fixture
def packed(monkeypatch):
    calls, pack = [], Integer.pack
    monkeypatch.setattr(Integer, "pack", lambda self, weight: calls.append(weight.shape) or pack(self, weight))
    return calls


@torch.no_grad()
def logits(model="model", quantization="int8"):
    return longctx.load(model, [f"model.quantization={quantization}"])(IDS)


def test_the_second_start_quantizes_nothing(packed):
    first, count = logits(), len(packed)
    assert count
    assert logits().equal(first)
    assert len(packed) == count
    assert not logits(quantization="int4").equal(first)


def test_a_changed_matrix_and_a_damaged_file_are_quantized_again(folder, packed):
    logits()
    with torch.no_grad():
        (model := longctx.load("model")).head.weight[1, 1] += 1
    saved(model, "changed")
    packed.clear()
    expected = logits("changed")
    assert packed == [model.head.weight.shape]
    for ending in (b"", bytes(9)):
        for file in folder.iterdir():
            file.write_bytes(file.read_bytes()[:-9] + ending)
        assert logits("changed").equal(expected)


def test_a_stored_model_maps_its_file_once(cli):
    cli("convert", "quantize", "model", "small", "model.quantization=int8")
    codes = [x for name, x in longctx.load("small").named_buffers() if name.endswith("codes")]
    (file,) = Path("small").glob("*.safetensors")
    assert max(x.data_ptr() for x in codes) - min(x.data_ptr() for x in codes) < file.stat().st_size


def test_a_model_outlives_clearing_the_cache(folder):
    expected, model = logits(), longctx.load("model", ["model.quantization=int8"])
    assert clear_cache(["quantized"]).freed_bytes
    assert not any(folder.iterdir())
    with torch.no_grad():
        assert model(IDS).equal(expected)


def test_the_files_that_were_used_longest_ago_make_room(folder, monkeypatch):
    weights = torch.randn(3, 64, 64)
    for weight in weights[:2]:
        quantized_cache.packed_once(Integer(8), weight)
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    monkeypatch.setattr(quantized_cache, "_MOST_BYTES", 2.5 * file.stat().st_size)
    quantized_cache.packed_once(Integer(8), weights[0])
    (unused,) = (each for each in folder.iterdir() if each.stat().st_mtime == 0)
    (own := folder / "mine.safetensors").write_bytes(bytes(10**5))
    os.utime(own, (0, 0))
    quantized_cache.packed_once(Integer(8), weights[2])
    assert (unused.exists(), own.exists(), len(list(folder.iterdir()))) == (False, True, 3)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder, caplog):
    quantized_cache._warn_once.cache_clear()
    folder.parent.mkdir()
    folder.write_text("in the way")
    assert logits().isfinite().all()
    assert caplog.text.count("are not kept") == 1

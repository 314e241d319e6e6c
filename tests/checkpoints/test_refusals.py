"""What is no model of ours is refused as what it is."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import save_file

import longctx

_MATRIX = "model.layers.0.mlp.up_proj."
_MLX = {"group_size": 64, "bits": 4}
# The name, and what shows it: fields of config.json, a file beside that, or the tensors of one matrix.
QUANTIZED = [
    ("FP8", {"quantization_config": {"quant_method": "fp8"}}, None, {}),
    ("FP8", {"quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized"}}, None, {}),
    ("FP8", {}, None, {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}),
    ("GPTQ", {"quantization_config": {"quant_method": "gptq"}}, None, {}),
    ("GPTQ", {}, "quantize_config.json", {}),
    ("GPTQ", {}, None, dict.fromkeys(("qweight", "qzeros", "g_idx"), torch.int32)),
    ("AWQ", {"quantization_config": {"quant_method": "awq"}}, None, {}),
    ("AWQ", {}, "quant_config.json", {}),
    ("AWQ", {}, None, dict.fromkeys(("qweight", "qzeros"), torch.int32)),
    ("MLX", {"quantization": _MLX, "quantization_config": _MLX}, None, {}),
    ("MLX", {}, None, {"weight": torch.uint32, "scales": torch.float16, "biases": torch.float16}),
    ("bitsandbytes", {"quantization_config": {"quant_method": "bitsandbytes"}}, None, {}),
]


@pytest.mark.parametrize(("name", "fields", "file", "tensors"), QUANTIZED)
def test_another_tools_quantized_folder(name, fields, file, tensors):
    Path("config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1} | fields))
    save_file({_MATRIX + part: torch.zeros(2, 2, dtype=dtype) for part, dtype in tensors.items()}, "model.safetensors")
    if file:
        Path(file).write_text("{}")
    with pytest.raises(longctx.LongctxError, match=f"quantized with {name}.*made from.*model.quantization=int8"):
        longctx.load(".")


@pytest.mark.parametrize("source", ["llm/q4.gguf", "llm", "llm/blob", "owner/name-GGUF", "owner/name/q4.gguf"])
def test_gguf(cli, monkeypatch, source):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: ".")
    Path("llm").mkdir()
    for name in ("q4.gguf", "blob"):
        Path("llm", name).write_bytes(b"GGUF\x03\0\0\0")
    assert f"{source} is in GGUF" in cli("generate", "--prompt", "a", "--checkpoint", source).error


@pytest.mark.parametrize("load", [longctx.load, longctx.load_tokenizer])
@pytest.mark.parametrize(
    ("source", "answer", "message"),
    [
        ("yoco_tiny", None, "no such folder as yoco_tiny. That is a preset.*init --out FOLDER model=yoco_tiny"),
        ("./trained", None, "no such folder"),
        ("trained", RepositoryNotFoundError, "^There is no such folder as trained(?!.*TOKEN)"),
        ("runs/first", RepositoryNotFoundError, "^There is no such folder as runs/first.*no such model"),
        ("gpt2", GatedRepoError, "gpt2 is gated"),  # the one preset whose name is the Hub's
    ],
)
def test_a_preset_and_a_missing_folder(monkeypatch, load, source, answer, message):
    def hub(*_, **__):
        raise answer("401", response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    with pytest.raises(longctx.LongctxError, match=message):
        load(source)

"""Recognising the quantized formats of other tools, none of which longctx reads, to refuse each by its name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from longctx.checkpoints.weights import Weights
from longctx.errors import CheckpointError

# Older tools leave config.json as it was, and write their settings beside it.
SETTINGS_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "hf_quant_config.json": "ModelOpt"}
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "float-quantized": "FP8"}
# The last part of a tensor's name. GPTQ has AWQ's too, so it comes first.
_TENSORS = {
    **{"g_idx": "GPTQ", "qweight": "AWQ or GPTQ", "biases": "MLX", "weight_packed": "compressed-tensors"},
    **{"absmax": "bitsandbytes", "SCB": "bitsandbytes", "trellis": "EXL3", "q_weight": "EXL2"},
}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WAY_OUT = (
    "which longctx does not read. Use the model that it was made from, which its model card names. "
    "To make that smaller, add model.quantization=int8 or int4."
)


def refuse_by_config(folder: Path, config: Mapping[str, Any], name: str) -> None:
    """Refuse a model whose config.json, or a file beside it, says that it is quantized."""
    if isinstance(config.get("quantization"), Mapping):
        raise _refusal(name, "MLX")
    if settings := config.get("quantization_config"):
        settings = settings if isinstance(settings, Mapping) else {}
        method = str(settings.get("quant_method") or "another tool").lower()
        raise _refusal(name, _METHODS.get(str(settings.get("format"))) or _METHODS.get(method, method))
    for file, method in SETTINGS_FILES.items():
        if (folder / file).is_file():
            raise _refusal(name, method)


def refuse_by_weights(weights: Weights, name: str) -> None:
    """Refuse a model whose tensors show that it is quantized."""
    if any(lazy.dtype in _FP8 for lazy in weights.values()):
        raise _refusal(name, "FP8")
    endings = {key.rpartition(".")[2] for key in weights}
    for ending, method in _TENSORS.items():
        if ending in endings:
            raise _refusal(name, method)


def refuse_gguf(path: Path) -> None:
    """Refuse a GGUF file, or a folder that holds one. It is called where no other model was found."""
    if path.is_file():
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    else:
        is_gguf = any(path.glob("*.gguf"))
    if is_gguf:
        raise gguf_refusal(str(path))


def gguf_refusal(name: str) -> CheckpointError:
    return CheckpointError(f"{name} is in GGUF, the format of llama.cpp, {_WAY_OUT}")


def _refusal(name: str, method: str) -> CheckpointError:
    return CheckpointError(f"{name} is quantized with {method}, {_WAY_OUT}")

"""Frozen matrices in four bits: bitsandbytes' NF4, with its scales quantised too."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from longctx.kernels.dtypes import matmul_dtype
from longctx.models.base import LanguageModel
from longctx.models.lora import projections
from longctx.system.extras import import_extra

# Four bits, a byte for the scale of each 64 entries, and an fp32 for each 256 of those scales.
_BYTES_AN_ENTRY = 1 / 2 + 1 / 64 + 4 / (64 * 256)


class Linear4bit(nn.Module):
    """Computes in the dtype of its input, as our other layers do.

    bitsandbytes' own module does not: on some CPUs it turns to bf16 for good once it has run in eval mode. The codes
    are a buffer, which FSDP neither casts nor shards.
    """

    codes: Tensor

    def __init__(self, like: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = like.in_features, like.out_features, like.bias
        self.register_buffer("codes", None)

    def fill(self, weight: Tensor) -> None:
        self.codes, self._scales = _quantize(weight)

    def forward(self, x: Tensor) -> Tensor:
        if self._scales.absmax.device != self.codes.device:  # the module has been moved
            self._scales.to(self.codes.device)
        x = x.to(matmul_dtype(x))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return _bitsandbytes().matmul_4bit(x, self.codes, self._scales, bias=bias)


def four_bit_weights(model: LanguageModel, trained: Collection[str] = ()) -> list[str]:
    """The matrices of a plain meta model that `model.load_in_4_bit` quantises."""
    names = [f"{module}.weight" for module in projections(model)] if model.config.load_in_4_bit else []
    return [name for name in names if name not in trained]


def four_bit_bytes(entries: int) -> int:
    return math.ceil(entries * _BYTES_AN_ENTRY)


def rounded_to_four_bits(weight: Tensor) -> Tensor:
    """The fp32 matrix that a `Linear4bit` of this weight multiplies by."""
    return _bitsandbytes().functional.dequantize_4bit(*_quantize(weight))


def _quantize(weight: Tensor) -> tuple[Tensor, Any]:
    wide = weight.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return _bitsandbytes().functional.quantize_4bit(wide, blocksize=64, compress_statistics=True, quant_type="nf4")


def _bitsandbytes() -> Any:
    return import_extra("bitsandbytes", "finetune", "model.load_in_4_bit")

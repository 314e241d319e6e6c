"""bitsandbytes' NF4, with its scales quantized too, as in QLoRA."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.linear import dequantized_grouped_linear, dequantized_linear
from longctx.models.layers import ExpertLinear
from longctx.models.quantization.quantizer import QuantizedModule, Quantizer
from longctx.system.extras import import_extra

_BLOCK_SIZE = 64
# Four bits, a byte for the scale of each block, and an fp32 for each 256 of those scales.
_BYTES_PER_ENTRY = 1 / 2 + 1 / _BLOCK_SIZE + 4 / (_BLOCK_SIZE * 256)


class NF4Module(QuantizedModule):
    """bitsandbytes' own module turns to bf16 for good on some CPUs, once it has run in eval mode. This one does not.

    All that depends on the weights is in buffers of integers, which `Module.to` and FSDP neither cast nor shard.
    """

    codes: Tensor
    absmax: Tensor  # the quantized scales
    nested_absmax: Tensor  # the scales of those, in fp32
    absmax_offset: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        for name in ("codes", "absmax", "nested_absmax", "absmax_offset"):
            self.register_buffer(name, None)

    def fill(self, weight: Tensor) -> None:
        self.codes, self._state = _quantize(weight)
        self.absmax, self.nested_absmax = self._state.absmax, self._state.state2.absmax.view(torch.int32)
        self.absmax_offset = self._state.offset.view(torch.int32)

    def dequantize(self) -> Tensor:
        return _dequantize(self.codes, self._quant_state())

    def _quant_state(self) -> Any:
        """bitsandbytes' view of the buffers, which may have been moved or replaced since the last call."""
        state = self._state
        if state.code.device != self.codes.device:
            state.to(self.codes.device)
        state.absmax, state.offset = self.absmax, self.absmax_offset.view(torch.float32)
        state.state2.absmax = self.nested_absmax.view(torch.float32)
        return state


class NF4Linear(NF4Module):
    def __init__(self, like: nn.Linear) -> None:
        super().__init__(like.weight.shape)
        self.in_features, self.out_features, self.bias = like.in_features, like.out_features, like.bias

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(matmul_dtype(x))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if x.is_cpu and self.in_features % _BLOCK_SIZE:  # `matmul_4bit` has the fault that `_dequantize` avoids
            return dequantized_linear(x, lambda dtype: self.dequantize().to(dtype), bias)
        return _bitsandbytes().matmul_4bit(x, self.codes, self._quant_state(), bias=bias)


class NF4ExpertLinear(NF4Module):
    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        return dequantized_grouped_linear(x, lambda dtype: self.dequantize().to(dtype), counts)


class NF4(Quantizer):
    def import_packages(self) -> None:
        _bitsandbytes()

    def replacement(self, module: nn.Module) -> QuantizedModule:
        if isinstance(module, ExpertLinear):
            return NF4ExpertLinear(module.weight.shape)
        assert isinstance(module, nn.Linear)
        return NF4Linear(module)

    def round_trip(self, weight: Tensor) -> Tensor:
        return _dequantize(*_quantize(weight))

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * _BYTES_PER_ENTRY)

    def transformers_options(self, compute_dtype: torch.dtype) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": compute_dtype}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}


def _quantize(weight: Tensor) -> tuple[Tensor, Any]:
    wide = weight.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    functional = _bitsandbytes().functional
    return functional.quantize_4bit(wide, blocksize=_BLOCK_SIZE, compress_statistics=True, quant_type="nf4")


def _dequantize(codes: Tensor, state: Any) -> Tensor:
    """As one row, since bitsandbytes' AVX-512 kernel takes the wrong scales where a block spans two rows."""
    one_row = copy(state)
    one_row.shape = torch.Size((1, math.prod(state.shape)))
    return _bitsandbytes().functional.dequantize_4bit(codes, one_row).view(state.shape)


def _bitsandbytes() -> Any:
    return import_extra("bitsandbytes", "finetune", "model.quantization=nf4")

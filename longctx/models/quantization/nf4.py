"""bitsandbytes' NF4, with its scales quantized too, as in QLoRA."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from longctx.kernels.dtypes import matmul_dtype
from longctx.models.quantization.quantizer import QuantizedModule, Quantizer
from longctx.system.extras import import_extra

# Four bits, a byte for the scale of each 64 entries, and an fp32 for each 256 of those scales.
_BYTES_PER_ENTRY = 1 / 2 + 1 / 64 + 4 / (64 * 256)


class NF4Linear(QuantizedModule):
    """bitsandbytes' own module turns to bf16 for good on some CPUs, once it has run in eval mode. This one does not.

    The codes are a buffer, which FSDP neither casts nor shards.
    """

    codes: Tensor

    def __init__(self, like: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = like.in_features, like.out_features, like.bias
        self.shape = like.out_features, like.in_features
        self.register_buffer("codes", None)

    def fill(self, weight: Tensor) -> None:
        self.codes, self._scales = _quantize(weight)

    def dequantize(self) -> Tensor:
        return _bitsandbytes().functional.dequantize_4bit(self.codes, self._local_scales())

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(matmul_dtype(x))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return _bitsandbytes().matmul_4bit(x, self.codes, self._local_scales(), bias=bias)

    def _local_scales(self) -> Any:
        if self._scales.absmax.device != self.codes.device:  # the module has been moved
            self._scales.to(self.codes.device)
        return self._scales


class NF4(Quantizer):
    def import_packages(self) -> None:
        _bitsandbytes()

    def replacement(self, module: nn.Module) -> QuantizedModule:
        assert isinstance(module, nn.Linear)
        return NF4Linear(module)

    def round_trip(self, weight: Tensor) -> Tensor:
        return _bitsandbytes().functional.dequantize_4bit(*_quantize(weight))

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * _BYTES_PER_ENTRY)

    def transformers_options(self, compute_dtype: torch.dtype) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": compute_dtype}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}


def _quantize(weight: Tensor) -> tuple[Tensor, Any]:
    wide = weight.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return _bitsandbytes().functional.quantize_4bit(wide, blocksize=64, compress_statistics=True, quant_type="nf4")


def _bitsandbytes() -> Any:
    return import_extra("bitsandbytes", "finetune", "model.quantization=nf4")

"""Weights in 8 or 4 bits, which the CPU kernels read in place. `kernels/quantized.py` has their layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels.blocks import FusedLinear
from longctx.kernels.linear import quantized_embedding, quantized_linear
from longctx.kernels.quantized import QuantizedMatrix
from longctx.models.base import LanguageModel
from longctx.models.layers import Linear, LMHead
from longctx.models.quantization.quantizer import QuantizedModule, Quantizer

# Attention is sensitive to these, and under GQA they are small.
_KEPT_IN_8_BITS = (".k_proj.weight", ".v_proj.weight")


class IntegerModule(QuantizedModule):
    codes: Tensor
    scales: Tensor  # bf16, viewed as integers so that `Module.to` and FSDP leave them alone

    def __init__(self, shape: Sequence[int], bits: int) -> None:
        super().__init__()
        self.shape, self.bits = (shape[0], shape[1]), bits
        self.register_buffer("codes", None)
        self.register_buffer("scales", None)

    @property
    def matrix(self) -> QuantizedMatrix:
        return QuantizedMatrix(self.codes, self.scales.view(torch.bfloat16), self.shape)

    def fill(self, weight: Tensor) -> None:
        self.load(Integer(self.bits).pack(weight))

    def load(self, parts: Mapping[str, Tensor]) -> None:
        self.codes, self.scales = parts["codes"], parts["scales"].view(torch.int16)

    def dequantize(self) -> Tensor:
        return self.matrix.dequantize()


class IntegerLinear(IntegerModule):
    def __init__(self, like: Linear, bits: int) -> None:
        super().__init__(like.weight.shape, bits)
        self.in_features, self.out_features = like.in_features, like.out_features
        self.bias, self.backend = like.bias, like.backend

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.matrix, self.bias, self.backend)

    def fused_form(self) -> FusedLinear:
        return FusedLinear(self.matrix, self.bias)


class IntegerHead(IntegerLinear):
    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.cross_entropy_sum(hidden, self.matrix.dequantize(hidden.dtype), targets, self.backend)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.token_cross_entropy(hidden, self.matrix.dequantize(hidden.dtype), targets, self.backend)


class IntegerEmbedding(IntegerModule):
    def forward(self, ids: Tensor) -> Tensor:
        return quantized_embedding(ids, self.matrix)


@dataclass(frozen=True)
class Integer(Quantizer):
    """The projections have `bits`. The embedding, the head and the key and value projections always have 8."""

    bits: int
    converts_head = True
    storable: ClassVar = True

    def formats(self, model: LanguageModel) -> dict[str, Quantizer]:
        tables = {model.embedding.weight, model.head.weight}
        own = super().formats(model)
        wide = [
            name
            for name, each in model.named_parameters()
            if each in tables or (name in own and name.endswith(_KEPT_IN_8_BITS))
        ]
        return own | dict.fromkeys(wide, Integer(8))

    def replacement(self, module: nn.Module) -> QuantizedModule:
        if isinstance(module, nn.Embedding):
            return IntegerEmbedding(module.weight.shape, self.bits)
        assert isinstance(module, Linear)
        return (IntegerHead if isinstance(module, LMHead) else IntegerLinear)(module, self.bits)

    def round_trip(self, weight: Tensor) -> Tensor:
        return self.unpack(self.pack(weight), weight.shape)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return sum(map(math.prod, self.packed_shapes(shape).values()))

    def packed_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        codes, scales = QuantizedMatrix.stored_shapes(shape, self.bits)
        return {"codes": codes, "scales": (*scales[:-1], 2 * scales[-1])}

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        matrix = QuantizedMatrix.of(weight, self.bits)
        return {"codes": matrix.codes, "scales": matrix.scales.view(torch.uint8)}

    def unpack(self, parts: Mapping[str, Tensor], shape: tuple[int, ...]) -> Tensor:
        return QuantizedMatrix(parts["codes"], parts["scales"].view(torch.bfloat16), (shape[0], shape[1])).dequantize()

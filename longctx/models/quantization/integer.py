"""Weights in 8 or 4 bits, which the CPU kernels read in place. `kernels/quantized.py` has their layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import FusedLinear
from longctx.kernels.linear import quantized_embedding, quantized_grouped_linear, quantized_linear
from longctx.kernels.quantized import QuantizedMatrix, QuantizedStack
from longctx.models.base import LanguageModel
from longctx.models.layers import ExpertLinear, Linear, LMHead
from longctx.models.layers.basic import softcapped
from longctx.models.quantization.outliers import OutlierColumns
from longctx.models.quantization.quantizer import QuantizedModule, Quantizer
from longctx.runtime.fusion import NotFusable

# Models are sensitive to their keys, values and gates, whose projections are small.
_KEPT_IN_8_BITS = tuple(
    f".{name}.weight" for name in ("k_proj", "v_proj", "in_proj_a", "in_proj_b", "shared_expert_gate")
)


class IntegerModule(QuantizedModule):
    codes: Tensor
    scales: Tensor  # bf16, viewed as integers so that `Module.to` and FSDP leave them alone
    outlier_columns: Tensor | None
    outlier_values: Tensor  # fp32, likewise viewed as integers

    def __init__(self, shape: Sequence[int], quantizer: "Integer") -> None:
        super().__init__()
        self.shape, self.quantizer = tuple(shape), quantizer
        # The codes hold these columns too, so a model's identity is complete without them.
        self.register_buffer("outlier_columns", None, persistent=False)
        self.register_buffer("outlier_values", None, persistent=False)
        self.register_buffer("codes", None)
        self.register_buffer("scales", None)

    @property
    def matrix(self) -> QuantizedMatrix:
        return QuantizedMatrix(self.codes, self.scales.view(torch.bfloat16), _matrix_shape(self.shape))

    @property
    def outliers(self) -> OutlierColumns | None:
        columns = self.outlier_columns
        return None if columns is None else OutlierColumns(columns, self.outlier_values.view(torch.float32))

    def fill(self, weight: Tensor) -> None:
        self.load(self.quantizer.pack(weight))

    def load(self, parts: Mapping[str, Tensor]) -> None:
        self.codes, self.scales = parts["codes"], parts["scales"].view(torch.int16)
        if "outlier_columns" in parts:
            self.outlier_columns = parts["outlier_columns"].view(torch.int64)
            self.outlier_values = parts["outlier_values"].view(torch.int32)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rounded = self.matrix.dequantize(dtype)
        return outliers.restore(rounded) if (outliers := self.outliers) else rounded


class IntegerLinear(IntegerModule):
    def __init__(self, like: Linear, quantizer: "Integer") -> None:
        super().__init__(like.weight.shape, quantizer)
        self.in_features, self.out_features = like.in_features, like.out_features
        self.bias, self.backend = like.bias, like.backend

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.matrix, self.bias, self.backend)

    def fused_form(self) -> FusedLinear:
        return FusedLinear(self.matrix, self.bias)


class IntegerExpertLinear(IntegerModule):
    def __init__(self, shape: Sequence[int], quantizer: "Integer", backend: Backend = "auto") -> None:
        super().__init__(shape, quantizer)
        self.backend = backend

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        return quantized_grouped_linear(x, self.fused_form(), counts, self.backend)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.fused_form().dequantize(dtype)

    def fused_form(self) -> QuantizedStack:
        return QuantizedStack(self.matrix, self.shape)


class IntegerHead(IntegerLinear):
    def __init__(self, like: LMHead, quantizer: "Integer") -> None:
        super().__init__(like, quantizer)
        self.softcap = like.softcap

    def forward(self, x: Tensor) -> Tensor:
        if (outliers := self.outliers) is None:
            return softcapped(super().forward(x), self.softcap)
        rest = super().forward(outliers.without(x))
        return softcapped((rest + outliers.product(x)).to(rest.dtype), self.softcap)

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.cross_entropy_sum(hidden, self.dequantize(hidden.dtype), targets, self.backend)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.token_cross_entropy(hidden, self.dequantize(hidden.dtype), targets, self.backend)


class IntegerEmbedding(IntegerModule):
    def forward(self, ids: Tensor) -> Tensor:
        rounded = quantized_embedding(ids, self.matrix)
        return outliers.restore(rounded, ids) if (outliers := self.outliers) else rounded

    def fused_form(self) -> QuantizedMatrix:
        if self.outliers:
            raise NotFusable(self, "keeps some columns in fp32")
        return self.matrix


@dataclass(frozen=True)
class Integer(Quantizer):
    """The projections have `bits`. The embeddings, the head and a few small projections always have 8."""

    bits: int
    # A matrix that was stored without these is of the same format, and is used as it is.
    outlier_columns: int = field(default=0, compare=False)
    converts_head = True
    storable: ClassVar = True

    def formats(self, model: LanguageModel) -> dict[str, Quantizer]:
        tables = {model.head.weight, *(table.weight for table in model.token_tables())}
        own = super().formats(model)
        wide = [
            name
            for name, each in model.named_parameters()
            if each in tables or (name in own and name.endswith(_KEPT_IN_8_BITS))
        ]
        head = next(name for name, each in model.named_parameters() if each is model.head.weight)
        has_outliers = model.head_has_outliers and model.head.in_features > WITH_OUTLIERS.outlier_columns
        return own | dict.fromkeys(wide, Integer(8)) | ({head: WITH_OUTLIERS} if has_outliers else {})

    def replacement(self, module: nn.Module) -> QuantizedModule:
        if isinstance(module, nn.Embedding):
            return IntegerEmbedding(module.weight.shape, self)
        if isinstance(module, ExpertLinear):
            return IntegerExpertLinear(module.weight.shape, self, module.backend)
        assert isinstance(module, Linear)
        return IntegerHead(module, self) if isinstance(module, LMHead) else IntegerLinear(module, self)

    def round_trip(self, weight: Tensor) -> Tensor:
        return self.unpack(self.pack(weight), weight.shape)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return sum(map(math.prod, self.packed_shapes(shape).values()))

    def packed_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        codes, scales = QuantizedMatrix.stored_shapes(_matrix_shape(shape), self.bits)
        shapes = {"codes": codes, "scales": (*scales[:-1], 2 * scales[-1])}
        if count := self.outlier_columns:
            shapes |= {"outlier_columns": (8 * count,), "outlier_values": (shape[0], 4 * count)}
        return shapes

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        matrix = QuantizedMatrix.of(weight if weight.ndim == 2 else QuantizedStack.as_matrix(weight), self.bits)
        parts = {"codes": matrix.codes, "scales": matrix.scales}
        if self.outlier_columns:
            parts["outlier_columns"], parts["outlier_values"] = OutlierColumns.of(weight, self.outlier_columns)
        return {name: part.view(torch.uint8) for name, part in parts.items()}

    def unpack(self, parts: Mapping[str, Tensor], shape: tuple[int, ...]) -> Tensor:
        module = (IntegerModule if len(shape) == 2 else IntegerExpertLinear)(shape, self)
        module.load(parts)
        return module.dequantize()


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], shape[1]) if len(shape) == 2 else QuantizedStack.matrix_shape(shape)


WITH_OUTLIERS = Integer(8, outlier_columns=8)

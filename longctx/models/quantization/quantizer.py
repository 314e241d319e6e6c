"""What a weight format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from longctx.models.base import LanguageModel
from longctx.models.layers import Linear
from longctx.models.matrices import experts, projections


class QuantizedModule(nn.Module, ABC):
    """Stands in for a module with one frozen matrix, and computes in the dtype of its input."""

    shape: tuple[int, ...]  # of the matrix, or of the experts' stack of them

    @abstractmethod
    def fill(self, weight: Tensor) -> None:
        """Quantize `weight` and keep the result, on the device of `weight`."""

    def load(self, parts: Mapping[str, Tensor]) -> None:
        """Keep the `parts` that this module's format has packed."""
        raise NotImplementedError

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The fp32 matrix that the module multiplies by."""


class Quantizer(ABC):
    """A weight format: which matrices it takes, how they are converted, and how many bytes they need."""

    converts_head: ClassVar = False  # and the embedding, beside the projections
    storable: ClassVar = False  # whether a checkpoint can hold it, through `packed_shapes`, `pack` and `unpack`

    def formats(self, model: LanguageModel) -> dict[str, "Quantizer"]:
        """The weights to convert, by name, each with its format. By default, projections and experts."""
        # PyTorch's plain layers are those of a user's mixer, which may read their weights.
        own = [name for name, module in projections(model).items() if isinstance(module, Linear)]
        return {f"{module}.weight": self for module in (*own, *experts(model))}

    def import_packages(self) -> None:  # noqa: B027
        """Import the optional packages that the format needs, or say how to install them."""

    @abstractmethod
    def replacement(self, module: nn.Module) -> QuantizedModule:
        """An empty module to put in the place of `module`."""

    @abstractmethod
    def round_trip(self, weight: Tensor) -> Tensor:
        """`weight` quantized and dequantized, in fp32."""

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a matrix of this shape, with its scales."""

    def packed_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes of the parts that `pack` makes of a matrix of this `shape`."""
        return {}

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        """Quantize `weight` [outputs, inputs] to named parts in uint8."""
        raise NotImplementedError

    def unpack(self, parts: Mapping[str, Tensor], shape: tuple[int, ...]) -> Tensor:
        """The fp32 matrix of this `shape` that the `parts` hold."""
        raise NotImplementedError

    def transformers_options(self, compute_dtype: torch.dtype) -> dict[str, Any]:
        """The arguments of `from_pretrained` that give transformers this format. Empty if it has no such thing."""
        return {}

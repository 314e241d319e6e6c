"""A LoRA adapter as lazy tensors under native names: starting one, and merging one into its base."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.config.schema import LoraConfig
from longctx.models.base import LanguageModel
from longctx.models.lora import lora_targets
from longctx.models.quantization import Quantizer
from longctx.models.registry import derived_seed


class Factors(NamedTuple):
    """A module with weight W computes Wx + (alpha / rank) BAx."""

    a: LazyTensor  # [rank, inputs]
    b: LazyTensor  # [outputs, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class Adapter:
    base: str  # the MODEL that it adapts
    factors: Mapping[str, Factors]  # by module
    trained: tuple[str, ...] = ()  # the weights that are the adapter's own, and no longer the base's
    dropout: float = 0.0
    changed: tuple[str, ...] = ()  # the model's settings that its run changed from the base's
    merge: bool | None = None  # on loading; None merges, unless the base is quantized
    revision: str | None = None  # of a base on the Hub


def new_adapter(model: LanguageModel, lora: LoraConfig, trained: Sequence[str], base: str, seed: int) -> Adapter:
    """It starts as peft's does, with B at zero, but each A follows from the seed and its name alone."""

    def first_a(name: str, shape: tuple[int, int]) -> Tensor:
        generator, bound = torch.Generator().manual_seed(derived_seed(seed, name, "lora")), shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    factors = {}
    for name, module in lora_targets(model, lora).items():
        a_shape, b_shape = (lora.rank, module.in_features), (module.out_features, lora.rank)
        a = LazyTensor(a_shape, torch.float32, partial(first_a, name, a_shape))
        factors[name] = Factors(a, LazyTensor(b_shape, torch.float32, partial(torch.zeros, b_shape)), lora.alpha)
    return Adapter(base, factors, tuple(trained), lora.dropout, merge=False)


def merge(weights: Weights, adapter: Adapter, formats: Mapping[str, Quantizer], dtype: torch.dtype) -> Weights:
    """Plain weights that compute what the adapted model does. A quantized base keeps its rounding."""

    def read(name: str) -> Tensor:
        weight = weights[name].read().float()
        if name in formats:
            weight = formats[name].round_trip(weight)
        if factors := adapter.factors.get(name.removesuffix(".weight")):
            weight = weight.addmm(
                factors.b.read().float(), factors.a.read().float(), alpha=factors.alpha / factors.rank
            )
        return weight.to(dtype)

    return {name: LazyTensor(lazy.shape, dtype, partial(read, name)) for name, lazy in weights.items()}

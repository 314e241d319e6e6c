"""The families, and building a model of any of them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longctx.errors import ConfigError, suggest
from longctx.models import gpt, llama, yoco
from longctx.models.base import LanguageModel
from longctx.models.beacon.model import BeaconLlama
from longctx.models.config import ModelConfig
from longctx.models.keys import HfFormat
from longctx.models.layers import Part
from longctx.models.yoco import export
from longctx.system.hardware import DTYPES


class Family(NamedTuple):
    config: type[ModelConfig]
    model: Callable[[Any], LanguageModel]
    hf_formats: tuple[HfFormat, ...] = ()


def _llama(config: llama.LlamaConfig) -> LanguageModel:
    return BeaconLlama(config) if config.beacon else llama.Llama(config)


FAMILIES = {
    "yoco": Family(yoco.YocoConfig, yoco.Yoco, export.HF_FORMATS),
    "gpt": Family(gpt.GptConfig, gpt.Gpt, gpt.HF_FORMATS),
    "llama": Family(llama.LlamaConfig, _llama, llama.HF_FORMATS),
}


def parse_model_config(values: Mapping[str, Any]) -> ModelConfig:
    family = str(values.get("family"))
    if family not in FAMILIES:
        raise ConfigError(f"Unknown model.family={family}. {suggest(family, FAMILIES)}")
    return FAMILIES[family].config.parse(values, "model.")


def meta_model(config: ModelConfig) -> LanguageModel:
    """The model on the meta device: it has names and shapes, and no memory."""
    try:
        with torch.device("meta"):
            return FAMILIES[config.family].model(config)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise ConfigError("The model's sizes give a tensor of over 2^63 bytes. Check its config.") from None


def initial_weight(model: LanguageModel, name: str, seed: int) -> Tensor:
    """A tensor depends only on the seed and its own name, so it can be made alone, anywhere."""
    generator = torch.Generator().manual_seed(derived_seed(seed, name))
    shape, path, dtype = model.get_parameter(name).shape, name.split("."), DTYPES.get(model.config.dtype, torch.float32)
    for depth in reversed(range(1, len(path))):  # the innermost part that has a rule for it decides
        owner, within = model.get_submodule(".".join(path[:depth])), ".".join(path[depth:])
        if isinstance(owner, Part) and (weight := owner.initial_weight(within, shape, generator)) is not None:
            return weight.to(dtype)
    return model.initial_weight(name, shape, generator).to(dtype)


def materialize(model: LanguageModel, weights: Iterable[tuple[str, Tensor]], device: torch.device) -> LanguageModel:
    """Give a meta model its weights, one at a time and in their own dtype. They are copied, to outlive their file."""
    model.eviction_method  # noqa: B018  # one that cannot be imported is refused now, and not after a block of tokens
    for name, tensor in weights:
        owner, _, attribute = name.rpartition(".")
        # The meta model says how a matrix lies in memory.
        order = (1, 0) if not model.get_parameter(name).is_contiguous() else tuple(range(tensor.ndim))
        stored = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=device)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(stored.copy_(tensor.detach())))
    model.tie_weights()
    return model


def derived_seed(*parts: object) -> int:
    """Unrelated seeds for different `parts`, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])

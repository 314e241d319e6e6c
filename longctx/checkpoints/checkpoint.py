"""A model as every reader gives it and every writer takes it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ConfigDict, NonNegativeFloat, NonNegativeInt

from longctx.checkpoints.adapter import Adapter, merge
from longctx.checkpoints.weights import Weights, check_weights
from longctx.config.overrides import apply_overrides, merged, only_in, parse_overrides
from longctx.config.settings import Settings
from longctx.errors import CheckpointError, ConfigError
from longctx.models.config import ModelConfig
from longctx.models.quantization import Quantizer, quantized_weights
from longctx.models.registry import meta_model, parse_model_config
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.system.hardware import DTYPES
from longctx.tokenizers import Tokenizer, open_tokenizer

log = logging.getLogger(__name__)


class _AdapterOverrides(Settings):
    merge: bool | None = None


class _Generation(Settings):
    """Those of a publisher's generation settings that decoding reads."""

    model_config = ConfigDict(extra="ignore", strict=True)

    max_new_tokens: NonNegativeInt | None = None
    temperature: NonNegativeFloat | None = None
    top_k: int | None = None
    top_p: NonNegativeFloat | None = None
    repetition_penalty: NonNegativeFloat | None = None


def checked_generation(settings: Mapping[str, Any]) -> dict[str, Any]:
    _Generation.parse(settings, "generation.")
    return dict(settings)


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads headers only. The weights have native names, and a tied matrix is there once."""

    name: str
    config: ModelConfig
    weights: Weights
    open_tokenizer: Callable[[], Tokenizer | None]
    generation: Mapping[str, Any] = field(default_factory=dict)  # the publisher's generation_config.json
    starts_with_bos: bool = False  # true if prompts must, whichever tokenizer is named later
    adapter: Adapter | None = None  # its factors are not in `weights`; see `merged`

    def __post_init__(self) -> None:
        check_weights(self.weights, parameter_shapes(self.config), self.name)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor."""
        return max(self.weights.values(), key=lambda lazy: lazy.nbytes).dtype

    @property
    def nbytes(self) -> int:
        return sum(lazy.nbytes for lazy in self.weights.values())

    def tokenizer(self) -> Tokenizer:
        tokenizer = self.open_tokenizer()
        if tokenizer is None:
            raise CheckpointError(
                f"{self.name} has no tokenizer, so it cannot read text. Name one with tokenizer.path=NAME_OR_FILE, "
                "or store one with `longctx convert yoco-to-native --tokenizer`."
            )
        return tokenizer

    def save_tokenizer(self, folder: Path) -> None:
        if (tokenizer := self.open_tokenizer()) is not None:
            tokenizer.save(folder)

    def quantized_weights(self) -> dict[str, Quantizer]:
        return quantized_weights(meta_model(self.config), self.adapter.trained if self.adapter else ())

    def merged(self) -> Self:
        """The same model without an adapter. Its weights are fp32, unless `model.dtype` asks to round them."""
        if self.adapter is None:
            return self
        dtype = DTYPES.get(self.config.dtype, torch.float32)
        weights = merge(self.weights, self.adapter, self.quantized_weights(), dtype)
        return replace(self, config=self.config.replace(quantization="none"), weights=weights, adapter=None)

    def with_overrides(self, overrides: Sequence[str]) -> Self:
        """Apply overrides of `model.*`, of `adapter.merge`, and of `tokenizer.path`, which replaces the tokenizer."""
        parsed = parse_overrides(overrides)
        only_in(["model", "tokenizer.path", "adapter.merge"], parsed, "the model comes from a checkpoint")
        if choices := [f"{override.key}={override.value}" for override in parsed if override.picks_preset]:
            raise ConfigError(f"{choices[0]} and {self.name} both choose the model. Drop one of them.")
        changes = apply_overrides({"model": {}, "tokenizer": {}}, parsed)
        changed = self.with_settings(changes["model"])
        stored, wanted = self.config.quantization, changed.config.quantization
        if stored != wanted and any(lazy.packed for lazy in self.weights.values()):
            log.warning(
                "%s is stored in %s, and keeps that rounding under model.quantization=%s. "
                "For more precision, use the model that it was made from.",
                *(self.name, stored, wanted),
            )
        if "adapter" in changes:
            if self.adapter is None:
                raise ConfigError(f"{self.name} has no adapter. Drop adapter.merge, or name one with adapter.path.")
            given = _AdapterOverrides.parse(changes["adapter"], "adapter.")
            changed = replace(changed, adapter=replace(self.adapter, merge=given.merge))
        if (path := changes["tokenizer"].get("path")) is None:
            return changed
        tokenizer = open_tokenizer(path, starts_with_bos=self.starts_with_bos)
        own, config = self.open_tokenizer(), changed.config
        if own is not None and own.files == tokenizer.files:
            return changed
        if own is not None:
            log.warning("%s replaces the tokenizer of %s, whose weights know only that one's ids.", path, self.name)
            config = config.replace(bos_token_id=None, eos_token_ids=(), pad_token_id=None)
        return replace(changed, config=fit_to_tokenizer(config, tokenizer), open_tokenizer=lambda: tokenizer)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Replace some of the model's settings. `dtype` converts the weights as they are read."""
        if not settings:
            return self
        return self.with_config(parse_model_config(merged(self.config.to_dict(), settings)).in_place_of(self.config))

    def with_config(self, config: ModelConfig, added: Weights | None = None) -> Self:
        """The same weights and any `added` ones under other settings, less the add-ons that those turn off."""
        shapes = parameter_shapes(config)
        adapters_own = self.adapter.trained if self.adapter else ()  # they stay as precise as its factors
        weights = {
            name: lazy if name in adapters_own else lazy.to(DTYPES.get(config.dtype))
            for name, lazy in (self.weights | (added or {})).items()
            if name in shapes or not any(part in name for part in config.ADD_ONS)
        }
        return replace(self, config=config, weights=with_starting_values(weights, config))


def with_starting_values(weights: Weights, config: ModelConfig) -> Weights:
    starts = config.starting_values().items()
    return weights | {
        name: weights[source].rows(rows) for name, (source, rows) in starts if name not in weights and source in weights
    }


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    if config.vocab_size is None:
        raise CheckpointError("The checkpoint's config has no vocab_size. Add it there.")
    return {name: tuple(parameter.shape) for name, parameter in meta_model(config).named_parameters()}

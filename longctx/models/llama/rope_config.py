"""The RoPE settings of the Llama-style decoder, the lengths that follow from them, and their checks."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longctx.errors import ConfigError
from longctx.models.config import ModelConfig

_OWN_ORIGINAL_LENGTH = ("yarn", "llama3", "longrope")  # the methods that read rope_original_length
# Even a meta model computes a head's frequencies, and the width may come from a stranger's file.
_MAX_HEAD_DIM = 2**16


class RopeConfig(ModelConfig):
    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    window_rope_theta: Annotated[float, Field(gt=1)] | None = None  # the windowed layers' own base, never scaled
    layers_without_rope: tuple[NonNegativeInt, ...] = ()
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of each head that rotates
    rope_proportion: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of rope_theta's frequencies that are not 0
    rope_method: Literal["none", "linear", "dynamic", "yarn", "llama3", "longrope"] | None = None
    rope_factor: Annotated[float, Field(ge=1)] = 1.0
    rope_included_factor: PositiveFloat | None = None  # linear: the factor that max_position_embeddings has in it
    rope_original_length: PositiveInt | None = None  # yarn, llama3, longrope; None is max_position_embeddings
    rope_beta_fast: PositiveFloat = 32.0  # yarn
    rope_beta_slow: PositiveFloat = 1.0  # yarn
    rope_truncate: bool = True  # yarn
    rope_attention_factor: PositiveFloat | None = None  # yarn, longrope; None follows from rope_factor
    rope_low_freq_factor: PositiveFloat = 1.0  # llama3
    rope_high_freq_factor: PositiveFloat = 4.0  # llama3
    rope_short_factor: tuple[PositiveFloat, ...] | None = None  # longrope: divides each frequency, up to that length
    rope_long_factor: tuple[PositiveFloat, ...] | None = None  # longrope: the same, beyond it

    def rotary_dim(self, head_dim: int) -> int:
        """Return how many of a head's first features rotate."""
        return int(head_dim * self.partial_rotary_factor)

    @property
    def unscaled_length(self) -> int:
        """The trained length from which scaling starts."""
        if self.max_position_embeddings is None:
            raise ConfigError("model.max_position_embeddings is not set. Give the length that the model trained at.")
        own = self.rope_original_length if self.rope_method in _OWN_ORIGINAL_LENGTH else None
        return own or self.max_position_embeddings

    @property
    def scaled_length(self) -> int | None:
        """The positions that the model has, with its RoPE scaling."""
        if self.max_position_embeddings is None or self.rope_method in (None, "none"):
            return self.max_position_embeddings
        if self.rope_method == "llama3" and self.unscaled_length < self.max_position_embeddings:
            return self.max_position_embeddings  # Llama 3 states its final length, which is not this product
        return int(max(self.max_position_embeddings, self.unscaled_length * self._further_factor))

    @property
    def _further_factor(self) -> float:
        included = self.rope_included_factor if self.rope_method == "linear" else None
        return max(self.rope_factor / (included or 1), 1)

    def after_training_at(self, length: int) -> dict[str, Any]:
        changes = super().after_training_at(length)
        if not changes or self.rope_method == "dynamic":  # its frequencies start from max_position_embeddings
            return {}
        if self.rope_method == "linear":
            return {"max_position_embeddings": math.ceil(length / self._further_factor)}
        return changes | (
            {"rope_original_length": self.unscaled_length} if self.rope_method in _OWN_ORIGINAL_LENGTH else {}
        )

    def _theta_for(self, window: int | None) -> float:
        return self.window_rope_theta if window and self.window_rope_theta else self.rope_theta

    def _check_rope(self, head_dim: int, full_head_dim: int | None, *, has_windows: bool) -> None:
        if (widest := max(head_dim, full_head_dim or 0)) > _MAX_HEAD_DIM:
            raise ValueError(
                f"Heads of width {widest:,} are over the limit of {_MAX_HEAD_DIM:,}. "
                "Check model.dim, model.head_dim and model.full_head_dim."
            )
        if full_head_dim or self.rope_proportion < 1:
            one_base = has_windows and self.window_rope_theta in (None, self.rope_theta)
            is_plain = self.rope_method in (None, "none", "linear") and self.partial_rotary_factor == 1
            if (one_base and self.rope_proportion < 1) or not is_plain or (full_head_dim or 0) % 2:
                raise ValueError(
                    "model.full_head_dim and model.rope_proportion need even heads that rotate whole, no RoPE scaling "
                    "but linear, and a model.window_rope_theta that differs from model.rope_theta."
                )
        if (width := self.rotary_dim(head_dim)) % 2 or width < 4:
            raise ValueError(
                f"model.partial_rotary_factor={self.partial_rotary_factor:g} rotates {width} features of "
                f"{head_dim}. Choose one that gives an even number, 4 or more."
            )
        if any(layer >= self.n_layers for layer in self.layers_without_rope):
            raise ValueError(
                f"model.layers_without_rope names layer {max(self.layers_without_rope)}. "
                f"The layers are 0 to {self.n_layers - 1}."
            )
        if self.rope_factor != 1 and self.rope_method is None:
            raise ValueError(
                f"model.rope_factor={self.rope_factor:g} does nothing without a method. Set model.rope_method to "
                "linear, dynamic, yarn or llama3, or to none to turn scaling off."
            )
        if self.window_rope_theta == self.rope_theta and self.rope_method not in (None, "none") and has_windows:
            raise ValueError(
                f"model.rope_method={self.rope_method} scales model.rope_theta and not model.window_rope_theta, so "
                f"the two must differ, but both are {self.rope_theta:g}. Set the second to null to scale every layer."
            )
        lengths = {len(factors or ()) for factors in (self.rope_short_factor, self.rope_long_factor)}
        if self.rope_method == "longrope" and lengths != {width // 2}:
            raise ValueError(
                f"longrope needs {width // 2} numbers in both model.rope_short_factor and "
                "model.rope_long_factor, one for each frequency. They come with a checkpoint that was trained so."
            )
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise ValueError("model.rope_high_freq_factor must be above model.rope_low_freq_factor.")

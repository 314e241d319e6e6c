"""The settings under `model.experts`, `model.mamba` and `model.delta_net`."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longctx.config.settings import Settings
from longctx.models.layers import RecurrenceSpec

# Reading or writing a model whose experts are stored apart takes time for each of them.
_MAX_EXPERTS = 4096


class ExpertsConfig(Settings):
    n_experts: Annotated[int, Field(gt=0, le=_MAX_EXPERTS)]
    per_token: PositiveInt
    hidden_dim: PositiveInt  # of each expert
    normalize: bool = True  # whether the weights of a token's experts are made to sum to 1
    # An MLP of model.hidden_dim for every token: added, added under a sigmoid gate, or between norms as Gemma 4's.
    shared: Literal["none", "plain", "gated", "normed"] = "none"
    dense_layers: tuple[NonNegativeInt, ...] = ()  # these have that MLP alone
    aux_loss_coef: NonNegativeFloat = 0.001  # of the load-balancing loss, in training

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.per_token > self.n_experts:
            raise ValueError(
                f"model.experts.per_token={self.per_token} is more than the {self.n_experts} experts. Lower it."
            )
        return self


class RecurrenceConfig(Settings):
    n_heads: PositiveInt
    n_key_heads: PositiveInt  # Mamba-2's groups
    key_dim: PositiveInt  # Mamba-2's d_state
    value_dim: PositiveInt  # Mamba-2's d_head
    conv_size: Annotated[int, Field(gt=1, le=64)] = 4

    @property
    def spec(self) -> RecurrenceSpec:
        return RecurrenceSpec(self.n_heads, self.n_key_heads, self.key_dim, self.value_dim, self.conv_size)

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.n_heads % self.n_key_heads:
            raise ValueError(
                f"A recurrent layer's n_heads={self.n_heads} is not a multiple of its n_key_heads={self.n_key_heads}. "
                "Change one of them."
            )
        return self


class MambaConfig(RecurrenceConfig):
    bias: bool = False  # of the projections
    conv_bias: bool = True
    min_time_step: NonNegativeFloat = 0.0
    max_time_step: PositiveFloat | None = None

    @property
    def dt_limit(self) -> tuple[float, float]:
        return self.min_time_step, self.max_time_step or math.inf

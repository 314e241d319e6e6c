"""The settings under `model.sparse`."""

import warnings
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidatorFunctionWrapHandler, field_validator

from longctx.config.arithmetic import ceil_div
from longctx.config.settings import Settings
from longctx.errors import ConfigError
from longctx.models.config import ModelConfig

Density = Annotated[float, Field(ge=0, le=1)]

# Above this share of its neurons, a layer runs them all and spares its router.
DENSE_ABOVE = 0.8
ROUTER = "_router."  # in the name of every router's parameter
_DEFAULT_HEAD_DENSITY = 0.3
_DEFAULT_RANK = 1024


class SparseConfig(Settings):
    trained: bool = False  # whether the weights include the routers. Training or importing them sets it
    selection: Literal["global", "per_rank"] = "global"

    attn_router: bool = True
    attn_topk: Density | tuple[Density, ...] | None = None  # the share of heads, or one for each layer; None is 0.3
    attn_recipe: Literal["farthest", "published"] = "farthest"  # what the router learns to find
    attn_rule: Literal["router", "fixed"] = "router"  # fixed takes the heads of largest mean norm, as a baseline
    skipped_head: Literal["mean", "zero"] | None = None  # None is the recipe's

    mlp_router: bool | None = None  # None has one if the activation is ReLU
    mlp_low_rank_dim: PositiveInt | None = None  # None is 1024, or half the width if that is less
    mlp_rule: Literal["topk", "threshold"] = "topk"
    mlp_topk: dict[PositiveInt, tuple[PositiveInt, ...]] = Field(default_factory=dict)  # each layer's k, by batch size
    mlp_density: Density | None = None  # one share of neurons for all layers, in place of mlp_topk
    mlp_act_th: float = 0.5

    @property
    def has_head_means(self) -> bool:
        return self.attn_recipe == "farthest"

    @property
    def fills_with_mean(self) -> bool:
        return self.skipped_head == "mean" if self.skipped_head else self.has_head_means

    def rank(self, dim: int) -> int:
        return self.mlp_low_rank_dim or min(_DEFAULT_RANK, dim // 2)

    def head_density(self, layer: int) -> float:
        if layer == 0 or not self.attn_router:
            return 1
        if isinstance(self.attn_topk, tuple):
            return self.attn_topk[layer]
        return _DEFAULT_HEAD_DENSITY if self.attn_topk is None else self.attn_topk

    def neuron_count(self, layer: int, neurons: int, batch: int) -> int:
        """k, from the nearest calibrated batch size: the larger of two that are equally near."""
        if self.mlp_density is not None:
            return share_of(neurons, self.mlp_density)
        return self.mlp_topk[min(self.mlp_topk, key=lambda size: (abs(size - batch), -size))][layer]

    def check_fits(self, layers: int, heads: int, neurons: int, activation: str) -> None:
        self._check_heads(layers, heads)
        if self.mlp_router and activation != "relu":
            raise ValueError(
                f"Routing neurons needs ReLU, whose zeros can be skipped, and this model has {activation}. "
                "Leave the MLP router out (model.sparse.mlp_router=false), and route its heads only."
            )
        asks_for_neurons = self.mlp_density not in (None, 1) or self.mlp_rule == "threshold"
        if asks_for_neurons and (self.mlp_router is False or activation != "relu"):
            raise ValueError(
                "model.sparse.mlp_density and mlp_rule need an MLP router, which needs ReLU, and this model has none. "
                "Drop them, or train one with `longctx train task=routers checkpoint=MODEL`."
            )
        if self.mlp_density is not None and self.mlp_rule == "threshold":
            raise ValueError("model.sparse.mlp_density and mlp_rule=threshold both choose the neurons. Drop one.")
        if self.mlp_density is not None and not share_of(neurons, self.mlp_density):
            raise ValueError(
                f"model.sparse.mlp_density={self.mlp_density:g} selects none of {neurons} neurons. Raise it."
            )
        for batch, counts in self.mlp_topk.items():
            if len(counts) != layers:
                raise ValueError(
                    f"model.sparse.mlp_topk.{batch} has {len(counts)} values. Give one for each of {layers} layers."
                )

    def _check_heads(self, layers: int, heads: int) -> None:
        if isinstance(self.attn_topk, tuple):
            if len(self.attn_topk) != layers:
                raise ValueError(
                    f"model.sparse.attn_topk has {len(self.attn_topk)} values, for {layers} layers. "
                    "Give one for each layer, or a single number."
                )
            if self.attn_topk[0] != 1:
                warnings.warn(f"Layer 0 keeps all heads, not {self.attn_topk[0]:g} of them.", stacklevel=1)
        if not self.attn_router and (self.attn_topk not in (None, 1) or self.attn_rule == "fixed"):
            raise ValueError(
                "model.sparse.attn_topk and attn_rule need a head router, and this model has none. Set attn_topk=1, "
                "or train one with `longctx train task=routers checkpoint=MODEL`."
            )
        if not self.has_head_means and (self.skipped_head == "mean" or self.attn_rule == "fixed"):
            raise ValueError(
                "model.sparse.skipped_head=mean and attn_rule=fixed need the heads' means, which routers of the "
                "published recipe lack. Train new ones with `longctx train task=routers checkpoint=MODEL`."
            )
        for layer in range(layers):
            if not share_of(heads, density := self.head_density(layer)):
                raise ValueError(
                    f"model.sparse.attn_topk={density:g} selects no head of the {heads} in layer {layer}. "
                    f"Set it to at least {min_density(heads)}."
                )

    @field_validator("attn_topk", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(
                f"model.sparse.attn_topk={value} is not a share of the heads. Give a number up to 1, or a list of them."
            ) from None


def share_of(count: int, density: float) -> int:
    """`density` of `count`, rounded down, though not for the last digit of a float: 0.29 of 100 is 29."""
    return int(count * density + 1e-9)


def min_density(count: int) -> float:
    return ceil_div(1000, count) / 1000


def sparse_of(config: ModelConfig) -> SparseConfig | None:
    return getattr(config, "sparse", None)


def is_routable(config: ModelConfig) -> bool:
    return "sparse" in type(config).model_fields


def check_routable(config: ModelConfig) -> None:
    if not is_routable(config):
        raise ConfigError(f"Routers are for OPT and GPT-2, and this is a {config.family} model. Choose one of those.")


def with_routers(config: ModelConfig) -> ModelConfig:
    """The same model with room for routers, which the caller has to provide."""
    check_routable(config)
    return config.replace(sparse=(sparse_of(config) or SparseConfig()).replace(trained=True))


def without_routers(config: ModelConfig) -> ModelConfig:
    """The same model, waiting for routers if it is sparse."""
    sparse = sparse_of(config)
    return config.replace(sparse=sparse.replace(trained=False)) if sparse else config

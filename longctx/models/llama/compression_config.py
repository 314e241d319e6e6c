"""The settings under `model.compression`, which `longctx compress` writes."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from longctx.cache import CacheDtype
from longctx.config.settings import Settings
from longctx.models.config import ModelConfig
from longctx.models.eviction.config import DEFAULT_BLOCK_SIZE, LEARNED, EvictionConfig, Share

FILL = "fill_"  # in the name of every parameter of a filled layer's predictors


class CompressionConfig(Settings):
    keep: Share | None = None  # of the tokens, under `learned` eviction. None is a model without a scorer
    block_size: PositiveInt = DEFAULT_BLOCK_SIZE  # of that eviction
    scorer_dim: PositiveInt = 64
    # For each layer, the KV heads that keep every token. The others keep sinks and a window. None is all of them.
    full_heads: tuple[tuple[NonNegativeInt, ...], ...] | None = None
    window: Annotated[int, Field(gt=0, le=2**20)] = 256
    sinks: Annotated[int, Field(ge=0, le=64)] = 4  # a document's first tokens: all heads keep them, and none is filled
    split: PositiveInt | None = None  # a prompt runs the layers below it, and the caches of the others are filled
    tail: PositiveInt = 256  # a prompt's last tokens, which run all layers
    cache_dtype: CacheDtype = "auto"  # what `model.cache_dtype=auto` means for this model

    def approximations(self, *, fills: bool) -> list[str]:
        """The steps that are on. A model that reads each prompt in one call `fills` no layer."""
        windowed = [f"heads with a window of {self.window}"] * (self.full_heads is not None)
        return windowed + [f"filled layers from {self.split}"] * (fills and self.split is not None)

    def check_fits(self, layers: int, kv_heads: int) -> None:
        if self.split is not None and self.split >= layers:
            raise ValueError(
                f"model.compression.split={self.split} leaves none of the {layers} layers to fill. Lower it."
            )
        heads = self.full_heads
        if heads is not None and (len(heads) != layers or any(head >= kv_heads for own in heads for head in own)):
            raise ValueError(
                f"model.compression.full_heads needs a list for each of {layers} layers, of heads below {kv_heads}."
            )


@lru_cache  # it is asked at every call of a model, and parsing is slow
def eviction_in_force(given: EvictionConfig | None, compression: CompressionConfig | None) -> EvictionConfig | None:
    """Return the `given` settings over those that `compress` chose, or None if nothing is evicted."""
    values: dict[str, Any] = {}
    if compression and compression.keep:
        values |= {"keep": compression.keep, "block_size": compression.block_size}
    elif given is None:
        return None
    values |= given.model_dump(exclude_none=True) if given else {}
    is_off = values.get("keep") == 1 and "method" not in values
    return None if is_off else EvictionConfig.parse({"method": LEARNED} | values, "model.eviction.")


def compression_of(config: ModelConfig) -> CompressionConfig | None:
    return getattr(config, "compression", None)

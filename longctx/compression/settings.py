"""The settings under `compress`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longctx.cache import CacheDtype
from longctx.config.schema import Seed
from longctx.models.eviction.config import Share
from longctx.planning.compression import CompressionEffort


class CompressSettings(CompressionEffort):
    # The budget.
    max_kl: PositiveFloat = 0.008  # from the source model, in nats a token, on text that follows a long prompt
    min_retrieval: Annotated[float, Field(ge=0, le=1)] = 0.9  # as a share of the source model's

    # The choices, with `full_heads` and `window`. Those left at None are searched.
    keep: Share | None = None
    split: PositiveInt | Literal["off"] | None = None
    cache_dtype: CacheDtype = "int8"
    sinks: Annotated[int, Field(ge=0, le=64)] = 4
    tail: PositiveInt = 256

    # The effort, with `length`, `samples` and `scorer_tokens`.
    gate_steps: PositiveInt = 30
    fill_tokens: PositiveInt = 12_288
    seed: Seed = 0

    @model_validator(mode="after")
    def _one_way_to_shrink(self) -> Self:
        if self.keep is not None and self.has_windows:
            raise ValueError(
                "compress.keep is for eviction, and full_heads and window are for windowed heads. Drop one."
            )
        return self

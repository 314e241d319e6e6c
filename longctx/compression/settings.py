"""The settings under `compress`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longctx.cache import CacheDtype
from longctx.config.schema import Seed
from longctx.planning.compression import CompressionEffort


class CompressSettings(CompressionEffort):
    # The budget.
    max_kl: PositiveFloat = 0.06  # from the source model, in nats a token, on text that follows a long prompt
    min_retrieval: Annotated[float, Field(ge=0, le=1)] = 0.9  # as a share of the source model's

    # The choices. Those left at None are searched.
    full_heads: NonNegativeInt | Literal["all"] | None = None
    window: Annotated[int, Field(gt=0, le=2**20)] | None = None
    split: PositiveInt | Literal["off"] | None = None
    cache_dtype: CacheDtype = "int8"
    sinks: Annotated[int, Field(ge=0, le=64)] = 4
    tail: PositiveInt = 256

    # The effort, with `length` and `samples`.
    gate_steps: PositiveInt = 30
    fill_tokens: PositiveInt = 12_288
    seed: Seed = 0

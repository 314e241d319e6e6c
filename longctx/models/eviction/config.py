"""The settings under `model.eviction`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from longctx.cache.eviction import Schedule
from longctx.config.settings import Settings
from longctx.errors import suggest
from longctx.system.imports import IMPORT_PATH

KVZIP, LEARNED = BUILT_IN = ("kvzip", "learned")
DEFAULT_KEEP, DEFAULT_BLOCK_SIZE = 0.25, 512
Share = Annotated[float, Field(gt=0, le=1)]


class EvictionConfig(Settings):
    method: str | None = None  # a built-in one or an import path; None is the one that `compress` calibrated
    keep: Share | None = None  # None is what `compress` chose, or else DEFAULT_KEEP
    block_size: PositiveInt | None = None  # the tokens that are scored together and share a budget. None is as for keep
    window: NonNegativeInt | None = None  # a token stays at least until so many have followed it; None is a block
    sinks: NonNegativeInt = 4  # a document's first tokens, which always stay

    @property
    def schedule(self) -> Schedule:
        block_size = self.block_size or DEFAULT_BLOCK_SIZE
        return Schedule(self.keep or DEFAULT_KEEP, block_size, block_size if self.window is None else self.window)

    @property
    def import_path(self) -> str | None:
        return None if self.method in BUILT_IN else self.method

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if (path := self.import_path) is not None and not IMPORT_PATH.fullmatch(path):
            raise ValueError(
                f"Unknown model.eviction.method={path}. {suggest(path, BUILT_IN)} "
                "One of your own is an import path, such as mine.SmallKeys."
            )
        for name in ("window", "sinks"):
            if (getattr(self, name) or 0) > self.schedule.block_size:
                raise ValueError(
                    f"model.eviction.{name}={getattr(self, name)} exceeds the block of "
                    f"{self.schedule.block_size} tokens. Lower it, or raise model.eviction.block_size."
                )
        return self

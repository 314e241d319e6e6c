"""Choosing the split, the window and the number of full heads within a budget for quality."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from longctx.compression.calibration import Calibration, Choice, Part
from longctx.compression.quality import Quality
from longctx.compression.settings import CompressSettings
from longctx.errors import ConfigError
from longctx.models.llama import LlamaConfig
from longctx.models.registry import meta_model
from longctx.planning.compression import SPLIT_SHARES
from longctx.planning.work import cache_bytes

log = logging.getLogger(__name__)


_HEADS = (0.15, 0.2, 0.25, 0.33, 0.4, 0.5, 0.6, 0.8)
_WINDOWS = (1 / 16, 1 / 8)  # as shares of the samples' length
# Fills are judged on text like that which they were fitted to, and lose several times as much on other text.
_BUDGET_SHARE_OF_FILLING = 0.25


def candidate_splits(config: LlamaConfig, settings: CompressSettings) -> list[int]:
    if settings.split == "off":
        return []
    if config.depends_on_call_length:  # its prompts are read in one call
        if settings.split is not None:
            raise ConfigError(
                f"Under model.rope_method={config.rope_method} no layer can be filled. Drop compress.split."
            )
        return []
    if settings.split is not None and settings.split >= config.n_layers:
        raise ConfigError(
            f"compress.split={settings.split} leaves none of the {config.n_layers} layers to fill. Lower it."
        )
    shares = {round(share * config.n_layers) for share in SPLIT_SHARES}
    return [settings.split] if settings.split else sorted(shares & set(range(1, config.n_layers)))


class Search:
    """Quality is taken to rise with the split and with the heads, so each is found by bisection."""

    def __init__(self, calibration: Calibration, splits: Sequence[int]) -> None:
        self._calibration, self._settings, self._total = calibration, calibration.settings, len(calibration.heads)
        settings = self._settings
        self._splits: list[int | None] = [*splits] if isinstance(settings.split, int) else [*splits, None]
        self._windows = (
            [settings.window] if settings.window else [int(share * calibration.length) for share in _WINDOWS]
        )
        self._heads = sorted({*(int(share * self._total) for share in _HEADS), self._total})
        if settings.full_heads is not None:
            self._heads = [self._total if settings.full_heads == "all" else settings.full_heads]
        if self._heads[-1] > self._total:
            raise ConfigError(f"compress.full_heads={settings.full_heads}, and the model has {self._total}. Lower it.")
        self.tried: dict[Choice, Quality] = {}

    def choose(self) -> Choice:
        """The choice that saves most on the search's samples, made milder until it holds on the held-out ones."""
        split = _first(self._splits, self._fills_well)
        choice = min((self._fewest_heads(window, split) for window in self._windows), key=self.cache_bytes)
        while not self._holds(choice, "held-out"):
            choice = self._milder(choice)
        return choice

    def cache_bytes(self, choice: Choice) -> int:
        """At twice the samples' length, since a window counts for less in the long prompts that compression is for."""
        calibration = self._calibration
        config = calibration.model.config.replace(compression=calibration.settings_for(choice))
        return cache_bytes(meta_model(config), 2 * calibration.length, calibration.model.compute_dtype)

    def _fewest_heads(self, window: int, split: int | None) -> Choice:
        return _first([Choice(heads, window, split) for heads in self._heads], lambda each: self._holds(each, "heads"))

    def _milder(self, choice: Choice) -> Choice:
        if choice.window < self._windows[-1] and choice.full_heads < self._total:
            return choice._replace(window=self._windows[-1])
        if more := [heads for heads in self._heads if heads > choice.full_heads]:
            return choice._replace(full_heads=more[0])
        if choice.split != self._splits[-1]:
            return self._fewest_heads(self._windows[-1], self._splits[self._splits.index(choice.split) + 1])
        own, source = (self._calibration.quality(each, "held-out") for each in (choice, None))
        raise ConfigError(
            f"No choice meets the budget of compress.max_kl={self._settings.max_kl:g} and compress.min_retrieval="
            f"{self._settings.min_retrieval:g}. The mildest has a KL of {own.kl:.3g}, and a retrieval of "
            f"{own.retrieval:.2f} against {source.retrieval:.2f}. Nothing was written. "
            "Widen the budget, or fix fewer of the choices."
        )

    def _fills_well(self, split: int | None) -> bool:
        choice = Choice(self._total, self._windows[-1], split)
        # The rounding of a 4-bit cache alone would use up filling's share of the budget.
        unfilled = choice._replace(split=None) if self._settings.cache_dtype == "int4" else None
        own, base = (self._calibration.quality(each, "split") for each in (choice, unfilled))
        allowed_loss = _BUDGET_SHARE_OF_FILLING * (1 - self._settings.min_retrieval)
        retrieves = not base.found or base.kept - own.kept <= allowed_loss
        holds = retrieves and own.kl - base.kl <= _BUDGET_SHARE_OF_FILLING * self._settings.max_kl
        log.info("Split %s: KL %.4f, %.1f%% of the retrieval kept%s", split, own.kl, 100 * own.kept, _verdict(holds))
        return holds

    def _holds(self, choice: Choice, part: Part) -> bool:
        own, source = (self._calibration.quality(each, part) for each in (choice, None))
        self.tried.setdefault(choice, own)
        retrieves = not source.found or own.retrieval >= self._settings.min_retrieval * source.retrieval
        holds = retrieves and own.kl <= self._settings.max_kl
        log.info(
            "%d full heads, window %d, split %s%s: KL %.4f, retrieval %.2f against %.2f%s",
            *(*choice, ", on held-out text" if part == "held-out" else ""),
            *(own.kl, own.retrieval, source.retrieval, _verdict(holds)),
        )
        return holds


def _verdict(holds: bool) -> str:
    return "" if holds else ", which is over the budget"


_Option = TypeVar("_Option")


def _first(options: Sequence[_Option], holds: Callable[[_Option], bool]) -> _Option:
    """The first option that holds, or else the last."""
    return options[bisect_left(options, True, hi=len(options) - 1, key=holds)]

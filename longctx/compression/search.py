"""Choosing how much of the cache to keep, and then the split, within a budget for quality."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from longctx.compression.calibration import Calibration, Choice, Part, full_heads
from longctx.compression.quality import Quality
from longctx.compression.settings import CompressSettings
from longctx.errors import ConfigError
from longctx.models.llama import LlamaConfig
from longctx.models.registry import meta_model
from longctx.planning.compression import SPLIT_SHARES
from longctx.planning.work import cache_bytes

log = logging.getLogger(__name__)

_SHARES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0)  # of the tokens, or of the heads
_WINDOW = 1 / 8  # as a share of the samples' length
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


def candidate_sizes(config: LlamaConfig, settings: CompressSettings, length: int) -> list[Choice]:
    """Return the ways to shrink the cache, the smallest first."""
    heads = len(full_heads(config))
    if isinstance(settings.full_heads, int) and settings.full_heads > heads:
        raise ConfigError(f"compress.full_heads={settings.full_heads}, and the model has {heads}. Lower it.")
    if settings.full_heads == "all" or (not heads and settings.keep is None):
        return [Choice()]
    # Eviction does not work where the keys follow the text's length, and windows do.
    if settings.has_windows or (config.depends_on_call_length and settings.keep is None):
        window = settings.window or int(_WINDOW * length)
        counts = (
            sorted({int(share * heads) for share in _SHARES}) if settings.full_heads is None else [settings.full_heads]
        )
        return [Choice(full_heads=count, window=window) if count < heads else Choice() for count in counts]
    return [Choice(keep=keep) if keep < 1 else Choice() for keep in ([settings.keep] if settings.keep else _SHARES)]


class Search:
    """Quality is taken to rise with the size and with the split, so each is found by bisection."""

    def __init__(self, calibration: Calibration, sizes: Sequence[Choice], splits: Sequence[int]) -> None:
        self._calibration, self._settings, self._sizes = calibration, calibration.settings, sizes
        self._splits: list[int | None] = [*splits] if isinstance(self._settings.split, int) else [*splits, None]
        self.tried: dict[Choice, Quality] = {}

    def choose(self) -> Choice:
        """Return the smallest cache that holds, with the lowest split for which the rest of the budget suffices.

        Each must hold on the search's samples, and then on the held-out ones.
        """
        sizes = [size._replace(split=self._splits[-1]) for size in self._sizes]
        smallest = sizes.index(_first(sizes, lambda each: self._holds(each, "search")))
        if (size := next((each for each in sizes[smallest:] if self._holds(each, "held-out")), None)) is None:
            own, source = (self._calibration.quality(each, "held-out") for each in (sizes[-1], None))
            raise ConfigError(
                f"No choice meets the budget of compress.max_kl={self._settings.max_kl:g} and compress.min_retrieval="
                f"{self._settings.min_retrieval:g}. The mildest has a KL of {own.kl:.3g}, and a retrieval of "
                f"{own.retrieval:.2f} against {source.retrieval:.2f}. Nothing was written. "
                "Widen the budget, or fix fewer of the choices."
            )
        lowest = self._splits.index(_first(self._splits, lambda split: self._fills_well(split, size)))
        filled = (size._replace(split=split) for split in self._splits[lowest:-1])
        return next((each for each in filled if self._holds(each, "held-out")), size)

    def cache_bytes(self, choice: Choice) -> int:
        """Return the cache's size at twice the samples' length: in a long prompt, a window counts for less."""
        calibration = self._calibration
        config = calibration.model.config.replace(compression=calibration.settings_for(choice))
        return cache_bytes(meta_model(config), 2 * calibration.length, calibration.model.compute_dtype)

    def _fills_well(self, split: int | None, size: Choice) -> bool:
        calibration, settings = self._calibration, self._settings
        own, unfilled = (calibration.quality(Choice(split=each), "split") for each in (split, None))
        left = settings.max_kl - calibration.quality(size, "held-out").kl
        finds_any = calibration.quality(None, "split").found
        retrieves = not finds_any or unfilled.kept - own.kept <= _BUDGET_SHARE_OF_FILLING * (1 - settings.min_retrieval)
        holds = retrieves and own.kl - unfilled.kl <= _BUDGET_SHARE_OF_FILLING * left
        log.info("Split %s: KL %.4f, %.1f%% of the retrieval kept%s", split, own.kl, 100 * own.kept, _verdict(holds))
        return holds

    def _holds(self, choice: Choice, part: Part) -> bool:
        own, source = (self._calibration.quality(each, part) for each in (choice, None))
        self.tried.setdefault(choice, own)
        retrieves = not source.found or own.retrieval >= self._settings.min_retrieval * source.retrieval
        holds = retrieves and own.kl <= self._settings.max_kl
        log.info(
            "%s%s: KL %.4f, retrieval %.2f +- %.2f against %.2f%s",
            *(choice, ", on held-out text" if part == "held-out" else ""),
            *(own.kl, own.retrieval, own.retrieval_error, source.retrieval, _verdict(holds)),
        )
        return holds


def _verdict(holds: bool) -> str:
    return "" if holds else ", which is over the budget"


_Option = TypeVar("_Option")


def _first(options: Sequence[_Option], holds: Callable[[_Option], bool]) -> _Option:
    """The first option that holds, or else the last."""
    return options[bisect_left(options, True, hi=len(options) - 1, key=holds)]

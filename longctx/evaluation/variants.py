"""Settings that are scored side by side on the same samples, and the errors of their means."""

import shlex
from collections.abc import Sequence
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.errors import ConfigError
from longctx.tasks.selection import select


class Variant(NamedTuple):
    name: str
    checkpoint: Checkpoint


class Mean(NamedTuple):
    value: float
    error: float | None  # the standard error, which one sample does not give


def variants_of(
    checkpoints: Sequence[str | None],
    overrides: Sequence[str],
    versus: Sequence[str],
    *,
    fast: bool,
    device: str,
    world_size: int,
) -> list[Variant]:
    """Return each model under `overrides`, and then again with each of `versus` added to those."""
    variants = []
    for given in checkpoints:
        for added in ("", *versus):
            chosen = select(given, [*overrides, *_split(added)], fast=fast, device=device, world_size=world_size)
            variants.append(Variant(f"{given or chosen.name} {added}".strip(), chosen))
    return variants


def mean_of(*groups: Sequence[float]) -> Mean:
    """Return the mean of the groups' means. Their samples are independent, so each must be a reading of its own."""
    value = fmean(map(fmean, groups))
    if min(map(len, groups)) < 2:
        return Mean(value, None)
    return Mean(value, sqrt(sum(stdev(group) ** 2 / len(group) for group in groups)) / len(groups))


def difference_of(groups: Sequence[Sequence[float]], first: Sequence[Sequence[float]]) -> Mean:
    """Return by how much `groups` exceed the `first`. Pairing the samples takes their difficulty out of the error."""
    pairs = (zip(own, other, strict=True) for own, other in zip(groups, first, strict=True))
    return mean_of(*([own - other for own, other in group] for group in pairs))


def _split(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError:
        raise ConfigError(f"--versus {overrides} has a quote or a backslash that is left open. Close it.") from None

"""Random draws that are the same in every version of Python, which promises that of `Random.random` alone."""

import random
from collections.abc import Iterable
from typing import TypeVar

_Item = TypeVar("_Item")


def below(rng: random.Random, count: int) -> int:
    """Return a random integer from 0 to `count` - 1."""
    return int(rng.random() * count)


def shuffled(rng: random.Random, items: Iterable[_Item]) -> list[_Item]:
    return sorted(items, key=lambda _: rng.random())

"""An endless, shuffled mixture of sources, in which sample i is a pure function of the data, the seed and i.

Nothing is read ahead and nothing is remembered, so resuming a run, on any number of ranks, needs only its step.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from longctx.data.samples import Ids, Sample, SampleList

# Every block of this many samples holds each source in its share, and at least once.
BLOCK = 1 << 16
_ROUNDS = 6


class Mixture:
    def __init__(self, sources: Sequence[SampleList], weights: Sequence[float], seed: int) -> None:
        self._sources, self._seed = sources, seed
        self._quotas = np.maximum(np.rint(BLOCK * np.array(weights) / sum(weights)), 1).astype(np.int64)
        self._draws = lru_cache(maxsize=2)(self._draw_block)

    def __getitem__(self, index: int) -> Sample:
        source, position = self.locate(index)
        return self._sources[source][position]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and its place there. A source gives every sample before it repeats one."""
        source, drawn = 0, index
        if len(self._sources) > 1:
            block, slot = divmod(index, int(self._quotas.sum()))
            sources, earlier = self._draws(block)
            source = int(sources[slot])
            drawn = block * int(self._quotas[source]) + int(earlier[slot])
        size = len(self._sources[source])
        epoch, position = divmod(drawn, size)
        return source, permute(position, size, f"{self._seed}:{source}:{epoch}")

    def _draw_block(self, block: int) -> tuple[Ids, Ids]:
        """The source of each slot, and how many earlier slots of the block have that source."""
        slots = np.arange(self._quotas.sum())
        # Raw bits, because NumPy keeps those the same across versions, and does not promise that of `shuffle`.
        order = np.random.PCG64([self._seed, block]).random_raw(len(slots)).argsort(kind="stable")
        sources = np.repeat(np.arange(len(self._quotas)), self._quotas)[order]
        earlier = np.empty_like(slots)
        earlier[sources.argsort(kind="stable")] = slots - np.repeat(self._quotas.cumsum() - self._quotas, self._quotas)
        return sources, earlier


def permute(index: int, size: int, key: str) -> int:
    """Where a pseudo-random permutation of range(size) sends `index`, without storing the permutation.

    A Feistel network permutes the next power of four, and is applied again until it lands below `size`.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2s(f"{key}:{round_}:{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << bits | right
        if index < size:
            return index

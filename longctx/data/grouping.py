"""Batches whose samples have the same number of windows, so that no rank waits for another's longer ones."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from longctx.data.record_samples import Concatenation
from longctx.data.samples import Ids
from longctx.errors import DataError

log = logging.getLogger(__name__)


class GroupedOrder:
    """Each epoch groups the samples anew. A step's batch is a pure function of the data, the seed and the step."""

    def __init__(
        self,
        samples: Concatenation,
        windows: Ids,
        size: int,
        seed: int,
        *,
        strict: bool,
        sort: Literal["ascend", "descend"] | None,
    ) -> None:
        """`windows` has a count for each sample. `strict` keeps a batch to one count, and drops what is left over."""
        self._samples, self._windows, self._size, self._seed = samples, windows, size, seed
        self._strict, self._sort = strict, sort
        self._epoch = lru_cache(maxsize=1)(self._batches)
        self._steps = len(self._epoch(0))
        if not self._steps:
            raise DataError(
                f"No {size} samples have the same number of windows, so strict grouping leaves no batch. "
                "Set task.beacon.group_by_stride=relaxed, or lower data.global_batch_size."
            )
        if left := len(samples) - sum(map(len, self._epoch(0))):
            log.warning("Strict grouping leaves %d of %d samples out of each epoch.", left, len(samples))

    def __call__(self, step: int) -> tuple[Concatenation, Sequence[int]]:
        epoch, index = divmod(step, self._steps)
        return self._samples, self._epoch(epoch)[index].tolist()

    def _batches(self, epoch: int) -> list[Ids]:
        bits, size = np.random.PCG64([self._seed, epoch]), self._size
        order = np.lexsort((bits.random_raw(len(self._windows)), self._windows))
        runs = np.split(order, np.flatnonzero(np.diff(self._windows[order])) + 1) if self._strict else [order]
        batches = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        batches = [batch for batch in batches if len(batch) == size or not self._strict]
        if self._sort is None:
            return [batches[index] for index in np.argsort(bits.random_raw(len(batches)), kind="stable")]
        return batches if self._sort == "ascend" else batches[::-1]

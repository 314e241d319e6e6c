"""The memory of a model with beacons."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from longctx.kernels.quantized import unpack_entries
from longctx.models.beacon.windows import Cursor, WindowSchedule
from longctx.models.cache import KVCache, LayerCache, RowState


class CompressedCache(KVCache):
    """One layer's sink, memory and open window, end to end."""

    def reserve(self, length: int) -> None:
        """How many entries a length needs depends on its ratios, which `Cursors` works out."""

    def reserve_entries(self, entries: int) -> None:
        super().reserve(entries)

    def rounded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What `read` would give after `write`."""
        keys, values = (unpack_entries(self._pack(x), self.spec.head_dim, x.dtype) for x in (keys, values))
        return keys, values

    @property
    def _keeps_every_token(self) -> bool:
        return False


class Cursors(LayerCache):
    """The `Cursor` of each row, kept in the cache as one more layer."""

    def __init__(self) -> None:
        self.rows: list[Cursor] = []
        self._expected = self._planned = self._entries = 0

    def reserve(self, length: int) -> None:
        self._expected = max(self._expected, length)

    def entries_needed(self, schedule: WindowSchedule, lengths: Sequence[int]) -> int:
        """The most that a row will hold up to the expected length or, past that, until its window closes."""
        window = schedule.config.window
        if max(lengths) > self._planned or self._expected > self._planned:
            self._planned = self._expected if self._expected >= max(lengths) else max(lengths) + -max(lengths) % window
            for cursor, length in set(zip(self.rows, lengths, strict=True)):
                ahead = list(schedule.segments(cursor, self._planned - length, self._planned))
                peaks = (max(segment.before.held + segment.slots, segment.after.held) for segment in ahead)
                self._entries = max(self._entries, cursor.held, *peaks)
        return self._entries

    def state_dict(self) -> dict[str, Tensor]:
        return {"cursors": torch.tensor(self.rows)} if self.rows else {}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self.rows = [Cursor(*row) for row in state["cursors"].tolist()]

    def snapshot(self, row: int) -> dict[str, Tensor]:
        return {"cursor": torch.tensor(self.rows[row])}

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        self.rows = [Cursor(*row.snapshot["cursor"].tolist()) for row in rows]

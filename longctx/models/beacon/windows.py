"""Cutting a sequence into windows, and giving each its ratio. This is arithmetic on counts, the same for all layers.

A window's slots are its raw tokens and its beacons. What a layer holds is always laid out as sink, memory, and the
slots of the open window, and an entry's place there is its position.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from longctx.models.llama.beacon_config import BeaconConfig

NO_RATIO = -1


class Cursor(NamedTuple):
    """How far a sequence has come among its windows. Saved caches store these fields by position."""

    window: int = 0  # the index of the open one
    filled: int = 0  # its raw tokens
    ratio: int = NO_RATIO
    first_ratio: int = NO_RATIO
    uncompressed: int = 0  # windows so far of ratio 0
    sink: int = 0  # these three count the entries held
    memory: int = 0
    slots: int = 0
    reach: int = 0  # the positions that the window, once full, may need; the held keys are rotated for this length

    @property
    def settled(self) -> int:
        return self.sink + self.memory

    @property
    def held(self) -> int:
        return self.settled + self.slots


class Segment(NamedTuple):
    """The part of one window that a call computes."""

    before: Cursor
    ratio: int  # 0 for no beacons
    raw: int
    beacons: int
    reach: int
    closes: bool
    after: Cursor

    @property
    def slots(self) -> int:
        return self.raw + self.beacons


@dataclass(frozen=True)
class WindowSchedule:
    """Cuts the tokens of one call into segments, and chooses each window's ratio."""

    config: BeaconConfig
    positions: int  # that the model has, after RoPE scaling
    seed: int
    training: bool = False

    def segments(self, cursor: Cursor, tokens: int, length: int) -> Iterator[Segment]:
        """Take in `tokens` more of a sequence, of which `length` have been given in all."""
        config = self.config
        while tokens:
            raw = min(tokens, config.window - cursor.filled)
            tokens -= raw
            last = self.training and not tokens  # nothing would ever read its beacons
            closes = cursor.filled + raw == config.window and not last
            drawn = cursor
            if cursor.ratio == NO_RATIO and (closes or (config.interleaves and not last)):
                ratio = self.ratio_for(cursor, length)
                drawn = cursor._replace(ratio=ratio, first_ratio=cursor.first_ratio if cursor.window else ratio)
            ratio, reach, beacons = max(drawn.ratio, 0), cursor.settled + config.window, 0
            if ratio and config.interleaves:
                reach, beacons = reach + config.step // ratio, (cursor.filled + raw) // ratio - cursor.filled // ratio
            elif ratio:
                beacons = config.step // ratio
            after = drawn._replace(filled=cursor.filled + raw, slots=cursor.slots + raw + beacons, reach=reach)
            after = self._closed(after) if closes else after
            yield Segment(cursor, ratio, raw, beacons, reach, closes, after)
            cursor = after

    def ratio_for(self, cursor: Cursor, length: int) -> int:
        config = self.config
        if len(config.ratios) == 1:
            return config.ratios[0]
        if config.ratio_mix == "step-random":
            return self._draw(self._eligible(cursor, length), cursor.window)
        at_first = self._eligible(Cursor(), length)
        if config.ratio_mix == "sequence":
            return at_first[cursor.window % len(at_first)]
        if cursor.window:
            return cursor.first_ratio
        if config.headroom is None:
            return self._draw(at_first, 0)
        capacities = {ratio: config.capacity(ratio, self.positions) for ratio in at_first}
        enough = [ratio for ratio in at_first if capacities[ratio] >= length + config.headroom]
        return min(enough, key=capacities.__getitem__, default=max(at_first))

    def _eligible(self, cursor: Cursor, length: int) -> list[int]:
        """In training, one window at most stays uncompressed, and only with a full one after it."""
        config = self.config
        followed = (cursor.window + 1) * config.step + config.window <= length
        may_skip = not self.training or (followed and not cursor.uncompressed)
        return [ratio for ratio in config.ratios if ratio or may_skip] or [0]

    def _draw(self, ratios: list[int], window: int) -> int:
        # Of all its methods, Python promises to keep only `random` the same across versions.
        return ratios[int(random.Random(f"{self.seed}:{window}").random() * len(ratios))]

    def _closed(self, full: Cursor) -> Cursor:
        config = self.config
        return full._replace(
            window=full.window + 1,
            filled=config.window - config.step,
            slots=config.window - config.step,
            ratio=NO_RATIO,
            uncompressed=full.uncompressed + (full.ratio == 0),
            sink=config.sink_size,
            memory=full.memory + config.step // (full.ratio or 1),
        )

"""From the segments of one call to the tensors that every layer needs: slots, rotations, masks and moves."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longctx.kernels.transfer import to_device
from longctx.layout import Layout
from longctx.models.beacon.windows import Segment
from longctx.models.layers import Rotation, rotation_at
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.frequencies import rotary_frequencies

_AUTHORS_YARN = {"rope_beta_fast": 128.0, "rope_beta_slow": 2.0}
_AUTHORS_YARN_SLOPE = 0.07


class KVMove(NamedTuple):
    """Keep the first entries, and after them put those at `sources`, rotated to their new positions.

    Keys are held with their rotation, which changes only here. Decoding then reads them as it does any cache.
    """

    kept: int
    sources: Tensor
    rotation: Rotation

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        moved = self.rotation(keys[:, self.sources]), values[:, self.sources]
        return torch.cat([keys[:, : self.kept], moved[0]], 1), torch.cat([values[:, : self.kept], moved[1]], 1)


class WindowStep(NamedTuple):
    """A segment, as attention takes it."""

    held: int  # entries before it; 0 starts a document
    slots: int
    opening: KVMove | None  # to frequencies that have changed
    beacon_mask: Tensor | None  # [beacons, held + slots], for appended beacons that do not see all before them
    closing: KVMove | None


@dataclass(frozen=True)
class SlotLayout(Layout):
    """A layout in which both raw tokens and beacons count as tokens."""

    beacons: tuple[Tensor, ...] = ()  # the rows and the columns of the beacons
    # The steps of each set of like rows. Empty if every row just adds to what it holds, as in ordinary attention.
    groups: dict[tuple[int, ...], list[WindowStep]] = field(default_factory=dict)


class Plan(NamedTuple):
    layout: SlotLayout
    rotation: Rotation
    sources: Tensor  # [B, slots], the token that each raw slot holds
    places: Tensor  # [B, T], the slot of each token


def plan_call(
    config: LlamaConfig, rows: Sequence[tuple[Segment, ...]], held: Sequence[int], ids: Tensor, dtype: torch.dtype
) -> Plan:
    """Row b goes through rows[b], and held[b] entries are cached for it."""
    alike: defaultdict[tuple[Segment, ...], list[int]] = defaultdict(list)
    for row, segments in enumerate(rows):
        alike[segments].append(row)
    geometry = _SlotGeometry(config, torch.empty(0, dtype=dtype, device=ids.device))
    slots = {segments: geometry.slots(segments) for segments in alike}
    is_beacon, positions, freqs_cis = (
        pad_sequence(list(part), True) for part in zip(*(slots[row] for row in rows), strict=True)
    )

    counts = [sum(segment.slots for segment in segments) for segments in rows]
    real = torch.arange(is_beacon.shape[1]) < torch.tensor(counts)[:, None]
    is_raw = real & ~is_beacon
    sources = (is_raw.cumsum(1) - 1).clamp(min=0)
    places = torch.zeros(ids.shape, dtype=torch.long)
    places[is_raw.nonzero()[:, 0], sources[is_raw]] = is_raw.nonzero()[:, 1]

    groups = {tuple(members): [geometry.step(segment) for segment in segments] for segments, members in alike.items()}
    only_adds = all(_only_adds(steps, held[row]) for members, steps in groups.items() for row in members)
    layout = SlotLayout(
        to_device(positions, ids.device),
        [(count,) if count else () for count in counts],
        list(held),
        counts,
        real=None if real.all() else to_device(real, ids.device),
        beacons=tuple(to_device(index, ids.device) for index in is_beacon.nonzero(as_tuple=True)),
        groups={} if only_adds else groups,
    )
    rotation = Rotation(freqs_cis, False, config.backend)
    return Plan(layout, rotation, to_device(sources, ids.device), to_device(places, ids.device))


def _only_adds(steps: list[WindowStep], held: int) -> bool:
    return len(steps) <= 1 and all(step.held == held and not (step.opening or step.closing) for step in steps)


class _SlotGeometry:
    def __init__(self, config: LlamaConfig, like: Tensor) -> None:
        assert config.beacon is not None
        self._config, self._beacon, self._like = config, config.beacon, like

    def slots(self, segments: Sequence[Segment]) -> tuple[Tensor, ...]:
        """Whether each slot is a beacon, its position and its rotation. A row with no slot gets one of padding."""
        if not segments:
            return torch.tensor([False]), torch.tensor([0]), self._freqs_cis(torch.tensor([0]), 0)
        positions = [self._positions(segment)[segment.before.slots :] for segment in segments]
        kinds = [self._is_beacon(segment)[segment.before.slots :] for segment in segments]
        freqs_cis = [self._freqs_cis(own, segment.reach) for own, segment in zip(positions, segments, strict=True)]
        return torch.cat(kinds), torch.cat(positions), torch.cat(freqs_cis)

    def step(self, segment: Segment) -> WindowStep:
        before, opening = segment.before, None
        if before.held and self._scaled_length(before.reach) != self._scaled_length(segment.reach):
            everything = torch.arange(before.held)
            opening = self._move(0, everything, self._freqs_cis(everything, before.reach), segment.reach)
        closing = self._closing(segment) if segment.closes else None
        return WindowStep(before.held, segment.slots, opening, self._mask(segment), closing)

    # The next three cover the window from its first slot to the segment's last.

    def _is_beacon(self, segment: Segment) -> Tensor:
        slots = torch.arange(segment.before.slots + segment.slots)
        if self._beacon.interleaves and segment.ratio:
            return slots % (segment.ratio + 1) == segment.ratio
        return slots >= len(slots) - segment.beacons

    def _positions(self, segment: Segment) -> Tensor:
        positions = torch.arange(segment.before.slots + segment.slots)
        if (view := self._view(segment)) is not None:  # a beacon stands right after the last slot that it sees
            positions[-segment.beacons :] = view.sum(1) - 1
        return segment.before.settled + positions

    def _view(self, segment: Segment) -> Tensor | None:
        """The slots that each appended beacon sees, unless that is all up to itself."""
        beacon, ratio = self._beacon, segment.ratio
        if beacon.attn == "full-coverage" or not segment.beacons:
            return None
        beacons, part = torch.arange(segment.beacons), torch.arange(beacon.window) // ratio
        raw = part == beacons[:, None] if beacon.attn == "segmentation" else part <= beacons[:, None]
        return torch.cat([raw, beacons <= beacons[:, None] if beacon.attend_prev else beacons == beacons[:, None]], 1)

    def _mask(self, segment: Segment) -> Tensor | None:
        if (view := self._view(segment)) is None:
            return None
        return to_device(torch.cat([view.new_ones(len(view), segment.before.settled), view], 1), self._like.device)

    def _closing(self, segment: Segment) -> KVMove:
        beacon, settled, kinds = self._beacon, segment.before.settled, self._is_beacon(segment)
        sink = torch.arange(0 if segment.before.window else beacon.sink_size)
        memory = kinds.nonzero()[:, 0] if segment.ratio else torch.arange(beacon.step)
        slots = torch.cat([sink, memory, torch.arange(beacon.step, beacon.window)])
        old_freqs_cis = self._freqs_cis(self._positions(segment)[slots], segment.reach)
        return self._move(settled, settled + slots, old_freqs_cis, segment.reach)

    def _move(self, kept: int, sources: Tensor, old_freqs_cis: Tensor, reach: int) -> KVMove:
        freqs_cis = self._freqs_cis(kept + torch.arange(len(sources)), reach) / old_freqs_cis
        rotation = Rotation(freqs_cis[None], False, self._config.backend)
        return KVMove(kept, to_device(sources, self._like.device), rotation)

    def _freqs_cis(self, positions: Tensor, reach: int) -> Tensor:
        config, length = self._config, self._scaled_length(reach)
        if config.rope_method == "yarn" and self._beacon.authors_yarn:
            factor = max(config.rope_factor, length / config.unscaled_length)
            scaled = {"rope_factor": factor, "rope_attention_factor": 1 + _AUTHORS_YARN_SLOPE * math.log(factor)}
            config = config.model_copy(update=_AUTHORS_YARN | scaled)
        frequencies, magnitude = rotary_frequencies(config, length)
        where = to_device(positions, self._like.device)
        return rotation_at(
            where,
            frequencies,
            self._like,
            interleaved=False,
            backend=config.backend,
            magnitude=magnitude,
            constant=not length,
        ).freqs_cis

    def _scaled_length(self, reach: int) -> int:
        """`reach` where the frequencies depend on it, and otherwise 0."""
        config = self._config
        if config.rope_method == "dynamic":
            return reach if reach > config.unscaled_length else 0
        grows = config.rope_method == "yarn" and self._beacon.authors_yarn
        return reach if grows and reach > config.unscaled_length * config.rope_factor else 0

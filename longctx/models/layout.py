"""Where the tokens of one call stand: their positions, their documents, and which of them are padding.

A model sees every row with its real tokens first, wherever the caller put the padding. Causal layers then need no
padding mask, and a cache has no holes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx.errors import ConfigError
from longctx.kernels import Row
from longctx.kernels.transfer import to_device, to_host


class Phase(Enum):
    """Only a sparse model tells these apart."""

    PREFILL = auto()  # training, scoring or a prompt
    DECODE = auto()  # one token a row, after a prompt
    TEACHER_FORCED = auto()  # all tokens at once, each computed as if it were decoded, in a batch of one


class SequenceState:
    """How far each row of a batch has been read."""

    def __init__(self, capacity: int | None) -> None:
        self.capacity = capacity
        self.lengths: list[int] = []  # per row, the real tokens read
        self.positions: list[int] = []  # per row, those of them that belong to the open document
        self.documents: list[int] = []  # per row, that document's id, if ids were given

    def lengths_after(self, counts: Sequence[int]) -> list[int]:
        """Check that the cache can take counts[b] more tokens in row b."""
        if self.lengths and len(counts) != len(self.lengths):
            raise ConfigError(f"The cache holds {len(self.lengths)} rows and the input {len(counts)}. Use a new cache.")
        lengths = [old + new for old, new in zip(self.lengths or [0] * len(counts), counts, strict=True)]
        if self.capacity is not None and max(lengths) > self.capacity:
            raise ConfigError(
                f"{max(lengths):,} tokens do not fit a cache of capacity {self.capacity:,}. "
                "Give new_cache a larger capacity, or none to let it grow."
            )
        return lengths


class DeviceSlots(NamedTuple):
    """Where one decoding step stands in one KV cache, as tensors that a CUDA graph can read."""

    spans: Tensor  # [B, 2]: the first slot that each row's token sees, and one past the last
    new: Tensor  # [B]: the slot that it takes


@dataclass(frozen=True)
class Layout:
    positions: Tensor  # [B or 1, T], counted from the start of each document; 0 for padding
    documents: list[tuple[int, ...]]  # per row, the tokens of each document in this call
    pasts: list[int]  # per row, the cached tokens of the first of those documents
    counts: list[int]  # per row, the real tokens
    real: Tensor | None = None  # [B, T]; None without padding
    order: Tensor | None = None  # [B, T], the caller's column of each token; None if none had to move
    has_documents: bool = False
    phase: Phase = Phase.PREFILL
    host_order: Tensor | None = None  # `order` again, for tensors on the host
    first_targets: Tensor | None = None  # [B, 1] on the host, if nobody reads a row's outputs before that column
    upcoming: Sequence[int] = ()  # per row, the tokens of its last document that later chunks of this prompt bring
    slots: Mapping[Any, DeviceSlots] | None = None  # by cache, in a step that a CUDA graph repeats

    @classmethod
    def of(
        cls,
        ids: Tensor,
        attention_mask: Tensor | None,
        document_ids: Tensor | None,
        cache: SequenceState | None,
        phase: Phase = Phase.PREFILL,
    ) -> "Layout":
        """The other tensors are read on the host. They may be there already, and then nothing waits for a GPU."""
        (batch, length), (attention_mask, document_ids) = ids.shape, to_host(attention_mask, document_ids)
        real, order, counts = None, None, [length] * batch
        if attention_mask is not None and not attention_mask.all():
            real, order = attention_mask.bool().sort(dim=1, descending=True, stable=True)
            counts = real.sum(1).tolist()
        pasts = [0] * batch
        if cache is not None:
            cache.lengths_after(counts)
            pasts = list(cache.positions) or pasts

        documents: list[tuple[int, ...]] = [(count,) if count else () for count in counts]
        if document_ids is not None:
            rows = document_ids if order is None else document_ids.gather(1, order)
            for row, count in enumerate(counts):
                names, sizes = rows[row, :count].unique_consecutive(return_counts=True)
                documents[row] = tuple(sizes.tolist())
                if count and cache is not None and cache.documents and cache.documents[row] != names[0]:
                    pasts[row] = 0
        positions = to_device(_positions(documents, pasts, length), ids.device)
        real, moved = (None if x is None else to_device(x, ids.device) for x in (real, order))
        return cls(positions, documents, pasts, counts, real, moved, document_ids is not None, phase, order)

    @property
    def longest(self) -> int:
        """The length that the longest document has reached."""
        rows = zip(self.documents, self.pasts, strict=True)
        return max((max((past + sizes[0], *sizes[1:])) for sizes, past in rows if sizes), default=0)

    @property
    def reached(self) -> list[int]:
        """Per row, the length of its last document so far."""
        rows = zip(self.documents, self.pasts, strict=True)
        return [sizes[-1] if len(sizes) > 1 else past + sum(sizes) for sizes, past in rows]

    def part(self, starts: Sequence[int], counts: list[int], pasts: list[int]) -> tuple["Layout", Tensor]:
        """The layout of counts[b] tokens of one document from column starts[b], and their columns [B, max(counts)]."""
        device, documents = self.positions.device, [(count,) * (count > 0) for count in counts]
        offsets = torch.arange(max(counts))
        real = offsets < torch.tensor(counts)[:, None]
        positions = to_device(_positions(documents, pasts, max(counts)), device)
        columns = to_device((torch.tensor(starts)[:, None] + offsets) * real, device)
        padded = None if min(counts) == max(counts) else to_device(real, device)
        return Layout(positions, documents, pasts, counts, padded), columns

    def arrange(self, x: Tensor) -> Tensor:
        """From the caller's order [B, T] to the model's."""
        order = self.host_order if x.is_cpu else self.order
        return x if order is None else x.gather(1, order)

    def restore(self, x: Tensor) -> Tensor:
        """From the model's order [B, T, D] back to the caller's."""
        return x if self.order is None else x.take_along_dim(self.order.argsort(1)[..., None], 1)

    def rows(self, starts: Sequence[int] | None = None) -> list[Row] | None:
        """Describe the rows to the attention kernel. starts[b] is the cache slot of row b's first token."""
        if starts is None:
            if all(len(sizes) <= 1 for sizes in self.documents):
                return None  # padding comes last, where causality hides it
            starts = [0] * len(self.counts)
        rows = zip(self.documents, starts, self.pasts, self.counts, strict=True)
        return [Row(sizes, max(start - past, 0), start + count) for sizes, start, past, count in rows]

    def advance(self, cache: SequenceState, document_ids: Tensor | None) -> None:
        cache.lengths = cache.lengths_after(self.counts)
        cache.positions = self.reached
        if document_ids is not None:
            names, before = self.arrange(document_ids), cache.documents or [0] * len(self.counts)
            cache.documents = [int(names[b, n - 1]) if n else before[b] for b, n in enumerate(self.counts)]


def _positions(documents: list[tuple[int, ...]], pasts: list[int], length: int) -> Tensor:
    if all(sizes == (length,) for sizes in documents):
        return torch.tensor(pasts[:1] if len(set(pasts)) == 1 else pasts)[:, None] + torch.arange(length)
    positions = torch.zeros(len(documents), length, dtype=torch.long)
    for row, (sizes, past) in enumerate(zip(documents, pasts, strict=True)):
        if sizes:
            positions[row, : sum(sizes)] = torch.cat(
                [torch.arange(past, past + sizes[0]), *map(torch.arange, sizes[1:])]
            )
    return positions


def count_real(ids: Tensor, attention_mask: Tensor | None) -> list[int]:
    """The number of tokens in each row that are not padding."""
    return [ids.shape[1]] * len(ids) if attention_mask is None else attention_mask.bool().sum(1).tolist()

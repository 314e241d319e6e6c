"""Where the tokens of one call stand: their positions, their documents, and which of them are padding.

Without a cache, a model sees every row with its real tokens first, wherever the caller put the padding. Causal layers
then need no padding mask. With caches it sees no padding at all: each sequence is a row if all have as many new
tokens, and otherwise they are packed into one row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels import Row
from longctx.kernels.transfer import to_device, to_host
from longctx.routing import Routing


class Phase(Enum):
    PREFILL = auto()  # training, scoring, or a part of a prompt that runs every layer
    CACHE_ONLY = auto()  # a part of a prompt whose logits nobody wants, so that layers may be skipped
    DECODE = auto()  # after a prompt
    TEACHER_FORCED = auto()  # all tokens at once, each computed as if it were decoded, in a batch of one


@dataclass(frozen=True)
class Layout:
    """The lists have an item for each sequence, which is a row unless the layout is packed."""

    positions: Tensor  # [B or 1, T], counted from the start of each document; 0 for padding
    documents: list[tuple[int, ...]]  # the tokens of each document in this call
    pasts: list[int]  # the earlier tokens of the first of those documents
    counts: list[int]  # the real tokens
    phase: Phase = Phase.PREFILL
    is_packed: bool = False
    has_documents: bool = False
    real: Tensor | None = None  # [B, T]; None without padding
    order: Tensor | None = None  # [B, T], the caller's column of each token; None if none had to move
    host_order: Tensor | None = None  # `order` again, for tensors on the host
    first_targets: Tensor | None = None  # on the host, like `positions`: nobody reads the outputs before that one
    upcoming: Sequence[int] = ()  # the tokens that later chunks of this prompt bring
    branch_dtype: torch.dtype | None = None  # of a layer's parts, if the residual stream is wider
    layer_inputs: tuple[Tensor, ...] = ()  # [B, T, width] for each layer, in a model that gives them their own
    routing: Routing | None = None  # in training, where the routers of experts note their choices
    scored: Tensor | None = None  # [B, T] on the host: the tokens that have a target
    extra_losses: list[Tensor] | None = None  # in training, sums over those tokens, which add only their gradients
    run_fused: Callable[..., Tensor | None] | None = None  # a runner's offer to run a stack of layers
    observe: Callable[..., None] | None = None  # each attention calls it with itself, its input, queries and cache

    @classmethod
    def of(
        cls,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        phase: Phase = Phase.PREFILL,
        pasts: Sequence[int] = (),
        open_documents: Sequence[int] = (),
    ) -> "Layout":
        """Lay out a batch [B, T]. The mask and the documents are read on the host, where they may be already.

        Row b has pasts[b] earlier tokens, unless it begins with another document than open_documents[b].
        """
        (batch, length), (attention_mask, document_ids) = ids.shape, to_host(attention_mask, document_ids)
        real, order, counts, pasts = None, None, [length] * batch, list(pasts) or [0] * batch
        if attention_mask is not None and not attention_mask.all():
            real, order = attention_mask.bool().sort(dim=1, descending=True, stable=True)
            counts = real.sum(1).tolist()

        documents: list[tuple[int, ...]] = [(count,) if count else () for count in counts]
        if document_ids is not None:
            rows = document_ids if order is None else document_ids.gather(1, order)
            for row, count in enumerate(counts):
                names, sizes = rows[row, :count].unique_consecutive(return_counts=True)
                documents[row] = tuple(sizes.tolist())
                if count and open_documents and open_documents[row] != names[0]:
                    pasts[row] = 0
        positions = to_device(_positions(documents, pasts, length), ids.device)
        real, moved = (None if x is None else to_device(x, ids.device) for x in (real, order))
        return cls(positions, documents, pasts, counts, phase, False, document_ids is not None, real, moved, order)

    @classmethod
    def of_sequences(cls, pasts: list[int], counts: list[int], phase: Phase, device: torch.device) -> "Layout":
        """Lay out counts[n] new tokens of each sequence, with no padding."""
        documents: list[tuple[int, ...]] = [(count,) for count in counts]
        if is_packed := min(counts) < max(counts):
            positions = torch.cat([torch.arange(past, past + n) for past, n in zip(pasts, counts, strict=True)])[None]
        else:
            positions = _positions(documents, pasts, counts[0])
        return cls(to_device(positions, device), documents, pasts, counts, phase, is_packed)

    @property
    def longest(self) -> int:
        """The length that the longest document has reached."""
        rows = zip(self.documents, self.pasts, strict=True)
        return max((max((past + sizes[0], *sizes[1:])) for sizes, past in rows if sizes), default=0)

    def arrange(self, x: Tensor) -> Tensor:
        """Put x [B, T] from the caller's order into the model's."""
        order = self.host_order if x.is_cpu else self.order
        return x if order is None else x.gather(1, order)

    def restore(self, x: Tensor) -> Tensor:
        """Put x [B, T, D] from the model's order back into the caller's."""
        return x if self.order is None else x.take_along_dim(self.order.argsort(1)[..., None], 1)

    def first_of(self, marked: Tensor) -> Tensor:
        """Return the column [B, 1] of each row's first marked token, in the model's order."""
        return self.arrange(marked).byte().argmax(1, keepdim=True)

    def rows(self, starts: Sequence[int] | None = None) -> list[Row] | None:
        """Describe the rows to the attention kernel. Row b's first token has key starts[b]."""
        if starts is None:
            if all(len(sizes) <= 1 for sizes in self.documents):
                return None  # padding comes last, where causality hides it
            starts = [0] * len(self.counts)
        rows = zip(self.documents, starts, self.pasts, self.counts, strict=True)
        return [Row(sizes, max(start - past, 0), start + count) for sizes, start, past, count in rows]


def pack_rows(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Return the first counts[b] tokens of each row of x [B, T, ...], end to end."""
    if min(counts) == x.shape[1]:
        return x.flatten(0, 1)
    return torch.cat([row[:count] for row, count in zip(x, counts, strict=True)])


def pad_rows(x: Tensor, counts: Sequence[int], length: int) -> Tensor:
    """Undo `pack_rows`, with zeros up to `length`."""
    if min(counts) == length:
        return x.unflatten(0, (len(counts), length))
    others = (0, 0) * (x.ndim - 1)
    return torch.stack([F.pad(row, (*others, 0, length - len(row))) for row in x.split(list(counts))])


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

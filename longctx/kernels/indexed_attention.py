"""Attention over the keys that an index chooses. A query's choice serves all its heads, in any number of layers.

The index has one small query and one small key for each token, and a query sees the `top_k` tokens whose index keys
give the highest dot products with its own.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.kernels.backend import FEW_TOKENS, Backend, inference_kernels, use_reference, widened_for_inference
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.kv import DenseKVView, KVView, PagedKVView
from longctx.kernels.pages import PagedKV, PageTable
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.rows import key_ranges
from longctx.kernels.top_k import key_products
from longctx.kernels.transfer import to_device

_QUERIES = 256  # in a block, which has a mask of its queries by the keys


class Attendable(Protocol):
    def attend(self, q: Tensor, backend: Backend) -> Tensor: ...


def choose_keys(shared: KVView, index: KVView, queries: Tensor, top_k: int, backend: Backend) -> Attendable:
    """Return the part of `shared` that the index `queries` [B, T, 1, D] choose by the keys of `index`."""
    if isinstance(shared, DenseKVView):
        assert isinstance(index, DenseKVView)
        return _choose_in_tensors(shared, index.keys, queries, top_k)
    assert isinstance(index, PagedKVView)
    if max(kv.length for (kv,) in shared.sequences) <= top_k:
        return shared
    by_sequence = queries.flatten(0, 1)[None].split(list(shared.counts), 1)
    sequences = list(zip(shared.sequences, index.sequences, by_sequence, strict=True))
    if max(shared.counts) <= FEW_TOKENS:
        chosen = [[each] for (kv,), (keys,), q in sequences for each in _choose_in_pages(kv, keys, q, top_k, backend)]
        return PagedKVView(chosen, [1] * len(chosen))
    views = [
        _choose_in_tensors(DenseKVView(*kv.gather(q.shape[1]), None, [kv.group]), keys.gather(q.shape[1])[0], q, top_k)
        for (kv,), (keys,), q in sequences
    ]
    return _BySequence(views, list(shared.counts))


def causal_scores(q: Tensor, k: Tensor, ranges: Tensor) -> Tensor:
    """Return the scores [B, H, Tq, Tk] of q [B, Tq, H, D] and k [B, Tk, Hkv, D], in fp32 or wider.

    They are -inf but for the keys from ranges[0] to ranges[1], both [B, Tq].
    """
    wide, slots = accumulator_dtype(q), torch.arange(k.shape[1], device=q.device)
    with torch.autocast(q.device.type, enabled=False):
        scores = key_products(q.to(wide) * q.shape[3] ** -0.5, k)
    first, last = ranges[:, :, None, :, None]
    return scores.masked_fill((slots < first) | (slots > last), -torch.inf)


class _Block(NamedTuple):
    """The choice of consecutive queries, which all lies among the keys [start, stop)."""

    start: int
    stop: int
    slots: Tensor  # [B, queries, top_k], from `start`. A query with fewer keys repeats its own


class _MaskedKV(NamedTuple):
    """For many queries, masking the keys costs less than gathering each one's."""

    keys: Tensor
    values: Tensor
    blocks: list[_Block]

    def attend(self, q: Tensor, backend: Backend) -> Tensor:
        k, v = (unpack_entries(x, q.shape[3], q.dtype) for x in (self.keys, self.values))
        outputs = []
        for part, (start, stop, slots) in zip(q.split(_QUERIES, 1), self.blocks, strict=True):
            inputs = part, k[:, start:stop], v[:, start:stop], slots
            # Kept for the backward pass, the masks would add up to the length squared.
            recompute = torch.is_grad_enabled() and len(self.blocks) > 1
            outputs.append(checkpoint(_attend_to, *inputs, use_reentrant=False) if recompute else _attend_to(*inputs))
        return torch.cat(outputs, 1)


class _BySequence(NamedTuple):
    views: list[Attendable]
    lengths: list[int]

    def attend(self, q: Tensor, backend: Backend) -> Tensor:
        parts = zip(self.views, q.flatten(0, 1)[None].split(self.lengths, 1), strict=True)
        return torch.cat([view.attend(part, backend) for view, part in parts], 1).reshape(q.shape)


def _attend_to(q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> Tensor:
    mask = slots.new_zeros(*slots.shape[:2], k.shape[1], dtype=torch.bool).scatter_(2, slots, True)
    # SDPA's kernels for a mask need a key/value head for each head.
    k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask[:, None]).transpose(1, 2)


@torch.no_grad()
def _choose_in_tensors(shared: DenseKVView, keys: Tensor, queries: Tensor, top_k: int) -> Attendable:
    ranges, blocks = key_ranges(shared.rows, len(queries), queries.shape[1], keys.shape[1]), []
    if (ranges[1] - ranges[0]).max() < top_k:
        return shared
    for q, own in zip(queries.split(_QUERIES, 1), ranges.split(_QUERIES, 2), strict=True):
        start, stop = int(own.min()), int(own.max()) + 1
        own = to_device(own - start, q.device)
        best, slots = causal_scores(q, keys[:, start:stop], own)[:, 0].topk(min(top_k, stop - start), sorted=False)
        blocks.append(_Block(start, stop, slots.where(best != -torch.inf, own[1, ..., None])))
    return _MaskedKV(shared.keys, shared.values, blocks)


def _choose_in_pages(kv: PagedKV, keys: PagedKV, queries: Tensor, top_k: int, backend: Backend) -> Iterator[PagedKV]:
    """Yield, for each of one sequence's queries, a copy of its chosen entries as a short sequence of their own."""
    for length, q in enumerate(queries.split(1, 1), kv.length - queries.shape[1] + 1):
        if length <= top_k:
            yield kv._replace(length=length)
        else:
            slots = _best_slots(q, keys._replace(length=length), top_k, backend)
            yield PagedKV(PageTable([kv.table.take(slots.sort().values)]), top_k, kv.group)


def _best_slots(q: Tensor, keys: PagedKV, top_k: int, backend: Backend) -> Tensor:
    cpu = None if use_reference(backend, q) else inference_kernels(wide := widened_for_inference(q))
    if cpu and (slots := cpu.best_slots(wide, keys, top_k)) is not None:
        return slots
    ranges = to_device(key_ranges(None, 1, 1, keys.length), q.device)
    return causal_scores(q, keys.gather(1)[0], ranges).flatten().topk(top_k, sorted=False).indices

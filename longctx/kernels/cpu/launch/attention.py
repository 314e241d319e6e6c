"""The launchers of attention. Queries are [B, T, H, D], with the tokens of one sequence after another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longctx.kernels.cpu import (
    attention,
    integer_prefill,
    prefill_attention,
    sketching,
    sparse_attention,
    sparse_prefill,
    top_k,
)
from longctx.kernels.cpu.dot_products import HAS_PAIR_DOTS
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.launch.weights import QUANTIZED, STORAGE
from longctx.kernels.cpu.records import Address, Table, address
from longctx.kernels.cpu.spans import HeadSketches, Span
from longctx.kernels.pages import PAGE, HeadGroup, PagedKV, PageTable, Sketches, page_stop
from longctx.kernels.quantized import entry_bytes
from longctx.kernels.sketches import first_slot, runs_of_queries, sketch_bytes, sketched_pages

Sequences = Sequence[Sequence[PagedKV]]
_SPANS_IN_A_SCAN = 256  # bounds the memory of the heaps


class _Run(NamedTuple):
    """Consecutive pages. The first three fields are the `Page` of the first of them."""

    keys: Address
    values: Address
    head_stride: int
    slots: int


class _Addresses(NamedTuple):
    """A `PageTable` as the kernels take it."""

    records: NDArray[np.int64]  # of `Page`
    pages: Address
    dropped: int
    stride: int
    storage: int
    heads: int
    head_dim: int
    slots: int


def reads_in_place(k: Tensor, v: Tensor, head_dim: int) -> bool:
    """Return whether `as_pages` takes these keys and values."""
    alike = (k.shape, k.dtype, k.stride()) == (v.shape, v.dtype, v.stride())
    return alike and k.is_cpu and k.stride(3) == 1 and _storage(k, head_dim) is not None


def as_pages(k: Tensor, v: Tensor, head_dim: int, window: int | None = None, sinks: int = 0) -> Sequences:
    """Describe each row of k and v [B, Tk, Hkv, entry] as pages, for the launchers here while both tensors live."""
    storage = _storage(k, head_dim)
    assert storage is not None
    (_, length, heads, _), (row_stride, stride, head_stride, _) = k.shape, (n * k.itemsize for n in k.stride())
    sequences, group = [], HeadGroup(tuple(range(heads)), window, sinks)
    for row in range(len(k)):
        table, offset = PageTable(), row * row_stride
        records = _page_records([_Run(address(k) + offset, address(v) + offset, head_stride, length)], stride)
        table.addresses = _Addresses(records, address(records), 0, stride, storage, heads, head_dim, length)
        sequences.append([PagedKV(table, length, group)])
    return sequences


def spans_of(
    sequences: Sequences, counts: Sequence[int], heads: int, head_dim: int, *, by_token: bool = False
) -> list[Span] | None:
    """Return a span for each KV head of each sequence or, with `by_token`, of each token.

    A sequence with sketches has spans for each run of its queries that read the same ones.
    """
    spans, first = [], 0
    for groups, count in zip(sequences, counts, strict=True):
        kv_heads = sum(len(kv.group.heads) for kv in groups)
        for table, length, (members, window, sinks), sketches in groups:
            found = table.addresses or _addresses(table, head_dim)
            if found is None or heads % kv_heads or (found.heads, found.head_dim) != (len(members), head_dim):
                return None
            assert count <= length <= found.slots
            assert table.start <= max(length - count + 1 - (window or length), 0)
            (pages, dropped, stride, storage), past = found[1:5], length - count
            if by_token:
                runs = [(start, start + 1) for start in range(past, length)]
            else:
                runs = runs_of_queries(past, length) if sketches else [(past, length)]
            for start, stop in runs:
                seen, records = (window or length, sinks), 0
                if sketches and (sketched := sketched_pages(start)):
                    assert sketched <= sketches.pages
                    seen, records = (stop - first_slot(sketched), PAGE), (sketches.addresses or _records(sketches))[0]
                for index, head in enumerate(members):
                    query = (first + start - past) * heads + head * heads // kv_heads
                    spans.append(
                        Span(pages, dropped, index, stride, storage, stop, *seen, query, stop - start, records)
                    )
        first += count
    return spans


def paged_attention(q: Tensor, sequences: Sequences, counts: Sequence[int]) -> Tensor | None:
    (batch, length, heads, head_dim), q = q.shape, q.contiguous()
    if sum(counts) != batch * length or (spans := spans_of(sequences, counts, heads, head_dim)) is None:
        return None
    out, group = torch.empty_like(q), heads // sum(len(kv.group.heads) for kv in sequences[0])
    alone = {stop - 1 for stop, count in zip(accumulate(counts), counts, strict=True) if count == 1}
    if single := [span for span in spans if span.query // heads in alone]:
        _attend_single(q, out, single, group)
    by_loop: defaultdict[tuple[int, Address], list[Span]] = defaultdict(list)
    # All threads work on one KV head at a time, which then stays in their caches.
    for span in sorted(spans, key=attrgetter("pages", "head")):
        if span.query // heads not in alone:
            for loop, part in _prefill_loops(span, heads):
                by_loop[loop].append(part)
    for loop, own in by_loop.items():
        table, sizes = Table(own), (heads, group, head_dim)
        prefill_attention.attend(address(q), address(out), table.address, table.count, *sizes, *loop, thread_count())
    return out


def _prefill_loops(span: Span, heads: int) -> Iterator[tuple[tuple[int, Address], Span]]:
    """Cut a span by its queries' positions. Each part comes after the tokens in a task, and the loop that takes one."""
    first, is_quantized = span.length - span.tokens, span.storage in QUANTIZED.values()
    if span.sketches:
        yield (prefill_attention.QUERIES, sparse_prefill.block_loop()), span
        return
    suits_integers = HAS_PAIR_DOTS and is_quantized and span.window >= span.length
    integers = integer_prefill.FIRST_POSITION if suits_integers else span.length
    for start, stop in pairwise(sorted({first, min(max(integers, page_stop(first)), span.length), span.length})):
        part = span._replace(length=stop, query=span.query + (start - first) * heads, tokens=stop - start)
        if start >= integers:
            yield (integer_prefill.TOKENS, integer_prefill.task_loop()), part
        else:
            yield (prefill_attention.QUERIES, prefill_attention.block_loop()), part


def sketch_pages(table: PageTable, head_dim: int, pages: range, threshold: float) -> Sketches | None:
    (_, heads, _, entry), size = table.slabs[0].shape, sketch_bytes(head_dim)
    kv = PagedKV(table, first_slot(pages.stop), HeadGroup(tuple(range(heads))))
    if (spans := spans_of([[kv]], [1], heads, head_dim)) is None:
        return None
    means, listed = table.slabs[0].new_empty(2, heads, len(pages), entry), Table(spans)
    packed = means.new_empty(heads, len(pages), size, dtype=torch.uint8)
    outputs = address(means), address(packed), size
    sketching.sketch(listed.address, heads, first_slot(pages.start), len(pages), head_dim, *outputs, thread_count())
    return Sketches(means, [packed], threshold)


def top_k_attention(q: Tensor, sequences: Sequences, counts: Sequence[int], k: int) -> Tensor | None:
    """Attend to each head's `k` best keys."""
    (batch, length, heads, head_dim), q = q.shape, q.contiguous()
    every_key = [[kv._replace(sketches=None) for kv in groups] for groups in sequences]
    spans = spans_of(every_key, counts, heads, head_dim, by_token=True)
    if sum(counts) != batch * length or spans is None or any(span.window < span.length for span in spans):
        return None
    out, group, k = torch.empty_like(q), heads * sum(counts) // len(spans), min(k, max(each.length for each in spans))
    for first in range(0, len(spans), _SPANS_IN_A_SCAN):
        table, loop = Table(spans[first : first + _SPANS_IN_A_SCAN]), top_k.scan_loop()
        top_k.attend(address(q), address(out), table.address, table.count, group, head_dim, k, loop, thread_count())
    return out


def best_slots(q: Tensor, keys: PagedKV, k: int) -> Tensor | None:
    """Return the slots of the `k` keys of one head that score highest with one query, in no order."""
    head_dim, q = q.numel(), q.contiguous()
    if keys.group.window or keys.sketches or k > keys.length or (spans := spans_of([[keys]], [1], 1, head_dim)) is None:
        return None
    out, table = q.new_empty(k, dtype=torch.int64), Table(spans)
    top_k.choose(address(q), address(out), table.address, head_dim, k, top_k.scan_loop(), thread_count())
    return out


def selected_attention(q: Tensor, sequences: Sequences, chosen: Tensor) -> Tensor | None:
    """Attend with one query a sequence, and only with the heads that `chosen` [B, K] lists. -1 lists none."""
    (batch, length, heads, head_dim), q = q.shape, q.contiguous()
    if length > 1 or (spans := spans_of(sequences, [1] * batch, heads, head_dim)) is None:
        return None
    listed, group = chosen.tolist(), heads * batch // len(spans)
    if len(listed) != batch or not all(-1 <= head < heads for row in listed for head in row):
        return None
    by_query, out = {span.query: span for span in spans}, torch.zeros_like(q)
    queries = [row * heads + head for row in range(batch) for head in listed[row] if head >= 0]
    _attend_single(q, out, [by_query[query - query % group]._replace(query=query) for query in queries], 1)
    return out


def _attend_single(q: Tensor, out: Tensor, spans: Sequence[Span], group: int) -> None:
    table, head_dim, loop = Table(spans), q.shape[3], attention.slots_loop()
    attention.attend(
        address(q), address(out), table.address, table.count, group, head_dim, head_dim**-0.5, loop, thread_count()
    )


def _records(sketches: Sketches) -> tuple[Address, Table, NDArray[np.int64]]:
    """Return the address of a `HeadSketches` for each head, and what keeps those alive."""
    assert all(x.is_cpu and x.is_contiguous() for x in (sketches.means, *sketches.parts))
    heads, _, size = sketches.parts[0].shape
    starts, counts = np.array([(address(part), part.shape[1]) for part in sketches.parts], np.int64).T
    within = np.arange(sketches.pages) - (counts.cumsum() - counts).repeat(counts)
    pages = starts.repeat(counts) + (np.arange(heads)[:, None] * counts.repeat(counts) + within) * size
    rest, (keys, values) = (sketches.threshold, *sparse_attention.loops()), sketches.means
    table = Table([HeadSketches(address(keys[n]), address(values[n]), address(pages[n]), *rest) for n in range(heads)])
    sketches.addresses = table.address, table, pages
    return sketches.addresses


def _addresses(table: PageTable, head_dim: int) -> _Addresses | None:
    slabs, first = [*([] if table.sinks is None else [table.sinks]), *table.slabs], table.slabs[0]
    (_, heads, _, width), item, runs = first.shape, first.itemsize, []
    if (storage := _storage(first, head_dim)) is None:
        return None
    for slab in slabs:
        shape, strides = slab.shape, slab.stride()
        fits = slab.is_cpu and (slab.dtype, shape[0], shape[1], shape[3]) == (first.dtype, 2, heads, width)
        if not (fits and strides[3] == 1 and (strides[2] == width or shape[2] == 1)):
            return None
        runs.append(_Run(address(slab), slab.data_ptr() + strides[0] * item, strides[1] * item, shape[2]))
    records = _page_records(runs, width * item)
    dropped = table.start // PAGE - (table.sinks is not None)
    slots = (dropped + len(records) - 1) * PAGE + (runs[-1].slots - 1) % PAGE + 1
    table.addresses = _Addresses(records, address(records), dropped, width * item, storage, heads, head_dim, slots)
    return table.addresses


def _page_records(runs: Sequence[_Run], stride: int) -> NDArray[np.int64]:
    columns = np.array(runs, np.int64)
    pages = -(-columns[:, 3] // PAGE)
    records = columns[:, :3].repeat(pages, 0)
    records[:, :2] += ((np.arange(len(records)) - (pages.cumsum() - pages).repeat(pages)) * PAGE * stride)[:, None]
    return records


def _storage(entries: Tensor, head_dim: int) -> int | None:
    if entries.dtype == torch.uint8:
        return next((QUANTIZED[n] for n in QUANTIZED if entries.shape[-1] == entry_bytes(head_dim, n)), None)
    return STORAGE.get(entries.dtype) if entries.shape[-1] == head_dim else None

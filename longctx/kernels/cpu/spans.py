"""The records through which the attention loops find a sequence's pages."""

from typing import NamedTuple

from longctx.kernels.cpu.jit import inline
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.pages import PAGE


class Page(NamedTuple):
    """The same page of all the heads of a slab."""

    keys: Address  # of the first head
    values: Address
    head_stride: int  # in bytes


class Span(NamedTuple):
    """One KV head of one sequence, and the queries that read it. The last query sits on the last key."""

    pages: Address  # a table of `Page`
    dropped: int  # the pages that the table leaves out. If there are sinks, it still begins with their page
    head: int  # within the slabs
    stride: int  # between slots, in bytes
    storage: int
    length: int
    window: int
    sinks: int
    query: int  # the index of the first token's first query head, among all tokens' heads
    tokens: int
    sketches: Address  # 0, or a `HeadSketches` for each head, of the slots between the sinks and the window


class HeadSketches(NamedTuple):
    """One head of a `Sketches`."""

    keys: Address  # the means, with the stride and the storage of the span's slots
    values: Address
    pages: Address  # a table of the address of each page's sketches
    threshold: float
    estimate_loop: Address  # what `sparse_attention.loops` gives
    attend_loop: Address


page_at, span_at, sketches_at = reader_of(Page), reader_of(Span), reader_of(HeadSketches)


@inline
def entries_at(span: Span, slot: int) -> tuple[Address, Address]:
    """Return the addresses of a slot's key and value."""
    page = page_at(span.pages, max(slot // PAGE - span.dropped, 0))
    offset = span.head * page.head_stride + slot % PAGE * span.stride
    return page.keys + offset, page.values + offset


@inline
def pages_with_sketches(span: Span) -> int:
    return (span.length - span.window - span.sinks) // PAGE if span.sketches else 0


@inline
def end_of_page(slot: int) -> int:
    return (slot // PAGE + 1) * PAGE


@inline
def share_of(start: int, stop: int, part: int, parts: int) -> tuple[int, int]:
    """Return one thread's share of the slots [start, stop), in whole pages."""
    first, count = start // PAGE, (stop + PAGE - 1) // PAGE - start // PAGE
    low, high = first + count * part // parts, first + count * (part + 1) // parts
    return max(low * PAGE, start), min(high * PAGE, stop)

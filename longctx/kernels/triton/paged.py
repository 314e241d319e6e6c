"""Attention that reads the pages of any sequences in place: in any storage, and dense, windowed or sparse.

A span is one KV head of one sequence. A program takes a tile of its queries, whose rows are the heads of one token
after those of another, and one split of its pages. `kernels/sparse_attention.py` defines the choice of keys.
"""

# Triton gives annotations a meaning of its own, so its functions have none for mypy.
# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx.kernels import sketches
from longctx.kernels.pages import PAGE, PagedKV, join_slots
from longctx.kernels.quantized import BLOCK, entry_bits, from_blocks, to_blocks
from longctx.kernels.transfer import to_device
from longctx.kernels.triton.launch import ENOUGH_PROGRAMS, stored
from longctx.kernels.triton.tiles import add_product, indices, load, matrices, program_index, store, tile_size

_PAGE, _BLOCK, _LOG_PAGE = tl.constexpr(PAGE), tl.constexpr(BLOCK), tl.constexpr(math.log(PAGE))
_FIRST_SPARSE, _RECENT = tl.constexpr(sketches.FIRST_SPARSE), tl.constexpr(sketches.RECENT)
_NOISE, _MOST_OF_THE_GAP = tl.constexpr(sketches.NOISE), tl.constexpr(sketches.MOST_OF_THE_GAP)
_NO_SCORE = tl.constexpr(-1e30)  # finite, for a query that sees nothing of a split
_FEWEST_PAGES_IN_SPLIT, _MOST_SPLITS = 4, 32


class _Span(NamedTuple):
    first_token: int  # among those of all sequences
    tokens: int
    first_head: int
    length: int
    window: int
    sinks: int
    keys: int  # the address that slot 0 would have
    values: int
    sink_keys: int
    sink_values: int
    mean_keys: int = 0
    mean_values: int = 0
    sketches: int = 0


_FIELDS = tl.constexpr(len(_Span._fields))
# Where the kernel finds the addresses. Those of values follow those of their keys.
_OWN_KEYS, _SINK_KEYS, _MEAN_KEYS, _SKETCHES = (
    tl.constexpr(_Span._fields.index(name)) for name in ("keys", "sink_keys", "mean_keys", "sketches")
)


def paged_attention(
    q: Tensor,
    sequences: Sequence[Sequence[PagedKV]],
    counts: Sequence[int],
    choice: int | None,
    selected: Tensor | None = None,
) -> Tensor:
    """q [N, H, D] has counts[n] tokens of each sequence. Entries are widened to its dtype as they are read.

    With one token a sequence, the booleans `selected` [N, H] may choose its heads. The others give zeros.
    """
    (tokens, heads, head_dim), entries = q.shape, sequences[0][0].table.slabs[0]
    group, held, spans = heads // sum(len(kv.group.heads) for kv in sequences[0]), list[Tensor](), list[_Span]()
    for index, groups in enumerate(sequences):
        spans += (span for kv in groups for span in _spans(kv, sum(counts[:index]), counts[index], group, held))
    threshold = next((kv.sketches.threshold for groups in sequences for kv in groups if kv.sketches), None)
    bits = entry_bits(entries, head_dim) if entries.dtype == torch.uint8 else 0
    rotated = to_blocks(q).flatten(-2).flatten(0, 1) if bits or threshold is not None else None
    queries = rounded = steps = rotated.to(q.dtype) if rotated is not None and bits else q.flatten(0, 1)
    if rotated is not None and threshold is not None:
        steps = rotated.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
        rounded = (rotated / steps).round_().to(q.dtype)

    width = tile_size(max(queries.shape[1], rounded.shape[1]))
    rows = min(tile_size(max(counts) * group), 32 if width <= 128 and threshold is None else 16)
    tiles, pages = triton.cdiv(max(counts) * group, rows), max(min(each.length, each.window) for each in spans) // PAGE
    splits = max(min(ENOUGH_PROGRAMS // (len(spans) * tiles), pages // _FEWEST_PAGES_IN_SPLIT, _MOST_SPLITS), 1)
    parts, log_sums = (q.new_empty(splits, tokens * heads, n, dtype=torch.float32) for n in (queries.shape[1], 1))
    table = to_device(torch.tensor(spans), q.device)
    if selected is not None:  # a span without tokens reads nothing, and the host never learns the choice
        first_tokens, span_tokens, first_heads = table[:, :3].unbind(1)
        span_tokens *= selected.unflatten(1, (-1, group)).any(-1)[first_tokens, first_heads // group]
    _attend_to_pages.launch(
        choice,
        len(spans) * tiles * splits,
        *map(matrices, (queries, rounded, steps, parts, log_sums)),
        *(table, entries, heads, tiles, splits, head_dim**-0.5),
        math.log(threshold) if threshold else -math.inf,
        GROUP=group,
        ROWS=rows,
        # A whole page would not fit the registers, nor half of one in wide fp32 a consumer card's shared memory.
        KEYS=PAGE // 2 if width * q.itemsize <= 512 else PAGE // 4,
        WIDTH=width,
        ENTRY=entries.shape[-1],
        BITS=bits,
        SKETCHED=0 if threshold is None else rounded.shape[1],
    )
    out = parts[0] if splits == 1 else (parts * log_sums.softmax(0)).sum(0)
    out = (from_blocks(out.unflatten(1, (-1, BLOCK)), head_dim) if bits else out).to(q.dtype).reshape(q.shape)
    return out if selected is None else out.where(selected[..., None], 0)


def _spans(kv: PagedKV, first_token: int, tokens: int, group: int, held: list[Tensor]) -> list[_Span]:
    """On a GPU a cache has one slab and one run of sketches, so nothing is copied. `held` keeps any copy alive."""
    table, (members, window, sinks), slab = kv.table, kv.group, join_slots(kv.table.slabs)
    tensors = [slab, slab if table.sinks is None else table.sinks]
    if kv.sketches:
        parts = kv.sketches.parts
        tensors += [kv.sketches.means, (torch.cat(parts, 1) if parts[1:] else parts[0])[None]]
    held += tensors
    starts = [
        (x.data_ptr() + half * x.stride(0) * x.itemsize, x.stride(1) * x.itemsize)
        for x in tensors
        for half in range(len(x))
    ]
    dropped = table.start * slab.shape[-1] * slab.itemsize
    spans = []
    for index, head in enumerate(members):
        keys, values, *others = (start + index * stride for start, stride in starts)
        sizes = first_token, tokens, head * group, kv.length, window or kv.length, sinks
        spans.append(_Span(*sizes, keys - dropped, values - dropped, *others))
    return spans


@triton.jit
def _bf16_at(addresses, wanted):
    return (tl.load(addresses.to(tl.pointer_type(tl.uint16)), wanted, other=0).to(tl.uint32) << 16).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _dequantized(first, features, wanted, BLOCKS: tl.constexpr, BITS: tl.constexpr):
    """`first` [slots, 1] points to entries as `pack_entries` gives them."""
    blocks, inside = tl.arange(0, features.shape[1] // _BLOCK)[None, :], wanted & (features < BLOCKS * _BLOCK)
    scales = _bf16_at(first + (2 * blocks + BLOCKS * _BLOCK * BITS // 8), wanted & (blocks < BLOCKS))
    if BITS == 8:
        steps = tl.load(first + features, inside, other=0).to(tl.int8, bitcast=True).to(tl.float32)
    else:
        pairs = tl.load(first + (features // _BLOCK * (_BLOCK // 2) + features % (_BLOCK // 2)), inside, other=0)
        steps = tl.where(features % _BLOCK < _BLOCK // 2, pairs & 15, pairs >> 4).to(tl.float32) - 7.5
    by_block = tl.reshape(steps, [steps.shape[0], blocks.shape[1], _BLOCK]) * scales[:, :, None]
    return tl.reshape(by_block, steps.shape)


@triton.jit
def _entries(address, slots, wanted, like, WIDTH: tl.constexpr, ENTRY: tl.constexpr, BITS: tl.constexpr):
    """Return the `wanted` keys or values [slots, WIDTH], and zeros for the others. Quantized ones stay rotated."""
    features, slots, wanted = tl.arange(0, WIDTH)[None, :], slots.to(tl.int64)[:, None], wanted[:, None]
    # The address is aligned only as the entries' size is, and with the slots' offsets the compiler assumes no more.
    first = tl.multiple_of(address.to(like.dtype), 16) + slots * ENTRY
    if BITS == 0:
        entries = tl.load(first + features, wanted & (features < ENTRY), other=0.0)
    else:
        entries = _dequantized(first, features, wanted, ENTRY // (_BLOCK * BITS // 8 + 2), BITS)
    return entries


@triton.jit
def _scores(queries, keys, scale):
    total = tl.zeros([queries.shape[0], keys.shape[0]], tl.float32)
    return add_product(total, queries, tl.trans(keys.to(queries.dtype))) * scale


@triton.jit
def _add_exponentials(peak, mass, scores):
    """One step of an online softmax: the new peak and mass, the weights, and the factor on what came before."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    return new_peak, mass * fade + tl.sum(weights, 1), weights, fade


@triton.jit
def _known_log_sum(
    queries, positions, sketched, keys, mean_keys, like, scale,
    KEYS: tl.constexpr, ENTRY: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """Estimate each softmax's denominator from the first page, the recent keys, and the other pages' mean keys."""
    WIDTH: tl.constexpr = queries.shape[1]
    peak, mass = tl.full(positions.shape, _NO_SCORE, tl.float32), tl.zeros(positions.shape, tl.float32)
    places, fewest, most, last = tl.arange(0, KEYS), tl.min(sketched), tl.max(sketched), tl.max(positions)
    for first in range(fewest * _PAGE, last + 1, KEYS):
        page = tl.where(fewest == first // _PAGE, 0, first // _PAGE)
        slots = page * _PAGE + (places + first) % _PAGE
        scores = _scores(queries, _entries(keys, slots, slots <= last, like, WIDTH, ENTRY, BITS), scale)
        sees = (slots[None, :] <= positions[:, None]) & ((page == 0) | (page > sketched))[:, None]
        peak, mass, _, _ = _add_exponentials(peak, mass, tl.where(sees, scores, -float("inf")))
    for first in range(0, most, KEYS):
        pages = first + places
        scores = _scores(queries, _entries(mean_keys, pages, pages < most, like, WIDTH, ENTRY, BITS), scale) + _LOG_PAGE
        peak, mass, _, _ = _add_exponentials(
            peak, mass, tl.where(pages[None, :] < sketched[:, None], scores, -float("inf"))
        )
    return peak + tl.log(mass)


@triton.jit
def _unread(sketches, page, places, rounded, steps, squares, gaps, SKETCHED: tl.constexpr):
    """Return which of these keys of a page each query skips, and the log of their weight over the mean key's."""
    features, whole = tl.arange(0, rounded.shape[1])[None, :], tl.arange(0, _PAGE)
    first = sketches.to(tl.pointer_type(tl.uint8)) + page.to(tl.int64) * (_PAGE * (SKETCHED // 4 + 2))
    words = tl.load(
        first + (features // 16 * _PAGE * 4 + places[:, None] * 4 + features % 4), features < SKETCHED, other=0
    )
    codes = (words >> (features % 16 // 4 * 2).to(tl.uint8) & 3).to(tl.float32) - 1.5
    scales = _bf16_at(first + (_PAGE * SKETCHED // 4 + 2 * places), places < _PAGE)
    spread = tl.sum(_bf16_at(first + (2 * whole + _PAGE * SKETCHED // 4), whole < _PAGE)) / _PAGE
    half_variances = squares * spread * spread / 2
    is_unread = _scores(rounded, codes, 1.0) * scales[None, :] <= ((gaps - half_variances * _NOISE) / steps)[:, None]
    count = tl.sum(is_unread.to(tl.float32), 1)
    boost = tl.log(tl.maximum(count, 1.0)) + tl.minimum(half_variances, tl.maximum(gaps, 0.0) * _MOST_OF_THE_GAP)
    return is_unread, tl.where(count > 0, boost, -float("inf"))


@stored({"num_warps": 8, "num_stages": 1}, {"num_warps": 8, "num_stages": 2}, {"num_warps": 8, "num_stages": 3})
@triton.jit(do_not_specialize=["heads", "tiles", "splits"])
def _attend_to_pages(
    q, rounded, steps, parts, log_sums, spans, like, heads, tiles, splits, scale, log_threshold,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, ENTRY: tl.constexpr,
    BITS: tl.constexpr, SKETCHED: tl.constexpr,
):  # fmt: skip
    """A tile is ROWS queries by KEYS keys. `like` has the entries' dtype. SKETCHED is a sketch's width, or 0."""
    program = program_index()
    span, tile, split = spans + program // (tiles * splits) * _FIELDS, program // splits % tiles, program % splits
    first_token, tokens, first_head = tl.load(span), tl.load(span + 1).to(tl.int32), tl.load(span + 2)
    if tile * ROWS < tokens * GROUP:
        length, window, sinks = tl.load(span + 3).to(tl.int32), tl.load(span + 4).to(tl.int32), tl.load(span + 5)
        own, features = indices(tile, ROWS), tl.arange(0, WIDTH)
        rows = tl.where(own < tokens * GROUP, (first_token + own // GROUP) * heads + first_head + own % GROUP, q.rows)
        queries, positions = load(q, 0, 0, rows, features), length - tokens + tl.minimum(own // GROUP, tokens - 1)
        if SKETCHED:
            sketches, mean_keys = tl.load(span + _SKETCHES), tl.load(span + _MEAN_KEYS)
            sketched = tl.where((sketches != 0) & (positions >= _FIRST_SPARSE), (positions - _RECENT) // _PAGE - 1, 0)
            least = tl.zeros([ROWS], tl.float32)  # the score from which a key is read
            if tl.max(sketched) > 0:
                known = _known_log_sum(
                    queries, positions, sketched, tl.load(span + _OWN_KEYS), mean_keys, like, scale, KEYS, ENTRY, BITS
                )
                least = known + log_threshold
            codes, wide = load(rounded, 0, 0, rows, features), queries.to(tl.float32) * scale
            squares = tl.sum(wide * wide, 1)
            step = tl.maximum(tl.sum(load(steps, 0, 0, rows, tl.arange(0, 1)), 1), 1e-30) * scale

        oldest, stop = tl.maximum(tl.min(positions) - window + 1, 0) // _PAGE, tl.max(positions) // _PAGE + 1
        first = oldest - ((sinks > 0) & (oldest > 0)).to(tl.int32)  # one more, for the page of the sinks
        share = tl.cdiv(stop - first, splits)
        first += split.to(tl.int32) * share
        peak, mass = tl.full([ROWS], _NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
        total = tl.zeros([ROWS, WIDTH], tl.float32)
        for start in range(first * _PAGE, tl.minimum(first + share, stop) * _PAGE, KEYS):
            has_sinks, places = start < oldest * _PAGE, (tl.arange(0, KEYS) + start) % _PAGE
            page, addresses = tl.where(has_sinks, 0, start // _PAGE), span + tl.where(has_sinks, _SINK_KEYS, _OWN_KEYS)
            slots = page * _PAGE + places
            distances = positions[:, None] - slots[None, :]
            sees = (distances >= 0) & ((distances < window) | (slots < sinks)[None, :])
            if SKETCHED:  # noqa: SIM102  # a constant, without which the names below do not exist
                if (page > 0) & (page <= tl.max(sketched)):
                    mean, is_distant = page - 1 + tl.arange(0, 1), page <= sketched
                    mean_key = _entries(mean_keys, mean, mean >= 0, like, WIDTH, ENTRY, BITS)
                    estimates = tl.sum(queries.to(tl.float32) * mean_key, 1) * scale
                    gaps = least - estimates
                    is_unread, boost = _unread(sketches, page - 1, places, codes, step, squares, gaps, SKETCHED)
                    sees &= ~(is_unread & is_distant[:, None])
                    rest = tl.where(is_distant, estimates + boost, -float("inf"))
                    peak, mass, weight, kept = _add_exponentials(peak, mass, rest[:, None])
                    mean_values = _entries(tl.load(span + _MEAN_KEYS + 1), mean, mean >= 0, like, WIDTH, ENTRY, BITS)
                    total = total * kept[:, None] + weight * mean_values
            wanted = tl.max(sees.to(tl.int32), 0) > 0  # no other key or value is read
            scores = _scores(queries, _entries(tl.load(addresses), slots, wanted, like, WIDTH, ENTRY, BITS), scale)
            peak, mass, weights, fade = _add_exponentials(peak, mass, tl.where(sees, scores, -float("inf")))
            values = _entries(tl.load(addresses + 1), slots, wanted, like, WIDTH, ENTRY, BITS)
            total = add_product(total * fade[:, None], weights.to(queries.dtype), values.to(queries.dtype))

        mass = tl.where(mass == 0, 1.0, mass)
        store(parts, 0, split, rows, features, total / mass[:, None])
        store(log_sums, 0, split, rows, tl.arange(0, 1), (peak + tl.log(mass))[:, None])

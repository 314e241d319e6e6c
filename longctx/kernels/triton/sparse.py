"""One decoding step that reads the selected neurons' weights, or the selected heads' keys and values, and no others.

A step has few tokens, so the long axis is split over programs to keep the GPU busy: the neurons, or the cache.
"""

# Triton gives annotations a meaning of its own, so its functions have none for mypy.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx.kernels.triton.launch import ENOUGH_PROGRAMS, stored
from longctx.kernels.triton.tiles import (
    SMALLEST_TILE,
    add_product,
    by_head,
    indices,
    load,
    load_row,
    matrices,
    program_index,
    store,
    store_row,
    tile_size,
)

_NEURONS_IN_SPLIT = tl.constexpr(256)
_MOST_SPLITS = tl.constexpr(32)
_FEWEST_KEYS_IN_SPLIT = 256


def selected_mlp(
    x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, neurons: Tensor, choice: int | None
) -> Tensor:
    """The weights are cast to the dtype of `x` as they are read."""
    (batch, width), count = x.shape, len(neurons)
    if count == 0:
        return x.new_zeros(x.shape)
    neurons, splits = neurons.contiguous(), triton.cdiv(count, _NEURONS_IN_SPLIT.value)
    tokens = min(tile_size(batch), 64)
    token_tiles = triton.cdiv(batch, tokens)
    hidden, parts = x.new_empty(batch, count), x.new_empty(splits, batch, width, dtype=torch.float32)
    _activate.launch(
        choice,
        lambda tiles: token_tiles * triton.cdiv(count, tiles["NEURONS"]),
        *map(matrices, (x, fc1_weight, fc1_bias, hidden)),
        neurons,
        TOKENS=tokens,
    )
    _project.launch(
        choice,
        lambda tiles: token_tiles * splits * triton.cdiv(width, tiles["COLUMNS"]),
        *map(matrices, (hidden, fc2_weight.T, parts)),
        neurons,
        TOKENS=tokens,
    )
    return parts.sum(0).to(x.dtype)


def selected_attention(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, heads: Tensor, choice: int | None) -> Tensor:
    """Row b's one query reads keys [spans[b, 0], spans[b, 1]), in place."""
    (batch, _, all_heads, width), (_, keys, kv_heads, _), count = q.shape, k.shape, heads.shape[1]
    if count == 0 or keys == 0:
        return q.new_zeros(q.shape)
    wanted = triton.cdiv(ENOUGH_PROGRAMS, batch * min(count, kv_heads))
    splits = min(wanted, triton.cdiv(keys, _FEWEST_KEYS_IN_SPLIT), _MOST_SPLITS.value)
    group, out = all_heads // kv_heads, q.new_empty(q.shape)
    parts = q.new_empty(batch, all_heads, splits, width, dtype=torch.float32)
    log_sums = q.new_empty(batch, all_heads, splits, 1, dtype=torch.float32)
    spans, heads = spans.contiguous(), heads.contiguous()
    sizes = {"WIDTH": tile_size(width), "LISTED": triton.next_power_of_2(all_heads if count <= all_heads else count)}
    _attend.launch(
        choice,
        batch * kv_heads * splits,
        matrices(q[:, 0].unflatten(1, (kv_heads, group))),
        *map(by_head, (k, v)),
        # As a matrix of a group's heads by features, for each key/value head and split.
        *(matrices(x.view(batch * kv_heads, group, splits, -1).transpose(1, 2)) for x in (parts, log_sums)),
        *(spans, heads, count, kv_heads, splits, width**-0.5),
        GROUP=tile_size(group),
        **sizes,
    )
    _merge.launch(
        choice, batch * all_heads, matrices(parts), matrices(log_sums), by_head(out), heads, count, all_heads, **sizes
    )
    return out


@triton.jit
def _listed_rows(neurons, places, count, weight):
    """The rows of `weight` that these places of the list name. For -1 it is one past the last, which loads as zeros."""
    rows = tl.load(neurons + places, places < count, other=-1)
    return tl.where(rows < 0, weight.rows, rows)


@stored(
    {"NEURONS": 16, "INNER": 128, "num_warps": 2, "num_stages": 3},
    {"NEURONS": 32, "INNER": 128, "num_warps": 4, "num_stages": 4},
    {"NEURONS": 64, "INNER": 64, "num_warps": 4, "num_stages": 4},
)
@triton.jit
def _activate(x, weight, bias, hidden, neurons, TOKENS: tl.constexpr, NEURONS: tl.constexpr, INNER: tl.constexpr):
    """hidden = relu(x @ weight[neurons].T + bias[neurons])."""
    program, token_tiles = program_index(), tl.cdiv(x.rows, TOKENS)
    tokens = indices(program % token_tiles, TOKENS)
    places = indices(program // token_tiles, NEURONS)
    rows = _listed_rows(neurons, places, hidden.columns, weight)
    total = tl.zeros([TOKENS, NEURONS], tl.float32)
    for start in range(0, x.columns, INNER):
        inner = start + tl.arange(0, INNER)
        inputs = load(x, 0, 0, tokens, inner)
        total = add_product(total, inputs, tl.trans(load(weight, 0, 0, rows, inner).to(inputs.dtype)))
    total += load_row(bias, 0, 0, rows).to(tl.float32)[None, :]
    store(hidden, 0, 0, tokens, places, tl.where(total < 0, 0.0, total))


@stored(
    {"NEURONS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 3},
    {"NEURONS": 32, "COLUMNS": 128, "num_warps": 4, "num_stages": 3},
    {"NEURONS": 128, "COLUMNS": 64, "num_warps": 4, "num_stages": 2},
)
@triton.jit
def _project(hidden, weight, parts, neurons, TOKENS: tl.constexpr, NEURONS: tl.constexpr, COLUMNS: tl.constexpr):
    """parts[s] = hidden @ weight[neurons], over split s of the list."""
    program, token_tiles, column_tiles = program_index(), tl.cdiv(hidden.rows, TOKENS), tl.cdiv(weight.columns, COLUMNS)
    tokens = indices(program % token_tiles, TOKENS)
    columns = indices(program // token_tiles % column_tiles, COLUMNS)
    split = program // (token_tiles * column_tiles)
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for start in range(0, _NEURONS_IN_SPLIT, NEURONS):
        places = split * _NEURONS_IN_SPLIT + start + tl.arange(0, NEURONS)
        active = load(hidden, 0, 0, tokens, places)
        rows = _listed_rows(neurons, places, hidden.columns, weight)
        total = add_product(total, active, load(weight, 0, 0, rows, columns).to(active.dtype))
    store(parts, 0, split, tokens, columns, total)


@triton.jit
def _count_listed(heads, batch, count, first, stop, LISTED: tl.constexpr):
    """How many of a row's listed heads lie in [first, stop)."""
    places = tl.arange(0, LISTED)
    listed = tl.load(heads + batch * count + places, places < count, other=-1)
    return tl.sum(((listed >= first) & (listed < stop)).to(tl.int32))


@stored(
    {"TILE_BYTES": 16384, "num_warps": 4, "num_stages": 2},
    {"TILE_BYTES": 8192, "num_warps": 4, "num_stages": 3},
    {"TILE_BYTES": 32768, "num_warps": 8, "num_stages": 2},
)
@triton.jit(do_not_specialize=["count", "kv_heads", "splits"])
def _attend(
    q, k, v, parts, log_sums, spans, heads, count, kv_heads, splits, scale,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, LISTED: tl.constexpr, TILE_BYTES: tl.constexpr,
):  # fmt: skip
    """A program reads one split of one key/value head, once for its whole group, if any head of the group is listed."""
    KEYS: tl.constexpr = max(
        SMALLEST_TILE, min(128, 8 * TILE_BYTES // (WIDTH * k.data.dtype.element_ty.primitive_bitwidth))
    )
    program = program_index()
    pair, split = program // splits, program % splits
    batch, kv_head = pair // kv_heads, pair % kv_heads
    if _count_listed(heads, batch, count, kv_head * q.rows, (kv_head + 1) * q.rows, LISTED) > 0:
        first, last = tl.load(spans + 2 * batch), tl.load(spans + 2 * batch + 1)
        share = tl.cdiv(last - first, splits * KEYS) * KEYS
        stop = tl.minimum(first + (split + 1) * share, last)
        members, features = tl.arange(0, GROUP), tl.arange(0, WIDTH)
        queries = load(q, batch, kv_head, members, features)

        peak, mass = tl.full([GROUP], -float("inf"), tl.float32), tl.zeros([GROUP], tl.float32)
        total = tl.zeros([GROUP, WIDTH], tl.float32)
        for start in range(first + split * share, stop, KEYS):
            slots = start + tl.arange(0, KEYS)
            slots = tl.where(slots < stop, slots, k.rows)  # whatever lies past the span is not read
            keys = load(k, batch, kv_head, slots, features)
            scores = add_product(tl.zeros([GROUP, KEYS], tl.float32), queries, tl.trans(keys)) * scale
            scores = tl.where(slots[None, :] < stop, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = load(v, batch, kv_head, slots, features)
            total = add_product(total * fade[:, None], weights.to(values.dtype), values)
            peak, mass = new_peak, mass * fade + tl.sum(weights, 1)

        mass = tl.where(mass == 0, 1.0, mass)  # a split without keys leaves zeros, and a log-sum of -inf
        store(parts, pair, split, members, features, total / mass[:, None])
        store(log_sums, pair, split, members, tl.arange(0, 1), (peak + tl.log(mass))[:, None])


@stored({"num_warps": 4}, {"num_warps": 2}, {"num_warps": 8})
@triton.jit(do_not_specialize=["count", "all_heads"])
def _merge(parts, log_sums, out, heads, count, all_heads, WIDTH: tl.constexpr, LISTED: tl.constexpr):
    """A program weighs one head's splits by their shares of the softmax, or writes zeros if the head is not listed."""
    program = program_index()
    batch, head = program // all_heads, program % all_heads
    splits, features = tl.arange(0, _MOST_SPLITS), tl.arange(0, WIDTH)
    result = tl.zeros([WIDTH], tl.float32)
    if _count_listed(heads, batch, count, head, head + 1, LISTED) > 0:
        sums = tl.where(
            splits[:, None] < parts.rows, load(log_sums, batch, head, splits, tl.arange(0, 1)), -float("inf")
        )
        peak = tl.max(sums)
        if peak != -float("inf"):  # the row is not padding
            shares = tl.exp(sums - peak)
            result = tl.sum(shares * load(parts, batch, head, splits, features), 0) / tl.sum(shares)
    store_row(out, batch, head, features, result)

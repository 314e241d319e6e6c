"""Gated retention in chunks, and its one-token step.

`_scan` carries the state from chunk to chunk, and `_mix` then gives all chunks their outputs at once. The gradients
are retentions too, with the tensors in other roles, so the same two kernels make the backward pass:

    result   queries   keys   values   states   time
    out      q         k      v        S        forward
    dq       dout      v      k        S'       forward
    dv       k         q      dout     dS       backward
    dk       v         dout   q        dS'      backward

The carried state is fp32. The copies that `_mix` reads are operands of products, so they have the inputs' dtype.
"""

# Triton gives annotations a meaning of its own, so its functions have none for mypy.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx.kernels.triton.launch import Configuration, stored
from longctx.kernels.triton.tiles import (
    add_product,
    by_head,
    indices,
    load,
    load_row,
    matrices,
    program_index,
    store,
    store_row,
)

CHUNK = tl.constexpr(64)
# Its exponential is 0 in fp32. So it stands for -inf, which would make NaN of a difference of sums.
_CLOSED_GATE = tl.constexpr(-128.0)


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor, choice: int | None
) -> tuple[Tensor, Tensor]:
    """q, k and v share a dtype; `log_gate` and `state` are fp32."""
    if q.shape[1] == 1:
        return _run_step(q, k, v, log_gate, state, choice)
    sums = _gate_sums(log_gate, choice)
    states, last = _run_scan(k, v, sums, state, choice, reverse=False)
    return _run_mix(q, k, v, sums, states, choice, reverse=False)[0], last


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    state: Tensor,
    grad: Tensor,
    grad_last: Tensor,
    choice: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `forward`'s five inputs. It recomputes the states, which are larger than the inputs."""
    sums = _gate_sums(log_gate, choice)
    states, _ = _run_scan(k, v, sums, state, choice, reverse=False)
    grad_states, grad_state = _run_scan(q, grad, sums, grad_last, choice, reverse=True)
    grad_v, _ = _run_mix(k, q, grad, sums, grad_states, choice, reverse=True)
    grad_q, through_q = _run_mix(grad, v, k, sums, states.mT, choice, reverse=False, primal=q)
    grad_k, through_k = _run_mix(v, grad, q, sums, grad_states.mT, choice, reverse=True, primal=k, incoming=states.mT)
    assert through_q is not None
    assert through_k is not None
    return grad_q, grad_k, grad_v, through_q.add_(through_k), grad_state


def _gate_sums(log_gate: Tensor, choice: int | None) -> Tensor:
    """[B, H, N, CHUNK]: the running sums in each chunk. In fp64 their differences are right next to a closed gate."""
    batch, length, heads = log_gate.shape
    chunks = triton.cdiv(length, CHUNK.value)
    sums = log_gate.new_empty(batch, heads, chunks, CHUNK.value, dtype=torch.float64)
    _sum_gates.launch(choice, batch * heads * chunks, by_head(log_gate), sums, heads, chunks)
    return sums


def _run_scan(
    keys: Tensor, values: Tensor, sums: Tensor, first: Tensor, choice: int | None, *, reverse: bool
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, [B * H, N, Dk, Dv], and the one that leaves the last."""
    (batch, heads, key_width, width), chunks = first.shape, sums.shape[2]
    states, last = keys.new_empty(batch * heads, chunks, key_width, width), first.new_empty(first.shape)

    def programs(tiles: Configuration) -> int:
        return batch * heads * triton.cdiv(key_width, tiles["ROWS"]) * triton.cdiv(width, tiles["COLUMNS"])

    tensors = by_head(keys), by_head(values), sums, matrices(first), matrices(states), matrices(last)
    _scan.launch(choice, programs, *tensors, heads, chunks, REVERSE=reverse)
    return states, last


def _run_mix(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sums: Tensor,
    states: Tensor,
    choice: int | None,
    *,
    reverse: bool,
    primal: Tensor | None = None,
    incoming: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The outputs. Where they are the gradient of a `primal`, q or k, also its part [B, T, H] of the gates'."""
    batch, heads, chunks, _ = sums.shape
    out = values.new_empty(values.shape)
    grad_gate = None if primal is None else values.new_empty(values.shape[:3], dtype=torch.float32)
    _mix.launch(
        choice,
        batch * heads * chunks,
        *map(by_head, (queries, keys, values, out)),
        sums,
        matrices(states),
        None if primal is None else by_head(primal),
        None if incoming is None else matrices(incoming),
        None if grad_gate is None else by_head(grad_gate),
        heads,
        chunks,
        KEY_WIDTH=keys.shape[3],
        WIDTH=values.shape[3],
        REVERSE=reverse,
    )
    return out, grad_gate


def _run_step(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor, choice: int | None
) -> tuple[Tensor, Tensor]:
    batch, heads, key_width, width = state.shape
    out, last = v.new_empty(v.shape), state.new_empty(state.shape)
    _step.launch(
        choice,
        lambda tiles: batch * heads * triton.cdiv(width, tiles["COLUMNS"]),
        *map(by_head, (q, k, v, log_gate, out)),
        matrices(state),
        matrices(last),
        heads,
        KEY_WIDTH=key_width,
    )
    return out, last


@stored({"num_warps": 1}, {"num_warps": 2}, {"num_warps": 4})
@triton.jit(do_not_specialize=["heads", "chunks"])
def _sum_gates(log_gate, sums, heads, chunks):
    program = program_index()
    pair, chunk = program // chunks, program % chunks
    gates = load_row(log_gate, pair // heads, pair % heads, indices(chunk, CHUNK))
    gates = tl.where(gates < _CLOSED_GATE, _CLOSED_GATE, gates)  # `maximum` would swallow a NaN
    tl.store(sums + program * CHUNK + tl.arange(0, CHUNK), tl.cumsum(gates.to(tl.float64), 0))


@triton.jit
def _edge_decays(sums, TO_END: tl.constexpr):
    """The decay from each token to its chunk's end, or from the start to each token; and across the chunk."""
    running, total = tl.load(sums + tl.arange(0, CHUNK)), tl.load(sums + CHUNK - 1)
    if TO_END:
        running = total - running
    return tl.exp(running.to(tl.float32)), tl.exp(total.to(tl.float32))


@triton.jit
def _decays_between(sums, REVERSE: tl.constexpr):
    """Entry (t, s) decays token s to a later token t, and is 0 for the others. In REVERSE, its transpose."""
    places = tl.arange(0, CHUNK)
    running = tl.load(sums + places)
    # Two fp32 terms, because most GPUs are too slow in fp64 for a whole matrix.
    high = running.to(tl.float32)
    low = (running - high.to(tl.float64)).to(tl.float32)
    spans = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    if REVERSE:
        spans = tl.where(places[:, None] <= places[None, :], -spans, -float("inf"))
    else:
        spans = tl.where(places[:, None] >= places[None, :], spans, -float("inf"))
    return tl.exp(spans)


# One sequence of 24 heads of 128 makes 192, 384 and 96 programs, for an H100's 132 processors.
@stored(
    {"ROWS": 64, "COLUMNS": 32, "num_warps": 4, "num_stages": 3},
    {"ROWS": 64, "COLUMNS": 16, "num_warps": 4, "num_stages": 3},
    {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 2},
)
@triton.jit(do_not_specialize=["heads", "chunks"])
def _scan(
    keys, values, sums, first, states, last, heads, chunks,
    REVERSE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program carries one tile of one head's state through all chunks."""
    program, row_tiles, column_tiles = program_index(), tl.cdiv(first.rows, ROWS), tl.cdiv(first.columns, COLUMNS)
    pair = program // (row_tiles * column_tiles)
    batch, head = pair // heads, pair % heads
    rows, columns = indices(program // column_tiles % row_tiles, ROWS), indices(program % column_tiles, COLUMNS)

    state = load(first, batch, head, rows, columns)
    for step in range(chunks):
        chunk = tl.cast(chunks - 1 - step if REVERSE else step, tl.int64)
        store(states, pair, chunk, rows, columns, state)
        tokens = indices(chunk, CHUNK)
        edge, across = _edge_decays(sums + (pair * chunks + chunk) * CHUNK, not REVERSE)
        k, v = load(keys, batch, head, tokens, rows), load(values, batch, head, tokens, columns)
        state = add_product(state * across, tl.trans(k), (v * edge[:, None]).to(k.dtype))
    store(last, batch, head, rows, columns, state)


@stored(
    {"INNER": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 2},
    {"INNER": 32, "COLUMNS": 64, "num_warps": 4, "num_stages": 3},
    {"INNER": 64, "COLUMNS": 128, "num_warps": 8, "num_stages": 2},
)
@triton.jit(do_not_specialize=["heads", "chunks"])
def _mix(
    queries, keys, values, out, sums, states, primal, incoming, grad_gate, heads, chunks,
    KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr, REVERSE: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program gives one chunk of one head its outputs: what the state holds, plus what the chunk's tokens add.

    A gate's gradient is the sum over all paths that cross it, each from a key or the incoming state to a query or the
    outgoing state. That is the paths that end at or after the gate, less those that also start there.
    """
    program, places = program_index(), tl.arange(0, CHUNK)
    pair, chunk = program // chunks, program % chunks
    batch, head, tokens = pair // heads, pair % heads, indices(chunk, CHUNK)

    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, KEY_WIDTH, INNER):
        inner = start + tl.arange(0, INNER)
        k = load(keys, batch, head, tokens, inner)
        scores = add_product(scores, load(queries, batch, head, tokens, inner), tl.trans(k))
    scores *= _decays_between(sums + program * CHUNK, REVERSE)
    if primal is not None:
        # A token's path to itself crosses no gate. Its rounding would drown the gradient of a gate that is nearly shut.
        diagonal = places[:, None] == places[None, :]
        own_score, scores = tl.sum(tl.where(diagonal, scores, 0.0), 1), tl.where(diagonal, 0.0, scores)
    scores = scores.to(values.data.dtype.element_ty)
    edge, across = _edge_decays(sums + program * CHUNK, REVERSE)

    via_state, via_both = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    state_to_state = tl.zeros([INNER], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        result = tl.zeros([CHUNK, COLUMNS], tl.float32)
        for start in range(0, KEY_WIDTH, INNER):
            inner = start + tl.arange(0, INNER)
            state = load(states, pair, chunk, inner, columns)
            result = add_product(result, load(queries, batch, head, tokens, inner), state)
            if incoming is not None:
                state_to_state += tl.sum(state.to(tl.float32) * load(incoming, pair, chunk, inner, columns), 1)
        result *= edge[:, None]
        v = load(values, batch, head, tokens, columns)
        if primal is None:
            result = add_product(result, scores, v)
        else:
            x = load(primal, batch, head, tokens, columns)
            via_state += tl.sum(result * x, 1)
            result = add_product(result, scores, v)
            via_both += tl.sum(result * x, 1)
            result += own_score[:, None] * v
        store(out, batch, head, tokens, columns, result)

    if primal is not None:
        from_gate_on = places[None, :] >= places[:, None]  # gates by tokens
        if REVERSE:
            paths = tl.where(from_gate_on, (via_state - via_both)[None, :], via_state[None, :])
        else:
            paths = tl.where(from_gate_on, via_both[None, :], 0.0)
        total = tl.sum(paths, 1) + across * tl.sum(state_to_state)
        store_row(grad_gate, batch, head, tokens, total)


@stored(
    {"ROWS": 128, "COLUMNS": 32, "num_warps": 4},
    {"ROWS": 64, "COLUMNS": 64, "num_warps": 4},
    {"ROWS": 128, "COLUMNS": 16, "num_warps": 2},
)
@triton.jit(do_not_specialize=["heads"])
def _step(
    q, k, v, log_gate, out, first, last, heads, KEY_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A program advances some columns of one head's state. Reading and writing them is all the cost."""
    program, column_tiles = program_index(), tl.cdiv(first.columns, COLUMNS)
    pair, columns = program // column_tiles, indices(program % column_tiles, COLUMNS)
    batch, head = pair // heads, pair % heads
    gate = tl.exp(tl.load(log_gate.data + batch * log_gate.i_stride + head * log_gate.j_stride))
    value = load_row(v, batch, head, columns).to(tl.float32)
    result = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, KEY_WIDTH, ROWS):
        rows = start + tl.arange(0, ROWS)
        query, key = load_row(q, batch, head, rows).to(tl.float32), load_row(k, batch, head, rows).to(tl.float32)
        state = gate * load(first, batch, head, rows, columns) + key[:, None] * value[None, :]
        store(last, batch, head, rows, columns, state)
        result += tl.sum(query[:, None] * state, 0)
    store_row(out, batch, head, columns, result)

"""The compiled loops. They take addresses and sizes, which `launch` has checked.

Addresses, because a token takes some 400 calls, and wrapping each tensor as an array would cost more than most loops.
One file, because Numba renews a cached function only when its own file changes. Touch it after editing `simd`.
"""

import math
from typing import Any

import numpy as np
from numba import int64, njit, prange

from longctx.kernels.cpu.simd import (
    BF16,
    FP16,
    FP32,
    LANES,
    fma,
    load,
    load_one,
    pointer,
    prefetch,
    splat,
    store,
    total,
    zeros,
)

# How a weight is stored.
IN_FP32, IN_BF16, IN_FP16 = range(3)
# Sums may be reordered. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_KEY_BLOCK = 256
_PREFETCH_DISTANCE = 384
_ALL = np.intp(0)  # in place of a list of picks. A plain 0 would have each callee compiled a second time


@njit(inline="always", **_OPTIONS)
def _picked(picks: int, index: int) -> int:
    """`picks` is the address of a list of indices, or 0 for all indices in order."""
    return pointer(picks, int64)[index] if picks else index


@njit(inline="always", **_OPTIONS)
def _ahead(picks: int, n: int, last: int, stride: int) -> int:
    """Where to prefetch from while reading row n. The hardware's own prefetcher stops at the end of each page."""
    return _picked(picks, min(n + 1, last)) * stride if picks else n * stride + _PREFETCH_DISTANCE


@njit(**_OPTIONS)
def _products(
    x: Any,
    rows: int,
    width: int,
    weight: Any,
    stride: int,
    picks: int,
    start: int,
    stop: int,
    out: Any,
    out_stride: int,
) -> None:
    """out[r, n - start] = x[r] . weight[picks[n]], for n in [start, stop).

    A tile is four rows of weights by two of x, which fits the 16 registers of AVX2. Past an edge it repeats a row.
    The four rows come from the four quarters of the range: a core reads distant streams a fifth faster than one.
    """
    body, quarter, last = width - width % LANES, (stop - start + 3) // 4, stop - 1
    for n in range(start, start + quarter):
        n1, n2, n3 = min(n + quarter, last), min(n + 2 * quarter, last), min(n + 3 * quarter, last)
        w0, w1 = _picked(picks, n) * stride, _picked(picks, n1) * stride
        w2, w3 = _picked(picks, n2) * stride, _picked(picks, n3) * stride
        p0, p1 = _ahead(picks, n, last, stride), _ahead(picks, n1, last, stride)
        p2, p3 = _ahead(picks, n2, last, stride), _ahead(picks, n3, last, stride)
        for r in range(0, rows, 2):
            r1 = min(r + 1, rows - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zeros()
            for k in range(0, body, LANES):
                for row in (p0, p1, p2, p3):
                    prefetch(weight, row + k)
                xa, xb = load(x, r * width + k), load(x, r1 * width + k)
                v0, v1, v2, v3 = load(weight, w0 + k), load(weight, w1 + k), load(weight, w2 + k), load(weight, w3 + k)
                a0, a1, a2, a3 = fma(v0, xa, a0), fma(v1, xa, a1), fma(v2, xa, a2), fma(v3, xa, a3)
                b0, b1, b2, b3 = fma(v0, xb, b0), fma(v1, xb, b1), fma(v2, xb, b2), fma(v3, xb, b3)
            o = r * out_stride - start
            out[o + n], out[o + n1], out[o + n2], out[o + n3] = total(a0), total(a1), total(a2), total(a3)
            if r1 > r:
                o += out_stride
                out[o + n], out[o + n1], out[o + n2], out[o + n3] = total(b0), total(b1), total(b2), total(b3)
    for k in range(body, width):
        for n in range(start, stop):
            for r in range(rows):
                out[r * out_stride + n - start] += x[r * width + k] * load_one(weight, _picked(picks, n) * stride + k)


@njit(inline="always", **_OPTIONS)
def _element(address: int, storage: int, index: int) -> float:
    if storage == IN_FP32:
        return load_one(pointer(address, FP32), index)
    return load_one(pointer(address, BF16), index) if storage == IN_BF16 else load_one(pointer(address, FP16), index)


@njit(**_OPTIONS)
def _linear_part(
    x: int, rows: int, width: int, weight: int, bias: int, storage: int, size: int, out: int, part: int, parts: int
) -> None:
    start, stop = size * part // parts, size * (part + 1) // parts
    inputs, outputs = pointer(x, FP32), pointer(out + 4 * start, FP32)
    if storage == IN_FP32:
        _products(inputs, rows, width, pointer(weight, FP32), width, _ALL, start, stop, outputs, size)
    elif storage == IN_BF16:
        _products(inputs, rows, width, pointer(weight, BF16), width, _ALL, start, stop, outputs, size)
    else:
        _products(inputs, rows, width, pointer(weight, FP16), width, _ALL, start, stop, outputs, size)
    if bias:
        for r in range(rows):
            for n in range(start, stop):
                outputs[r * size + n - start] += _element(bias, storage, n)


@njit(parallel=True, **_OPTIONS)
def linear(
    x: int, rows: int, width: int, weight: int, bias: int, storage: int, size: int, out: int, threads: int
) -> None:
    for part in prange(threads):
        _linear_part(x, rows, width, weight, bias, storage, size, out, np.intp(part), threads)


@njit(**_OPTIONS)
def rms_norm(x: int, rows: int, width: int, weight: int, storage: int, eps: float, out: int) -> None:
    for r in range(rows):
        inputs, outputs = pointer(x + 4 * r * width, FP32), pointer(out + 4 * r * width, FP32)
        squares = np.float32(0)
        for k in range(width):
            squares += inputs[k] * inputs[k]
        scale = np.float32(1 / math.sqrt(squares / width + eps))
        for k in range(width):
            outputs[k] = inputs[k] * scale
        if weight:
            for k in range(width):
                outputs[k] *= _element(weight, storage, k)


@njit(**_OPTIONS)
def rotate(
    x: int, tokens: int, heads: int, width: int, freqs_cis: int, freqs_rows: int, interleaved: bool, out: int
) -> None:
    inputs, outputs, cos_sin = pointer(x, FP32), pointer(out, FP32), pointer(freqs_cis, FP32)
    step, gap = (2, 1) if interleaved else (1, width // 2)
    for head in range(tokens * heads):
        angles = head // heads % freqs_rows * width
        for pair in range(width // 2):
            cos, sin, first = cos_sin[angles + 2 * pair], cos_sin[angles + 2 * pair + 1], head * width + pair * step
            a, b = inputs[first], inputs[first + gap]
            outputs[first], outputs[first + gap] = a * cos - b * sin, a * sin + b * cos


@njit(**_OPTIONS)
def _attend_span(
    q: int, keys: int, values: int, stride: int, start: int, stop: int, sums: Any, peaks: Any, masses: Any
) -> None:
    """Attend with one group of query heads to keys [start, stop), keeping the softmax unnormalised."""
    group, width = sums.shape
    scale, v = np.float32(width**-0.5), pointer(values, FP32)
    scores = np.empty((group, _KEY_BLOCK), np.float32)
    for first in range(start, stop, _KEY_BLOCK):
        count = min(_KEY_BLOCK, stop - first)
        _products(
            pointer(q, FP32),
            group,
            width,
            pointer(keys, FP32),
            stride,
            _ALL,
            first,
            first + count,
            pointer(scores.ctypes.data, FP32),
            _KEY_BLOCK,
        )
        for g in range(group):
            peak = max(peaks[g], scores[g, :count].max() * scale)
            shrink, peaks[g] = math.exp(peaks[g] - peak), peak
            masses[g] *= shrink
            for d in range(width):
                sums[g, d] *= shrink
            for t in range(count):
                if g == 0:  # the exponentials hide the wait for the values
                    for line in range(0, width, 16):
                        prefetch(v, (first + t) * stride + line)
                scores[g, t] = math.exp(scores[g, t] * scale - peak)
                masses[g] += scores[g, t]
        _add_weighted(sums, scores, count, pointer(values + 4 * first * stride, FP32), stride)


@njit(**_OPTIONS)
def _add_weighted(sums: Any, weights: Any, count: int, v: Any, stride: int) -> None:
    """sums[g] += weights[g, :count] @ v[:count]."""
    group, width = sums.shape
    body, out = width - width % (2 * LANES), pointer(sums.ctypes.data, FP32)
    for g in range(group):
        for d in range(0, body, 2 * LANES):
            low, high = load(out, g * width + d), load(out, g * width + d + LANES)
            for t in range(count):
                weight = splat(weights[g, t])
                low, high = (
                    fma(weight, load(v, t * stride + d), low),
                    fma(weight, load(v, t * stride + d + LANES), high),
                )
            store(out, g * width + d, low)
            store(out, g * width + d + LANES, high)
        for t in range(count if body < width else 0):
            for d in range(body, width):
                sums[g, d] += weights[g, t] * v[t * stride + d]


@njit(**_OPTIONS)
def _merge(sums: Any, peaks: Any, masses: Any, out: int) -> None:
    parts, groups, group, width = sums.shape
    outputs = pointer(out, FP32)
    for j in range(groups):
        for g in range(group):
            first, peak, mass = (j * group + g) * width, peaks[:, j, g].max(), np.float32(0)
            for part in range(parts):
                peaks[part, j, g] = math.exp(peaks[part, j, g] - peak) if masses[part, j, g] else 0
                mass += peaks[part, j, g] * masses[part, j, g]
            for d in range(width):
                outputs[first + d] = 0
            for part in range(parts if mass else 0):
                for d in range(width):
                    outputs[first + d] += sums[part, j, g, d] * (peaks[part, j, g] / mass)


@njit(parallel={"prange": True, "numpy": False, "setitem": False, "reduction": False}, **_OPTIONS)
def attention_step(
    q: int,
    keys: int,
    values: int,
    row_stride: int,
    key_stride: int,
    head_stride: int,
    spans: Any,
    picks: int,
    kv_heads: int,
    group: int,
    width: int,
    out: int,
    threads: int,
) -> None:
    """One query a row. Each thread takes its share of every row's keys, so few heads or unequal rows still balance.

    With `picks` [rows, kv_heads], group j of a row reads that head of the cache, or at -1 none, in place of head j.
    """
    groups = len(spans) * kv_heads
    sums = np.zeros((threads, groups, group, width), np.float32)
    peaks, masses = np.full(sums.shape[:3], -np.inf, np.float32), np.zeros(sums.shape[:3], np.float32)
    for thread in prange(threads):
        part = np.intp(thread)
        for j in range(groups):
            row, head = j // kv_heads, _picked(picks, j) if picks else j % kv_heads
            start, length = spans[row, 0], (spans[row, 1] - spans[row, 0]) * (head >= 0)
            first, last = start + length * part // threads, start + length * (part + 1) // threads
            offset, queries = 4 * (row * row_stride + head * head_stride), q + 4 * j * group * width
            _attend_span(
                queries,
                keys + offset,
                values + offset,
                key_stride,
                first,
                last,
                sums[part, j],
                peaks[part, j],
                masses[part, j],
            )
    _merge(sums, peaks, masses, out)


@njit(**_OPTIONS)
def retention_step(
    q: int, k: int, v: int, log_gate: int, state: int, heads: int, key_width: int, width: int, new_state: int, out: int
) -> None:
    """Decay, update and read each state in one pass over it."""
    queries, keys, gates = pointer(q, FP32), pointer(k, FP32), pointer(log_gate, FP32)
    for head in range(heads):
        gate, values, outputs = (
            math.exp(gates[head]),
            pointer(v + 4 * head * width, FP32),
            pointer(out + 4 * head * width, FP32),
        )
        for d in range(width):
            outputs[d] = 0
        for i in range(head * key_width, (head + 1) * key_width):
            before, after = pointer(state + 4 * i * width, FP32), pointer(new_state + 4 * i * width, FP32)
            key, query = keys[i], queries[i]
            for d in range(width):
                after[d] = gate * before[d] + key * values[d]
                outputs[d] += query * after[d]


@njit(**_OPTIONS)
def _add_rows(hidden: Any, neurons: Any, count: int, weight: Any, out: Any) -> None:
    """out[r] += hidden[r, n] * weight[neurons[n]], for n below `count`, four rows of weights at a time."""
    (rows, width), sums, last = out.shape, pointer(out.ctypes.data, FP32), count - 1
    body, tiled = width - width % LANES, count - count % 4
    for n in range(0, tiled, 4):
        w0, w1, w2, w3 = neurons[n] * width, neurons[n + 1] * width, neurons[n + 2] * width, neurons[n + 3] * width
        p0, p1 = neurons[min(n + 4, last)] * width, neurons[min(n + 5, last)] * width
        p2, p3 = neurons[min(n + 6, last)] * width, neurons[min(n + 7, last)] * width
        for r in range(rows):
            h0, h1 = splat(hidden[r, n]), splat(hidden[r, n + 1])
            h2, h3 = splat(hidden[r, n + 2]), splat(hidden[r, n + 3])
            for k in range(0, body, LANES):
                if r == 0:
                    for row in (p0, p1, p2, p3):
                        prefetch(weight, row + k)
                added = fma(h1, load(weight, w1 + k), fma(h0, load(weight, w0 + k), load(sums, r * width + k)))
                store(sums, r * width + k, fma(h3, load(weight, w3 + k), fma(h2, load(weight, w2 + k), added)))
    for n in range(count):
        for r in range(rows):
            for k in range(body if n < tiled else 0, width):
                out[r, k] += hidden[r, n] * load_one(weight, neurons[n] * width + k)


@njit(**_OPTIONS)
def _mlp_part(x: int, into: Any, bias: Any, back: Any, neurons: Any, out: Any) -> None:
    (rows, width), count = out.shape, len(neurons)
    hidden, firing = np.empty((rows, count), np.float32), np.empty_like(neurons)
    picks, products = np.intp(neurons.ctypes.data), pointer(hidden.ctypes.data, FP32)
    _products(pointer(x, FP32), rows, width, into, width, picks, np.intp(0), count, products, count)
    kept = 0
    for n in range(count):  # the second matrix's row of a neuron that ReLU zeroes is not read
        fires = False
        for r in range(rows):
            value = hidden[r, n] + load_one(bias, neurons[n])
            hidden[r, kept] = 0 if value <= 0 else value
            fires |= not value <= 0
        firing[kept] = neurons[n]
        kept += fires
    _add_rows(hidden, firing, kept, back, out)


@njit(parallel={"prange": True, "numpy": False, "setitem": False, "reduction": False}, **_OPTIONS)
def selected_mlp(x: int, into: int, bias: int, back: int, storage: int, neurons: Any, out: Any) -> None:
    """Both matrices hold one neuron to a row. Thread t adds the part of its share of `neurons` to out[t]."""
    threads = len(out)
    for thread in prange(threads):
        part = np.intp(thread)
        own = neurons[len(neurons) * part // threads : len(neurons) * (part + 1) // threads]
        if storage == IN_FP32:
            _mlp_part(x, pointer(into, FP32), pointer(bias, FP32), pointer(back, FP32), own, out[part])
        elif storage == IN_BF16:
            _mlp_part(x, pointer(into, BF16), pointer(bias, BF16), pointer(back, BF16), own, out[part])
        else:
            _mlp_part(x, pointer(into, FP16), pointer(bias, FP16), pointer(back, FP16), own, out[part])


# Whole blocks. Between two calls from Python, the weights just read have pushed the interpreter out of the CPU's
# cache, and memory stands idle: made of single operations, a small model's step takes half as long again.

Projection = tuple[int, int, int, int]  # the weight, the bias, their storage and the output's size
Norm = tuple[int, int]  # the weight and its storage


@njit(**_OPTIONS)
def _normed(x: int, rows: int, width: int, norm: Norm, eps: float) -> Any:
    out = np.empty((rows, width), np.float32)
    rms_norm(x, rows, width, norm[0], norm[1], eps, np.intp(out.ctypes.data))
    return out


@njit(**_OPTIONS)
def _projected(x: Any, projection: Projection, threads: int) -> Any:
    (rows, width), (weight, bias, storage, size) = x.shape, projection
    out = np.empty((rows, size), np.float32)
    linear(np.intp(x.ctypes.data), rows, width, weight, bias, storage, size, np.intp(out.ctypes.data), threads)
    return out


@njit(**_OPTIONS)
def _add(x: int, branch: Any, out: int) -> None:
    inputs, outputs = pointer(x, FP32), pointer(out, FP32)
    for index, value in enumerate(branch.flat):
        outputs[index] = inputs[index] + value


@njit(**_OPTIONS)
def gated_mlp_block(
    x: int,
    rows: int,
    width: int,
    norm: Norm,
    eps: float,
    gate: Projection,
    up: Projection,
    down: Projection,
    out: int,
    threads: int,
) -> None:
    normed = _normed(x, rows, width, norm, eps)
    gates, hidden = _projected(normed, gate, threads), _projected(normed, up, threads)
    for r in range(rows):
        for n in range(gates.shape[1]):
            hidden[r, n] *= gates[r, n] / (np.float32(1) + math.exp(-gates[r, n]))
    _add(x, _projected(hidden, down, threads), out)


@njit(**_OPTIONS)
def attention_block(
    x: int,
    width: int,
    norm: Norm,
    eps: float,
    projections: tuple[Projection, ...],
    freqs_cis: int,
    freqs_rows: int,
    interleaved: bool,
    keys: int,
    values: int,
    slots: int,
    head_dim: int,
    spans: Any,
    out: int,
    threads: int,
) -> None:
    """The cache is [rows, heads, slots, head_dim]. Each row's new key and value go to the last slot of its span."""
    rows, normed = len(spans), _normed(x, len(spans), width, norm, eps)
    q, k = _projected(normed, projections[0], threads), _projected(normed, projections[1], threads)
    v = _projected(normed, projections[2], threads)
    heads, kv_heads, head_stride = q.shape[1] // head_dim, k.shape[1] // head_dim, slots * head_dim
    for turned in (q, k):
        address = np.intp(turned.ctypes.data)
        rotate(address, rows, turned.shape[1] // head_dim, head_dim, freqs_cis, freqs_rows, interleaved, address)
    cached_keys, cached_values = pointer(keys, FP32), pointer(values, FP32)
    for r in range(rows):
        for n in range(k.shape[1]):
            index = (r * kv_heads + n // head_dim) * head_stride + (spans[r, 1] - 1) * head_dim + n % head_dim
            cached_keys[index], cached_values[index] = k[r, n], v[r, n]
    address = np.intp(q.ctypes.data)  # the result replaces the queries, once all of them have been used
    attention_step(
        address,
        keys,
        values,
        kv_heads * head_stride,
        head_dim,
        head_stride,
        spans,
        _ALL,
        kv_heads,
        heads // kv_heads,
        head_dim,
        address,
        threads,
    )
    _add(x, _projected(q, projections[3], threads), out)

"""A ReLU MLP through chosen neurons, read in place."""

from typing import Any

import numpy as np
from numba import prange

from longctx.kernels.cpu.jit import helper, kernel
from longctx.kernels.cpu.matmul import row_products
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP16,
    FP32,
    IN_BF16,
    IN_FP32,
    LANES,
    fma,
    load,
    load_one,
    pointer,
    prefetch,
    splat,
    store,
)


@helper
def _add_rows(hidden: Any, neurons: Any, count: int, weight: Any, out: Any) -> None:
    """out[r] += hidden[r, n] * weight[neurons[n]], for n below `count`, four rows of weights at a time."""
    (rows, width), sums, last = out.shape, pointer(out.ctypes.data, FP32), count - 1
    body, tiled = width - width % LANES, count - count % 4
    for n in range(0, tiled, 4):
        w0, w1, w2, w3 = neurons[n] * width, neurons[n + 1] * width, neurons[n + 2] * width, neurons[n + 3] * width
        p0, p1 = neurons[min(n + 4, last)] * width, neurons[min(n + 5, last)] * width
        p2, p3 = neurons[min(n + 6, last)] * width, neurons[min(n + 7, last)] * width
        for r in range(rows):
            h0, h1 = splat(hidden[r, n], LANES), splat(hidden[r, n + 1], LANES)
            h2, h3 = splat(hidden[r, n + 2], LANES), splat(hidden[r, n + 3], LANES)
            for k in range(0, body, LANES):
                if r == 0:
                    for row in (p0, p1, p2, p3):
                        prefetch(weight, row + k)
                added = fma(
                    h1,
                    load(weight, w1 + k, LANES),
                    fma(h0, load(weight, w0 + k, LANES), load(sums, r * width + k, LANES)),
                )
                store(
                    sums,
                    r * width + k,
                    fma(h3, load(weight, w3 + k, LANES), fma(h2, load(weight, w2 + k, LANES), added)),
                )
    for n in range(count):
        for r in range(rows):
            for k in range(body if n < tiled else 0, width):
                out[r, k] += hidden[r, n] * load_one(weight, neurons[n] * width + k)


@kernel()
def _mlp_part(x: Address, into: Any, bias: Any, back: Any, neurons: Any, out: Any) -> None:
    (rows, width), count = out.shape, len(neurons)
    hidden, firing = np.empty((rows, count), np.float32), np.empty_like(neurons)
    picks = np.intp(neurons.ctypes.data)
    products = pointer(carve(np.intp(hidden.ctypes.data), hidden.size)[0], FP32)
    row_products(pointer(x, FP32), rows, width, into, width, picks, np.intp(0), count, products, count)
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


@kernel(parallel=True)
def selected_mlp(x: Address, into: Address, bias: Address, back: Address, storage: int, neurons: Any, out: Any) -> None:
    """Both matrices hold one neuron to a row. Thread t adds the part of its share of `neurons` to out[t]."""
    threads = len(out)
    for thread in prange(threads):
        part = np.intp(thread)
        share = neurons[len(neurons) * part // threads : len(neurons) * (part + 1) // threads]
        if storage == IN_FP32:
            _mlp_part(x, pointer(into, FP32), pointer(bias, FP32), pointer(back, FP32), share, out[part])
        elif storage == IN_BF16:
            _mlp_part(x, pointer(into, BF16), pointer(bias, BF16), pointer(back, BF16), share, out[part])
        else:
            _mlp_part(x, pointer(into, FP16), pointer(bias, FP16), pointer(back, FP16), share, out[part])

"""The share of the CPU's limit that each integer kernel reaches, on an x86 CPU with VNNI.

The limit of arithmetic is a loop of 16-bit products on data in the first-level cache, and twice that in 8 bits.
"""

import timeit

import numpy as np
import torch
from numba import int32, njit

from longctx import kernels
from longctx.bench.limits import read_rate
from longctx.kernels.cpu.prefill_attention import QUERIES
from longctx.kernels.cpu.simd import FP32, pointer, store
from longctx.kernels.cpu.word_pairs import four_pair_dots
from longctx.kernels.linear import quantized_linear
from longctx.kernels.quantized import QuantizedMatrix, pack_entries

ROWS, REPEATS = 96, 20_000


@njit
def products(words, out):
    for _ in range(REPEATS):
        a, b, c, d = four_pair_dots(pointer(words, int32), ROWS, 1, pointer(words, int32), ROWS, QUERIES)
        store(pointer(out, FP32), 0, a + b + c + d)


def rate(work, function):
    return work / min(timeit.repeat(function, number=1, repeat=8))


def show(name, reached, limit, unit):
    print(f"{name}: {reached / 1e9:.0f} of {limit / 1e9:.0f} {unit}, {reached / limit:.0%}")


torch.set_grad_enabled(False)
words, memory = np.ones(ROWS * QUERIES, np.int32), read_rate(torch.device("cpu"))
pairs = rate(REPEATS * ROWS * QUERIES * 8, lambda: products(*[words.ctypes.data] * 2)) * torch.get_num_threads()
x, q = torch.randn(512, 2048), torch.randn(1, 1024, 16, 64)
for bits in (8, 4):
    weight = QuantizedMatrix.of(torch.randn(2048, 2048), bits)
    show(f"Prefill, int{bits}", rate(512 * 2048**2, lambda w=weight: quantized_linear(x, w)), 2 * pairs, "G products/s")
    large = QuantizedMatrix(weight.codes.repeat(128, 1, 1, 1, 1), weight.scales.repeat(128, 1, 1), (128 * 2048, 2048))
    size = large.codes.nbytes + large.scales.nbytes
    show(f"Decoding, int{bits}", rate(size, lambda w=large: quantized_linear(x[:1], w)), memory, "GB/s")
k, v = pack_entries(torch.randn(2, 1, 4, 8192, 64), 8).transpose(2, 3)
show("Attention, prefill", rate(q.numel() * 2 * 7680, lambda: kernels.attention(q, k, v)), pairs, "G products/s")
k, v = (each.transpose(1, 2).repeat(1, 1, 64, 1).transpose(1, 2) for each in (k, v))
show("Attention, decoding", rate(2 * k.nbytes, lambda: kernels.attention(q[:, :1], k, v)), memory, "GB/s")

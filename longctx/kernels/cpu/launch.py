"""From tensors to the compiled loops. Inputs are fp32 on the CPU, and nothing here has a gradient.

The loops trust their sizes, so each function checks them, and returns None for a case that the loops do not cover.
"""

import logging
import threading
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from longctx.kernels.cpu import attention, decoder, elementwise, matmul, prefill_attention, simd, sparse_mlp, top_k
from longctx.kernels.cpu import entries as entry_loops
from longctx.kernels.quantized import BLOCK, QuantizedMatrix, entry_bytes

log = logging.getLogger(__name__)


_QUANTIZED = {8: simd.IN_INT8, 4: simd.IN_INT4}
_STORAGE = {torch.float32: simd.IN_FP32, torch.bfloat16: simd.IN_BF16, torch.float16: simd.IN_FP16}

# With OpenMP, Numba shares PyTorch's threads. A second pool would fight them for the cores, and halve the speed.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_told = threading.local()


class _FirstCompilation(event.Listener):
    """Explains the wait. Loading a kernel from the disk cache raises no such event."""

    announced = False

    def on_start(self, _: object) -> None:
        if not self.announced:
            self.announced = True
            log.info("Compiling CPU kernels that have not been used here before. They are kept for later runs.")

    def on_end(self, _: object) -> None: ...


event.register("numba:compile", _FirstCompilation())


def thread_count() -> int:
    threads = torch.get_num_threads()
    if getattr(_told, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
        _told.threads = threads
    return threads


def _is_dense(weight: Tensor, shape: tuple[int, ...]) -> bool:
    """A plain tensor in plain memory: no shard of a DTensor, no quantised subclass."""
    return (
        type(weight) in (Tensor, torch.nn.Parameter)
        and weight.shape == shape
        and weight.dtype in _STORAGE
        and weight.is_cpu
        and weight.is_contiguous()
    )


def _freqs_cis_fit(freqs_cis: Tensor, batch: int, length: int, width: int) -> bool:
    fitting = freqs_cis.shape in ((1, length, 1, width / 2), (batch, length, 1, width / 2))
    return fitting and freqs_cis.dtype == torch.complex64 and freqs_cis.is_contiguous()


def projection_row(weight: Tensor | QuantizedMatrix, bias: Tensor | None, width: int) -> list[int] | None:
    """A row for `matmul.project`, if the weight takes inputs of this width."""
    size = weight.shape[0]
    if bias is not None and not _is_dense(bias, (size,)):
        return None
    rest = [0, 0, size] if bias is None else [bias.data_ptr(), _STORAGE[bias.dtype], size]
    if isinstance(weight, Tensor):
        return (
            [weight.data_ptr(), 0, matmul.products_for(_STORAGE[weight.dtype]), *rest]
            if _is_dense(weight, (size, width))
            else None
        )
    codes, scales, shapes = weight.codes, weight.scales, weight.stored_shapes((size, width), weight.bits)
    dense = _is_dense(scales, shapes[1]) and scales.dtype == torch.bfloat16 and codes.is_cpu and codes.is_contiguous()
    if not (dense and weight.shape[1] == width and codes.shape == shapes[0]):
        return None
    return [codes.data_ptr(), scales.data_ptr(), matmul.products_for(_QUANTIZED[weight.bits]), *rest]


def norm_weight(weight: Tensor, width: int) -> tuple[int, int] | None:
    """Its address and its storage."""
    return (weight.data_ptr(), _STORAGE[weight.dtype]) if _is_dense(weight, (width,)) else None


def entry_storage(entries: Tensor, head_dim: int) -> int | None:
    """How a cache [..., entry] stores its keys and values."""
    if entries.dtype == torch.uint8:
        return next((_QUANTIZED[n] for n in _QUANTIZED if entries.shape[-1] == entry_bytes(head_dim, n)), None)
    return _STORAGE.get(entries.dtype) if entries.shape[-1] == head_dim else None


def linear(x: Tensor, weight: Tensor | QuantizedMatrix, bias: Tensor | None) -> Tensor | None:
    *leading, width = x.shape
    if (row := projection_row(weight, bias, width)) is None:
        return None
    x, out, table = x.contiguous(), x.new_empty(*leading, weight.shape[0]), array("q", row)
    rows, size = x.numel() // width, weight.shape[0]
    matmul.project(x.data_ptr(), rows, width, table.buffer_info()[0], 1, out.data_ptr(), size, thread_count())
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    width = x.shape[-1]
    if (norm := (0, 0) if weight is None else norm_weight(weight, width)) is None:
        return None
    x = x.contiguous()
    out = torch.empty_like(x)
    elementwise.rms_norm(x.data_ptr(), x.numel() // width, width, *norm, eps, out.data_ptr(), thread_count())
    return out


def rotate(x: Tensor, freqs_cis: Tensor, interleaved: bool) -> Tensor | None:
    batch, length, heads, width = x.shape
    if not _freqs_cis_fit(freqs_cis, batch, length, width):
        return None
    x, out, freqs_rows = x.contiguous(), x.new_empty(x.shape), freqs_cis.shape[0] * length
    thread_count()
    elementwise.rotate(
        x.data_ptr(), batch * length, heads, width, freqs_cis.data_ptr(), freqs_rows, interleaved, out.data_ptr()
    )
    return out


def reads_in_place(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the attention loops can read this cache."""
    fitting = k.shape == v.shape and len(k) == len(q) and q.shape[2] % k.shape[2] == 0
    readable = k.dtype == v.dtype and k.stride() == v.stride() and k.stride(3) == 1 and k.is_cpu
    return fitting and readable and entry_storage(k, q.shape[3]) is not None


def causal_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: int = 0) -> Tensor:
    """Many queries, of which the last sits on the last key. The caller has asked `reads_in_place`."""
    assert q.shape[1] <= k.shape[1]
    assert sinks <= entry_loops.TILE
    q, out = q.contiguous(), q.new_empty(q.shape)
    cache = k.data_ptr(), v.data_ptr(), tuple(k.shape), tuple(stride * k.itemsize for stride in k.stride())
    loop = prefill_attention.block_loop(), entry_storage(k, q.shape[3])
    prefill_attention.attend(
        q.data_ptr(), out.data_ptr(), tuple(q.shape), *cache, window or k.shape[1], sinks, *loop, thread_count()
    )
    return out


def _head_table(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]], picks: list[list[int]] | None
) -> "array[int] | None":
    """The rows for `attention.attend`: for each sequence, all key/value heads or its `picks`, where -1 is none."""
    keys, kv_heads = k.shape[1:3]
    inside = len(spans) == len(q) and all(0 <= start <= stop <= keys for start, stop in spans)
    if not (q.shape[1] == 1 and inside and reads_in_place(q, k, v)):
        return None
    table = array("q")
    for row, span in enumerate(spans):
        for head in range(kv_heads) if picks is None else picks[row]:
            offset = (row * k.stride(0) + head * k.stride(2)) * k.itemsize
            table.extend((k.data_ptr() + offset, v.data_ptr() + offset, *(span if head >= 0 else (0, 0)), 0))
    return table


def _attend(q: Tensor, k: Tensor, table: Any, groups: int) -> Tensor:
    q, (batch, _, heads, head_dim) = q.contiguous(), q.shape
    out, sizes = torch.empty_like(q), (batch * groups, heads // groups, head_dim)
    entries = attention.span_loop(), entry_storage(k, head_dim), k.stride(1) * k.itemsize
    attention.attend(
        q.data_ptr(), table.buffer_info()[0], *sizes, head_dim**-0.5, *entries, out.data_ptr(), thread_count()
    )
    return out


def attention_step(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor | None:
    """Row b's one query reads keys [spans[b][0], spans[b][1]), in place and in any storage."""
    table = _head_table(q, k, v, spans, None)
    return None if table is None else _attend(q, k, table, k.shape[2])


def top_k_attention(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]], count: int) -> Tensor | None:
    """`attention_step` over each head's `count` best keys."""
    if (table := _head_table(q, k, v, spans, None)) is None:
        return None
    q, (batch, _, heads, head_dim) = q.contiguous(), q.shape
    out, sizes = torch.empty_like(q), (batch * k.shape[2], heads // k.shape[2], head_dim)
    entries = top_k.scan_loop(), entry_storage(k, head_dim), k.stride(1) * k.itemsize
    top_k.attend(q.data_ptr(), table.buffer_info()[0], *sizes, *entries, count, out.data_ptr(), thread_count())
    return out


def selected_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]], heads: Tensor
) -> Tensor | None:
    """`attention_step` for heads [B, K] only."""
    if not (heads.dtype == torch.int64 and heads.numel() and heads.min() >= -1 and len(heads) == len(q)):
        return None
    places = heads.clamp(min=0)[:, None, :, None].expand(len(q), 1, -1, q.shape[3])
    chosen = q.gather(2, places)  # which also checks that there are such heads
    if (table := _head_table(q, k, v, spans, (heads // (q.shape[2] // k.shape[2])).tolist())) is None:  # -1 stays
        return None
    return torch.zeros_like(q).scatter_add_(2, places, _attend(chosen, k, table, heads.shape[1]))


def selected_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, neurons: Tensor | None) -> Tensor | None:
    """relu(x @ into[neurons].T + bias[neurons]) @ back[neurons]."""
    (rows, width), size = x.shape, len(into)
    picks = np.arange(size) if neurons is None else neurons.numpy().astype(np.int64)
    picks = np.sort(picks[picks >= 0])
    dense = _is_dense(into, (size, width)) and _is_dense(back, (size, width)) and _is_dense(bias, (size,))
    if not (dense and into.dtype == bias.dtype == back.dtype and picks.max(initial=0) < size):
        return None
    x, parts = x.contiguous(), x.new_zeros(thread_count(), rows, width)
    sparse_mlp.selected_mlp(
        x.data_ptr(), into.data_ptr(), bias.data_ptr(), back.data_ptr(), _STORAGE[into.dtype], picks, parts.numpy()
    )
    return parts.sum(0)


def retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor] | None:
    (batch, length, heads, key_width), width = q.shape, v.shape[3]
    inputs = [x.contiguous() for x in (q, k, v, log_gate)] + [state.clone(memory_format=torch.contiguous_format)]
    shapes = [q.shape, q.shape, (batch, length, heads, width), (batch, length, heads), (batch, heads, key_width, width)]
    if [x.shape for x in inputs] != shapes or any(x.dtype != torch.float32 for x in inputs):
        return None
    out = torch.empty_like(inputs[2])
    thread_count()
    elementwise.retention(*(x.data_ptr() for x in inputs), tuple(q.shape), width, out.data_ptr())
    return out, inputs[4]


def swiglu(gate: Tensor, up: Tensor) -> Tensor | None:
    vectors, rest = divmod(gate.numel(), simd.LANES)
    if rest or (gate.shape, gate.dtype) != (up.shape, up.dtype) or not (gate.is_contiguous() and up.is_contiguous()):
        return None
    out = torch.empty_like(gate)
    elementwise.swiglu(gate.data_ptr(), up.data_ptr(), vectors, out.data_ptr(), thread_count())
    return out


def matrix_rows(matrix: QuantizedMatrix, index: Tensor) -> Tensor | None:
    """`matrix.rows(index)`."""
    (size, width), blocks, picks = matrix.shape, matrix.codes.shape[1], index.flatten().tolist()
    if matrix.bits != 8 or projection_row(matrix, None, width) is None or not all(0 <= row < size for row in picks):
        return None
    out, rows = torch.empty(*index.shape, blocks * BLOCK, dtype=torch.float32, device="cpu"), array("q", picks)
    matmul.gather_rows(
        matrix.codes.data_ptr(), matrix.scales.data_ptr(), blocks, rows.buffer_info()[0], len(rows), out.data_ptr()
    )
    return out[..., :width]


def block_tables(settings: Sequence[Any], norms: Sequence[Any], projections: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The arrays that describe a stack of blocks to `decoder.run_blocks`."""
    kinds = {"attention": decoder.ATTENTION, "silu": decoder.SWIGLU, "gelu_tanh": decoder.GEGLU}
    padded = [[*rows[:-1], *[[0] * len(rows[0])] * (4 - len(rows)), rows[-1]] for rows in projections]
    blocks = np.array([(kinds[kind], *rest) for kind, *rest in settings], decoder.BLOCK_FIELDS)
    return blocks, np.array(list(norms), decoder.NORM_FIELDS), np.array(padded, np.int64)


def run_blocks(
    x: Tensor,
    tables: tuple[Any, Any, Any],
    freqs_cis: Sequence[Tensor],
    heads: Sequence[tuple[int, ...]],
    entries: Sequence[Tensor],
    head_dim: int,
) -> Tensor | None:
    """`heads` are the rows of the attention table, and `entries` has a tensor of each cache."""
    (batch, length, width), kinds = x.shape, {(each.dtype, each.shape[-1]) for each in entries}
    storage, stride = (
        (entry_storage(entries[0], head_dim), entries[0].shape[-1] * entries[0].itemsize) if entries else (0, 0)
    )
    fitting = all(
        2 * each.shape[3] <= head_dim and _freqs_cis_fit(each, batch, 1, 2 * each.shape[3]) for each in freqs_cis
    )
    if storage is None or len(kinds) > 1 or not fitting:
        return None
    rotations = np.array([(each.data_ptr(), len(each), each.shape[3]) for each in freqs_cis], np.int64).reshape(-1, 3)
    table = np.fromiter(chain.from_iterable(heads), np.int64).reshape(-1, attention.SLOT + 1)
    out = x.clone(memory_format=torch.contiguous_format)
    decoder.run_blocks(
        out.data_ptr(),
        batch * length,
        width,
        *tables,
        rotations,
        table,
        attention.span_loop() if entries else 0,
        storage,
        stride,
        thread_count(),
    )
    return out

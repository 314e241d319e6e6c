"""From tensors to the compiled loops. Inputs are fp32 on the CPU, and nothing here has a gradient.

The loops trust their sizes, so each function checks them, and returns None for a case that the loops do not cover.
"""

import threading
from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from longctx.kernels.cpu import loops

_STORAGE = {torch.float32: loops.IN_FP32, torch.bfloat16: loops.IN_BF16, torch.float16: loops.IN_FP16}

# With OpenMP, Numba shares PyTorch's threads. A second pool would fight them for the cores, and halve the speed.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_told = threading.local()


def _threads() -> int:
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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    *leading, width = x.shape
    size = weight.shape[0]
    if not _is_dense(weight, (size, width)) or not (
        bias is None or (_is_dense(bias, (size,)) and bias.dtype == weight.dtype)
    ):
        return None
    x, out = x.contiguous(), x.new_empty(*leading, size)
    weights = weight.data_ptr(), 0 if bias is None else bias.data_ptr(), _STORAGE[weight.dtype]
    loops.linear(x.data_ptr(), x.numel() // width, width, *weights, size, out.data_ptr(), _threads())
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    width = x.shape[-1]
    if weight is not None and not _is_dense(weight, (width,)):
        return None
    x = x.contiguous()
    out, weights = torch.empty_like(x), (0, 0) if weight is None else (weight.data_ptr(), _STORAGE[weight.dtype])
    loops.rms_norm(x.data_ptr(), x.numel() // width, width, *weights, eps, out.data_ptr())
    return out


def rotate(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor | None:
    batch, length, heads, width = x.shape
    if turns.dtype != torch.complex64 or turns.shape not in ((1, length, 1, width / 2), (batch, length, 1, width / 2)):
        return None
    x, turns = x.contiguous(), turns.contiguous()
    out, turn_rows = torch.empty_like(x), turns.shape[0] * length
    loops.rotate(x.data_ptr(), batch * length, heads, width, turns.data_ptr(), turn_rows, interleaved, out.data_ptr())
    return out


def attention_step(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor | None:
    """Row b's one query reads keys [spans[b][0], spans[b][1]), in place."""
    (batch, _, heads, width), (_, keys, kv_heads, _), strides = q.shape, k.shape, k.stride()
    fitting = k.shape == v.shape == (batch, keys, kv_heads, width) and len(spans) == batch and heads % kv_heads == 0
    readable = k.dtype == v.dtype == q.dtype and strides == v.stride() and strides[3] == 1
    if not (fitting and readable and all(0 <= start <= stop <= keys for start, stop in spans)):
        return None
    q = q.contiguous()
    out, sizes = torch.empty_like(q), (kv_heads, heads // kv_heads, width)
    loops.attention_step(
        q.data_ptr(), k.data_ptr(), v.data_ptr(), *strides[:3], np.array(spans), *sizes, out.data_ptr(), _threads()
    )
    return out


def retention_step(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor] | None:
    (batch, _, heads, key_width), width = q.shape, v.shape[3]
    shapes = [(batch, 1, heads, key_width)] * 2 + [
        (batch, 1, heads, width),
        (batch, 1, heads),
        (batch, heads, key_width, width),
    ]
    inputs = [x.contiguous() for x in (q, k, v, log_gate, state)]
    if [x.shape for x in inputs] != shapes or any(x.dtype != torch.float32 for x in inputs):
        return None
    out, new_state = torch.empty_like(inputs[2]), torch.empty_like(inputs[4])
    loops.retention_step(
        *(x.data_ptr() for x in inputs), batch * heads, key_width, width, new_state.data_ptr(), out.data_ptr()
    )
    return out, new_state

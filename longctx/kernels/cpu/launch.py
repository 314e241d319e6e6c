"""From tensors to the compiled loops. Inputs are fp32 on the CPU, and nothing here has a gradient.

The loops trust their sizes, so each function checks them, and returns None for a case that the loops do not cover.
"""

import logging
import threading
from collections.abc import Sequence

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from longctx.kernels.cpu import loops

log = logging.getLogger(__name__)

Weights = Sequence[tuple[Tensor, Tensor | None]]  # a weight and a bias for each projection

_STORAGE = {torch.float32: loops.IN_FP32, torch.bfloat16: loops.IN_BF16, torch.float16: loops.IN_FP16}

# With OpenMP, Numba shares PyTorch's threads. A second pool would fight them for the cores, and halve the speed.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_told = threading.local()


class _FirstCompilation(event.Listener):
    """Explains the wait. Loading a kernel from the disk cache raises no such event."""

    announced = False

    def on_start(self, _: object) -> None:
        if not self.announced:
            self.announced = True
            log.info("Compiling the CPU decoding kernels. This happens once.")

    def on_end(self, _: object) -> None: ...


event.register("numba:compile", _FirstCompilation())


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


def _projection(weight: Tensor, bias: Tensor | None, width: int, size: int) -> loops.Projection | None:
    if not _is_dense(weight, (size, width)):
        return None
    if bias is None:
        return weight.data_ptr(), 0, _STORAGE[weight.dtype], size
    usable = _is_dense(bias, (size,)) and bias.dtype == weight.dtype
    return (weight.data_ptr(), bias.data_ptr(), _STORAGE[weight.dtype], size) if usable else None


def _norm(weight: Tensor, width: int) -> loops.Norm | None:
    return (weight.data_ptr(), _STORAGE[weight.dtype]) if _is_dense(weight, (width,)) else None


def _freqs_cis_fit(freqs_cis: Tensor, batch: int, length: int, width: int) -> bool:
    fitting = freqs_cis.shape in ((1, length, 1, width / 2), (batch, length, 1, width / 2))
    return fitting and freqs_cis.dtype == torch.complex64 and freqs_cis.is_contiguous()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    *leading, width = x.shape
    if (projection := _projection(weight, bias, width, weight.shape[0])) is None:
        return None
    x, out = x.contiguous(), x.new_empty(*leading, weight.shape[0])
    loops.linear(x.data_ptr(), x.numel() // width, width, *projection, out.data_ptr(), _threads())
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    width = x.shape[-1]
    if (norm := (0, 0) if weight is None else _norm(weight, width)) is None:
        return None
    x = x.contiguous()
    out = torch.empty_like(x)
    loops.rms_norm(x.data_ptr(), x.numel() // width, width, *norm, eps, out.data_ptr())
    return out


def rotate(x: Tensor, freqs_cis: Tensor, interleaved: bool) -> Tensor | None:
    batch, length, heads, width = x.shape
    if not _freqs_cis_fit(freqs_cis, batch, length, width):
        return None
    x = x.contiguous()
    out, freqs_rows = torch.empty_like(x), freqs_cis.shape[0] * length
    loops.rotate(
        x.data_ptr(), batch * length, heads, width, freqs_cis.data_ptr(), freqs_rows, interleaved, out.data_ptr()
    )
    return out


def _cache_fits(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]]) -> bool:
    (batch, length, heads, width), (_, keys, kv_heads, _) = q.shape, k.shape
    fitting = k.shape == v.shape == (batch, keys, kv_heads, width) and len(spans) == batch and heads % kv_heads == 0
    readable = k.dtype == v.dtype == q.dtype and k.stride() == v.stride() and k.stride(3) == 1
    return length == 1 and fitting and readable and all(0 <= start <= stop <= keys for start, stop in spans)


def _attend(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]], picks: int, groups: int) -> Tensor:
    q = q.contiguous()
    out, sizes = torch.empty_like(q), (groups, q.shape[2] // groups, q.shape[3])
    cache = k.data_ptr(), v.data_ptr(), *k.stride()[:3]
    loops.attention_step(q.data_ptr(), *cache, np.array(spans), picks, *sizes, out.data_ptr(), _threads())
    return out


def attention_step(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor | None:
    """Row b's one query reads keys [spans[b][0], spans[b][1]), in place."""
    return _attend(q, k, v, spans, 0, k.shape[2]) if _cache_fits(q, k, v, spans) else None


def selected_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[tuple[int, int]], heads: Tensor
) -> Tensor | None:
    """`attention_step` for heads [B, K] only."""
    if not (_cache_fits(q, k, v, spans) and heads.dtype == torch.int64 and heads.numel() and heads.min() >= -1):
        return None
    places = heads.clamp(min=0)[:, None, :, None].expand(len(q), 1, -1, q.shape[3])
    kv_heads = (heads // (q.shape[2] // k.shape[2])).contiguous()  # flooring keeps -1
    chosen = _attend(q.gather(2, places), k, v, spans, kv_heads.data_ptr(), heads.shape[1])
    return torch.zeros_like(q).scatter_add_(2, places, chosen)


def selected_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, neurons: Tensor | None) -> Tensor | None:
    """relu(x @ into[neurons].T + bias[neurons]) @ back[neurons]."""
    (rows, width), size = x.shape, len(into)
    picks = np.arange(size) if neurons is None else neurons.numpy().astype(np.int64)
    picks = np.sort(picks[picks >= 0])
    projection = _projection(into, bias, width, size)
    if not (projection and _is_dense(back, (size, width)) and back.dtype == into.dtype and picks.max(initial=0) < size):
        return None
    x, parts = x.contiguous(), x.new_zeros(_threads(), rows, width)
    loops.selected_mlp(x.data_ptr(), *projection[:2], back.data_ptr(), projection[2], picks, parts.numpy())
    return parts.sum(0)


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


def gated_mlp_block(x: Tensor, norm_weight: Tensor, eps: float, weights: Weights) -> Tensor | None:
    """x + down(silu(gate(u)) * up(u)), for u = rms_norm(x) and the `weights` of gate, up and down."""
    width, hidden = x.shape[-1], weights[0][0].shape[0]
    norm, down = _norm(norm_weight, width), _projection(*weights[2], hidden, width)
    gate, up = _projection(*weights[0], width, hidden), _projection(*weights[1], width, hidden)
    if not (norm and gate and up and down and x.is_contiguous()):
        return None
    out = torch.empty_like(x)
    loops.gated_mlp_block(
        x.data_ptr(), x.numel() // width, width, norm, eps, gate, up, down, out.data_ptr(), _threads()
    )
    return out


def attention_block(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    weights: Weights,
    freqs_cis: Tensor,
    interleaved: bool,
    cache: Tensor,
    spans: Sequence[tuple[int, int]],
) -> Tensor | None:
    """x + out(attention(rms_norm(x))) for one token a row and the `weights` of q, k, v and out.

    `cache` is the keys and values, [2, B, slots, Hkv, D] and stored head by head. The token goes to its span's end.
    """
    (batch, length, width), (_, rows, slots, kv_heads, head_dim) = x.shape, cache.shape
    q_size, kv_size = weights[0][0].shape[0], kv_heads * head_dim
    sizes = (width, q_size), (width, kv_size), (width, kv_size), (q_size, width)
    projections = tuple(_projection(*each, *size) for each, size in zip(weights, sizes, strict=True))
    norm, row_stride = _norm(norm_weight, width), slots * kv_size
    in_place = cache.dtype == x.dtype and cache.stride() == (
        rows * row_stride,
        row_stride,
        head_dim,
        slots * head_dim,
        1,
    )
    fitting = (
        length == 1
        and batch == rows == len(spans)
        and q_size % kv_size == 0
        and _freqs_cis_fit(freqs_cis, batch, 1, head_dim)
    )
    inside = all(0 <= start < stop <= slots for start, stop in spans)
    if not (norm and all(projections) and in_place and fitting and inside and x.is_contiguous()):
        return None
    out, keys = torch.empty_like(x), cache.data_ptr()
    rotation, held = (
        (freqs_cis.data_ptr(), freqs_cis.shape[0], interleaved),
        (keys, keys + cache.nbytes // 2, slots, head_dim),
    )
    loops.attention_block(
        x.data_ptr(), width, norm, eps, projections, *rotation, *held, np.array(spans), out.data_ptr(), _threads()
    )
    return out

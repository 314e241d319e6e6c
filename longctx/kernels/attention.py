"""Causal softmax attention over grouped heads, with a window, a cache, padding or packed documents.

None of these needs a mask of queries by keys: each document of each row is a causal problem of its own, whose last
query sits on its last key.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from longctx.kernels.backend import (
    Backend,
    choose,
    has_flash_kernel,
    inference_kernels,
    widened_for_decoding,
)
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.ops import attention_op
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.reference import reference_attention
from longctx.kernels.rows import Row, by_document
from longctx.kernels.transfer import constant_on
from longctx.kernels.varlen import flash_operands, needs_varlen, varlen_attention

# A small block wastes less work on masked scores, and a large one launches fewer kernels.
_SMALLEST_CPU_WINDOW_BLOCK, _SMALLEST_GPU_WINDOW_BLOCK = 64, 256
_MOST_FP32_KEYS = 256  # up to here, SDPA on a CPU is faster in fp32 than in bf16
_FEWEST_PREFILL_QUERIES = 16  # the CPU kernel gives each query a lane
_FLASH_WIDTH_MULTIPLE = 8  # SDPA pads other heads before it calls its flash kernel
# From Hopper on, SDPA prefers cuDNN, which builds a plan for each new shape. Our lengths change with every token.
_CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Sequence[Row] | None = None,
    *,
    window: int | None = None,
    dropout: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Return [B, Tq, H, D].

    Args:
        q: [B, Tq, H, D]. Head h reads key/value head h // (H / Hkv).
        k, v: [B, Tk, Hkv, D], in any floating dtype, or as the bytes that `pack_entries` gives.
        rows: None if each row is one document that ends on the last key.
        window: how many keys a query sees, its own included.
    """
    chosen = choose("attention", backend, q, matmul_dtype(q), (q.shape[3], q.shape[3]), dropout=dropout)
    suits_kernels = chosen == "torch" and not dropout and not 1 < q.shape[1] < _FEWEST_PREFILL_QUERIES
    if suits_kernels and (out := cpu_attention(q, k, v, rows, window)) is not None:
        return out
    if k.dtype == torch.uint8 or not (k.dtype == q.dtype or torch.is_autocast_enabled(q.device.type)):
        k, v = (unpack_entries(x, q.shape[3], q.dtype) for x in (k, v))
    if chosen == "flash":
        from longctx.kernels import flash

        return flash.attention(q, k, v, rows, window, dropout)
    if chosen == "reference":
        return reference_attention(q, k, v, rows, window=window, dropout=dropout)
    return pytorch_attention(q, k, v, rows, window=window, dropout=dropout)


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, window: int | None, sinks: int = 0
) -> Tensor | None:
    """`attention` through the CPU kernels, or None if they cannot read these tensors in place."""
    cpu = inference_kernels(wide := widened_for_decoding(q) if q.shape[1] == 1 else q)
    if cpu is None or len(q) != len(k) or q.shape[2] % k.shape[2] or not cpu.reads_in_place(k, v, q.shape[3]):
        return None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cpu.paged_attention(q, cpu.as_pages(k, v, q.shape[3], window, sinks), [q.shape[1]] * len(q))

    return by_document(attend, wide, k, v, rows).to(q.dtype)


def span_attention(q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Tensor:
    """`attention` of one query a row to the keys [spans[b, 0], spans[b, 1]). The host never reads the spans."""
    all_heads = constant_on(q.device, torch.arange(q.shape[2]))
    return attention_op(q, k, v, spans, all_heads.expand(len(q), -1), 0)


def has_span_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return choose("selected attention", "auto", torch.empty(0, device=device), dtype, (head_dim, head_dim)) == "triton"


def pytorch_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, *, window: int | None, dropout: float = 0.0
) -> Tensor:
    """`attention` through SDPA, or through its flash kernel in one call where that takes the documents."""
    if (
        rows
        and needs_varlen(rows, q.shape[1])
        and q.shape[3] % _FLASH_WIDTH_MULTIPLE == 0
        and has_flash_kernel(q, matmul_dtype(q), dropout)
    ):
        q, k, v = flash_operands(q, k, v)
        return varlen_attention(partial(_flash_varlen, window, dropout), q, k, v, rows)
    return by_document(partial(_tuned, window=window, dropout=dropout), q, k, v, rows)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attention of q [B, Tq, H, D] to the keys that `mask` [Tq, Tk] allows, or to all.

    A group's heads go in as more queries, so the keys and values are not copied for each. On a GPU no fused kernel
    takes grouped heads with a mask, or in fp32.
    """
    (batch, count, heads, width), kv_heads = q.shape, k.shape[2]
    stacked = q.transpose(1, 2).reshape(batch, kv_heads, -1, width)
    mask = None if mask is None else mask.repeat(heads // kv_heads, 1)
    with sdpa_kernel(_CUDA_BACKENDS) if q.is_cuda else nullcontext():
        out = F.scaled_dot_product_attention(stacked, k.transpose(1, 2), v.transpose(1, 2), mask)
    return out.reshape(batch, heads, count, width).transpose(1, 2)


def _flash_varlen(window: int | None, dropout: float, *operands: Tensor | int) -> Tensor:
    """The operator behind `varlen_attn`, which itself takes no dropout, and in torch 2.11 no grouped heads."""
    mask = {"is_causal": window is None, "window_size_left": (window or 0) - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(*operands, dropout, return_debug_mask=False, **mask)[0]


def _tuned(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    if window is None or k.shape[1] <= window:
        return _sdpa(q, k, v, None, dropout)
    if q.shape[1] == 1:
        return _sdpa(q, k[:, -window:], v[:, -window:], None, dropout)
    # A block of queries needs its own keys and the edge of the block before, so the cost is linear in the length.
    block = max(window, _SMALLEST_CPU_WINDOW_BLOCK if q.is_cpu else _SMALLEST_GPU_WINDOW_BLOCK)
    past = k.shape[1] - q.shape[1]
    queries = q.split(block, 1)
    keys, values = (x.split([past, *(part.shape[1] for part in queries)], 1) for x in (k, v))

    def reach(parts: Sequence[Tensor], index: int) -> Tensor:
        edge = parts[index][:, max(parts[index].shape[1] - window + 1, 0) :]
        return torch.cat([edge, parts[index + 1]], 1)

    return torch.cat(
        [_sdpa(part, reach(keys, i), reach(values, i), window, dropout) for i, part in enumerate(queries)], 1
    )


def _sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    return (_cpu_sdpa if q.is_cpu else _gpu_sdpa)(q, k, v, window, dropout)


def _gpu_sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    """Keeps to what SDPA's fused CUDA kernels take. Given anything else, it holds all the scores at once."""
    queries, keys, dtype = q.shape[1], k.shape[1], matmul_dtype(q)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    if queries == 1 and (window or keys) >= keys and not (dropout or has_flash_kernel(q, dtype)):
        return masked_attention(q, k, v, None)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None
    if window is not None and keys > window:  # one block of `_tuned`, so the window bounds the mask
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - window + 1)
    grouped = q.shape[1] != k.shape[1]
    if grouped and (mask is not None or not has_flash_kernel(q, dtype, dropout)):  # the other one needs equal heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        grouped = False
    if mask is None and 1 < queries < keys:
        mask = _last_on_last(queries, keys)
    causal = mask is None and queries > 1
    with sdpa_kernel(_CUDA_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped).transpose(1, 2)


def _last_on_last(queries: int, keys: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # imports PyTorch's compiler

    # Given the sizes, the constructor allocates a tensor of 2 x queries x keys on the host, which nothing reads.
    mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


def _cpu_sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if keys <= _MOST_FP32_KEYS and torch.is_autocast_enabled("cpu"):
        dtype = matmul_dtype(q)
        with torch.autocast("cpu", enabled=False):
            return _cpu_sdpa(q.float(), k.float(), v.float(), window, dropout).to(dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    sdpa = partial(F.scaled_dot_product_attention, dropout_p=dropout, enable_gqa=q.shape[1] != k.shape[1])
    if (window is None or keys <= window) and queries in (1, keys):
        return sdpa(q, k, v, is_causal=queries > 1).transpose(1, 2)
    # `is_causal` aligns the first query with the first key, and we need the last with the last. With the queries
    # reversed, the mask is constant along each antidiagonal, so one vector viewed with strides (1, 1) is all of it.
    diagonals = q.new_full((queries + keys - 1,), -torch.inf, dtype=matmul_dtype(q))
    diagonals[max(keys - (window or keys), 0) : keys] = 0
    return sdpa(q.flip(2), k, v, attn_mask=diagonals.as_strided((queries, keys), (1, 1))).flip(2).transpose(1, 2)

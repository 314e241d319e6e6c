"""Stands in for flash-attn 2.8.3: it refuses what that refuses, and computes what that computes, on any device.

The signatures are those of flash_attn_interface.py, the checks those of flash_api.cpp, the mask that of mask.h, and a
cache's ends those of block_info.h. Options that longctx has no use for are refused.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
import torch.nn.functional as F

calls = []


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    _check("func", q, k, v, ndim=4)
    assert len(q) == len(k) > 0
    rows = zip(q, k, v, strict=True)
    return torch.stack([_attend(*row, dropout_p, softmax_scale, causal, window_size) for row in rows])


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    _check("varlen", q, k, v, ndim=3)
    spans = []
    for x, ends, longest in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
        ends = _integers(ends, q)
        assert (ends[0], ends[-1]) == (0, len(x)), "tokens outside every sequence get uninitialised memory"
        assert type(longest) is int
        assert all(0 <= stop - start <= longest for start, stop in pairwise(ends))
        spans.append([slice(*span) for span in pairwise(ends)])
    assert spans[0], "batch size must be positive"
    options = dropout_p, softmax_scale, causal, window_size
    return torch.cat([_attend(q[own], k[seen], v[seen], *options) for own, seen in zip(*spans, strict=True)])


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *,
    cache_seqlens, cache_leftpad=None, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    _check("kvcache", q, k_cache, v_cache, ndim=4)
    starts = [0] * len(q) if cache_leftpad is None else _integers(cache_leftpad, q)
    outputs = []
    # `cache_seqlens` counts from slot 0, so it includes the left padding.
    for queries, k, v, start, stop in zip(q, k_cache, v_cache, starts, _integers(cache_seqlens, q), strict=True):
        assert 0 <= start <= stop <= len(k)
        outputs.append(_attend(queries, k[start:stop], v[start:stop], 0.0, softmax_scale, causal, window_size))
    return torch.stack(outputs).detach()  # it has no backward pass, and does not say so


def stand_in_for_pytorchs_copy():
    """Give the CPU the operators of PyTorch's copy of flash-attn, for as long as the returned library lives."""

    def attend(q, k, v, *rest, scale=None, window_size_left=-1, window_size_right=-1):
        assert q.shape[-1] % 8 == 0, "head_size must be a multiple of 8"
        *lengths, dropout, causal = rest
        return flash_attn_varlen_func(q, k, v, *lengths, dropout, scale, causal, (window_size_left, window_size_right))

    def forward(*arguments, **options):
        out = attend(*arguments[:-1], **options)
        return out, *(out.new_empty(0) for _ in range(4))

    def backward(grad, q, k, v, out, logsumexp, *rest, **options):
        def gradients():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(attend(*inputs, *rest[:-2], **options), inputs, grad)

        with ThreadPoolExecutor() as pool:  # inside an operator, this thread records no gradients
            return pool.submit(gradients).result()

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


def _check(name, q, k, v, ndim):
    calls.append(name)
    assert q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type"
    assert q.dtype == k.dtype == v.dtype
    assert q.ndim == k.ndim == ndim
    assert k.shape == v.shape
    assert q.shape[-1] == k.shape[-1] <= 256
    assert q.shape[-2] % k.shape[-2] == 0
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1


def _integers(x, like):
    assert (x.dtype, x.device, x.ndim) == (torch.int32, like.device, 1)
    assert x.is_contiguous()
    return x.tolist()


def _attend(q, k, v, dropout, scale, causal, window):
    """One sequence, [T, H, D]. Both ends of the window are inclusive, and count from the bottom-right diagonal."""
    left, right = window[0], 0 if causal else window[1]
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    visible = ((ahead <= right) | (right < 0)) & ((ahead >= -left) | (left < 0))
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    weights = scores.masked_fill(~visible, -1e30).softmax(-1) * visible  # a query that sees nothing gives zeros
    return torch.einsum("hqk,khd->qhd", F.dropout(weights, dropout), v).to(q.dtype)

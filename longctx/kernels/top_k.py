"""Attention of one query a sequence to the best few of its keys. Only those keys' values are read."""

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, decoding_kernels, use_reference, widened_for_decoding
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.quantized import unpack_entries

_KEYS_AT_ONCE = 8192


def key_products(q: Tensor, k: Tensor) -> Tensor:
    """Return the dot products [B, H, Tq, Tk] of q [B, Tq, H, D] and the stored keys k [B, Tk, Hkv, entry].

    Keys of another dtype are widened a part at a time. Widened whole, they would take more memory than they save.
    """
    grouped, parts = q.unflatten(2, (k.shape[2], -1)), [k] if k.dtype == q.dtype else k.split(_KEYS_AT_ONCE, 1)
    products = [torch.einsum("bqhgd,bkhd->bhgqk", grouped, unpack_entries(x, q.shape[3], q.dtype)) for x in parts]
    return (torch.cat(products, -1) if products[1:] else products[0]).flatten(1, 2)


def top_k_attention(q: Tensor, k: Tensor, v: Tensor, top_k: int, backend: Backend = "auto") -> Tensor:
    """`attention` for q [B, 1, H, D], with each head's softmax over its `top_k` highest scores."""
    batch, _, heads, head_dim = q.shape
    cpu = None if use_reference(backend, q) else decoding_kernels(wide := widened_for_decoding(q))
    if cpu and cpu.reads_in_place(k, v, head_dim):
        return cpu.top_k_attention(wide, cpu.as_pages(k, v, head_dim), [1] * batch, top_k).to(q.dtype)
    scores = key_products(q, k)[:, :, 0]
    best, slots = (scores.to(accumulator_dtype(q)) * head_dim**-0.5).topk(min(top_k, k.shape[1]), sorted=False)
    row, head = torch.arange(batch, device=q.device), torch.arange(heads, device=q.device) // (heads // k.shape[2])
    values = unpack_entries(v[row[:, None, None], slots, head[:, None]], head_dim, best.dtype)
    return (best.softmax(-1)[:, :, None] @ values).transpose(1, 2).to(q.dtype)

"""Sparse attention: sketching a cache's keys, and the reference of attending through the sketches.

A query reads its document's first and its recent keys, and each key whose sketch promises enough of its attention. The
other keys of a page join the softmax as one, with the page's mean value. A query chooses alone, and from earlier keys
only. So a token is computed alike in any chunk or batch, in prefill and in decoding.
"""

import math

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, inference_kernels, use_reference
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.pages import PAGE, PagedKV, PageTable, Sketches, join_slots
from longctx.kernels.quantized import entry_bits, pack_entries, to_blocks, unpack_entries
from longctx.kernels.sketches import (
    MOST_OF_THE_GAP,
    NOISE,
    first_slot,
    pack_sketches,
    runs_of_queries,
    sketched_pages,
    unpack_sketches,
)


def sketch_pages(table: PageTable, head_dim: int, pages: range, threshold: float, backend: Backend) -> Sketches:
    """Sketch these pages of a table that has all its slots."""
    probe = table.slabs[0].new_empty(1, dtype=torch.float32)
    cpu = None if use_reference(backend, probe) else inference_kernels(probe)
    if cpu and (built := cpu.sketch_pages(table, head_dim, pages, threshold)) is not None:
        return built
    stored = join_slots(table.between(first_slot(pages.start), first_slot(pages.stop)))
    entries = unpack_entries(stored, head_dim, torch.float32).unflatten(2, (-1, PAGE))
    means, is_packed = entries.mean(3), stored.dtype == torch.uint8
    means = pack_entries(means, entry_bits(stored, head_dim)) if is_packed else means.to(stored.dtype)
    differences = entries[0] - unpack_entries(means[0], head_dim, torch.float32)[:, :, None]
    return Sketches(means, [pack_sketches(differences)], threshold)


def sparse_attention(q: Tensor, kv: PagedKV) -> Tensor:
    """Attend with the last queries q [1, T, H, D] of a sequence that has sketches. It scores every key to do so."""
    assert kv.sketches is not None
    (_, length, _, head_dim), wide = q.shape, accumulator_dtype(q)
    keys, values = (unpack_entries(x[0], head_dim, wide).transpose(0, 1) for x in kv.gather(length))
    means, (codes, scales) = (
        unpack_entries(kv.sketches.means, head_dim, wide),
        unpack_sketches(torch.cat(kv.sketches.parts, 1)),
    )
    queries, outputs = (q[0].to(wide) * head_dim**-0.5).unflatten(1, (len(keys), -1)).transpose(0, 1), []
    past = kv.length - length
    with torch.autocast(q.device.type, enabled=False):
        for start, stop in runs_of_queries(past, kv.length):
            own, pages = queries[:, start - past : stop - past], sketched_pages(start)
            slots = torch.arange(stop, device=q.device)
            positions, own = slots[start:, None].repeat_interleave(own.shape[2], 0), own.flatten(1, 2)
            scores = (own @ keys[:, :stop].mT).masked_fill_(slots > positions, -torch.inf)
            if pages:
                estimates = own @ means[0, :, :pages].mT
                scores = _choose(own, scores, estimates, codes[:, :pages], scales[:, :pages], kv.sketches.threshold)
            weights = scores.softmax(-1)
            mixed = weights[..., :stop] @ values[:, :stop] + weights[..., stop:] @ means[1, :, :pages]
            outputs.append(mixed.unflatten(1, (stop - start, -1)))
    return torch.cat(outputs, 1).transpose(0, 1).reshape(q.shape).to(q.dtype)


def _choose(q: Tensor, scores: Tensor, estimates: Tensor, codes: Tensor, scales: Tensor, threshold: float) -> Tensor:
    """Return the scores [heads, rows, slots] with the unread keys masked, and after them one for each page's rest.

    `estimates` [heads, rows, pages] are the scores of the mean keys.
    """
    sinks, distant, recent = scores.tensor_split([first_slot(0), first_slot(estimates.shape[2])], -1)
    known = torch.cat([sinks, estimates + math.log(PAGE), recent], -1).logsumexp(-1, keepdim=True)
    gaps = known + (math.log(threshold) if threshold else -math.inf) - estimates
    rotated = to_blocks(q).flatten(-2)
    step = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    products = ((rotated / step).round() @ codes.flatten(1, 2).mT).unflatten(-1, (-1, PAGE))
    half_variances = q.square().sum(-1, keepdim=True) * scales.mean(-1).square()[:, None] / 2
    is_unread = products * scales[:, None] <= ((gaps - NOISE * half_variances) / step)[..., None]
    rest = estimates + is_unread.sum(-1).log() + torch.minimum(half_variances, MOST_OF_THE_GAP * gaps.clamp(min=0))
    return torch.cat([sinks, distant.masked_fill(is_unread.flatten(2), -torch.inf), recent, rest], -1)

"""Sparse attention: building a cache's clusters, and the reference of attending through them.

A query reads its document's first and its recent keys, and the clusters whose centroids score best. Every other
cluster joins the softmax as its centroid, once for each member. A query chooses alone, and from earlier keys only. So a
token is computed alike in any chunk or batch, in prefill and in decoding.
"""

import math

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, inference_kernels, use_reference
from longctx.kernels.clusters import (
    CLUSTER,
    CLUSTERS_IN_A_SEGMENT,
    SEGMENT,
    SINKS,
    Clusters,
    cluster_members,
    runs_of_queries,
    segment_start,
    segments_at,
)
from longctx.kernels.pages import PagedKV, PageTable, join_slots
from longctx.kernels.quantized import entry_bits, pack_entries, unpack_entries

_QUERIES_AT_A_TIME = 128  # bounds the memory of the scores


def build_clusters(table: PageTable, head_dim: int, segments: range, budget: float, backend: Backend) -> Clusters:
    """Cluster these segments of a table that has all its slots."""
    probe = table.slabs[0].new_empty(1, dtype=torch.float32)
    cpu = None if use_reference(backend, probe) else inference_kernels(probe)
    if cpu and (built := cpu.build_clusters(table, head_dim, segments, budget)) is not None:
        return built
    stored = join_slots(table.between(segment_start(segments.start), segment_start(segments.stop)))
    with torch.autocast(stored.device.type, enabled=False):
        entries = unpack_entries(stored, head_dim, torch.float32).unflatten(2, (-1, SEGMENT))
        members = cluster_members(entries[0])
    grouped = entries[:, :, :, None].take_along_dim(members[None, ..., None], -2).flatten(2, 3)
    means, radii = grouped.mean(3), grouped[0].var(2, correction=0).mean(-1).sqrt()
    is_packed = stored.dtype == torch.uint8
    centroids = pack_entries(means, entry_bits(stored, head_dim)) if is_packed else means.to(stored.dtype)
    return Clusters(centroids, radii, members.flatten(1, 2).short(), budget)


def sparse_attention(q: Tensor, kv: PagedKV) -> Tensor:
    """Attend with the last queries q [1, T, H, D] of a sequence that has clusters. It scores every key to do so."""
    assert kv.clusters is not None
    (_, length, _, head_dim), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    keys, values = (unpack_entries(x[0], head_dim, wide).transpose(0, 1) for x in kv.gather(length))
    centroids, past = unpack_entries(kv.clusters.centroids, head_dim, wide), kv.length - length
    queries, outputs = (q[0].to(wide) * head_dim**-0.5).unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3), []
    with torch.autocast(q.device.type, enabled=False):
        for first, last in runs_of_queries(past, kv.length, _QUERIES_AT_A_TIME):
            for start in range(first, last, _QUERIES_AT_A_TIME):
                stop = min(start + _QUERIES_AT_A_TIME, last)
                own = queries[:, :, start - past : stop - past]
                outputs.append(_attend(own, keys[:, None, :stop], values[:, None, :stop], kv.clusters, centroids))
    return torch.cat(outputs, 2).permute(2, 0, 1, 3).reshape(q.shape).to(q.dtype)


def _attend(q: Tensor, keys: Tensor, values: Tensor, clusters: Clusters, centroids: Tensor) -> Tensor:
    """q is [KV heads, group, T, D], and the keys [KV heads, 1, slots, D] end with the last query's."""
    slots = torch.arange(keys.shape[2], device=q.device)
    scores = (q @ keys.mT).masked_fill_(slots > slots[-q.shape[2] :, None], -torch.inf)
    if not (segments := segments_at(len(slots) - 1)):
        return scores.softmax(-1) @ values
    count = segments * CLUSTERS_IN_A_SEGMENT
    mean_keys, mean_values = centroids[:, :, None, :count]
    estimates = q @ mean_keys.mT
    # A wide cluster may hold a key that scores far better than its centroid.
    promise = estimates + q.norm(dim=-1, keepdim=True) * clusters.radii[:, None, None, :count]
    spread, mean = torch.std_mean(promise, -1, correction=0, keepdim=True)
    chosen = promise > mean + clusters.cutoff(segments) * spread
    cluster_of = clusters.members[:, :count].reshape(-1, segments, SEGMENT).argsort() // CLUSTER
    cluster_of += torch.arange(0, count, CLUSTERS_IN_A_SEGMENT, device=q.device)[:, None]
    is_read = chosen.take_along_dim(cluster_of.flatten(1)[:, None, None], -1)
    scores[..., SINKS : segment_start(segments)].masked_fill_(~is_read, -torch.inf)
    weights = torch.cat([scores, (estimates + math.log(CLUSTER)).masked_fill(chosen, -torch.inf)], -1).softmax(-1)
    return weights[..., :-count] @ values + weights[..., -count:] @ mean_values

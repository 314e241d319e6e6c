"""One learned choice of tokens for all cross layers, after CLSA (arXiv 2606.06467).

The choice has no gradient. The indexer learns by distillation: its softmax over all keys is drawn towards the mean of
the attention that the cross layers' heads would pay to them.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.cache import CacheDtype, KVBatch, KVCache
from longctx.kernels import Backend
from longctx.kernels.indexed_attention import Attendable, causal_scores, choose_keys
from longctx.kernels.kv import DenseKVView, KVView
from longctx.kernels.pages import HeadGroup
from longctx.kernels.rows import key_ranges
from longctx.kernels.transfer import to_device
from longctx.layout import Layout
from longctx.models.costs import attention_flops
from longctx.models.layers import Linear, Part, PartCosts, Rotations
from longctx.models.splits import TensorParallelGroup
from longctx.models.yoco.config import IndexerConfig, YocoConfig
from longctx.models.yoco.mixers import cross_heads

_ONE_HEAD = [HeadGroup((0,))]
_DISTILLED_AT_ONCE = 64  # queries, for which a layer's scores are held


class Teachers:
    """Stands in for the `chosen` keys, and keeps the queries of each layer that attends to them."""

    def __init__(self, chosen: Attendable) -> None:
        self.chosen, self.queries = chosen, list[Tensor]()

    def attend(self, q: Tensor, backend: Backend) -> Tensor:
        self.queries.append(q.detach())
        return self.chosen.attend(q, backend)


class Indexer(Part):
    """Under tensor parallelism every rank has all of it, and so makes the same choice."""

    def __init__(self, config: YocoConfig, settings: IndexerConfig) -> None:
        super().__init__()
        self.settings, self.backend, self.tp_group = settings, config.backend, TensorParallelGroup()
        self.spec = replace(config.cross_spec, n_heads=1, n_kv_heads=1, head_dim=settings.dim)
        self.q_proj = Linear(config.dim, settings.dim, config.backend)
        self.k_proj = Linear(config.dim, settings.dim, config.backend)

    def keys(self, x: Tensor, layout: Layout, rotations: Rotations, cache: KVBatch | None) -> KVView:
        """Add the index keys of x to the cache, if there is one, and return all that this call's queries may see."""
        keys = cross_heads(self.k_proj(x), self.spec, rotations, self.backend)
        # A slot has room for a value as well, which nothing reads.
        return DenseKVView(keys, keys, layout.rows(), _ONE_HEAD) if cache is None else cache.update(keys, keys, layout)

    def forward(self, x: Tensor, rotations: Rotations, shared: KVView, index: KVView) -> tuple[Attendable, Tensor]:
        """Return the part of `shared` that the tokens of x choose, and their index queries."""
        # A query's length does not change its choice. Without a norm, it sets how sharp the distilled softmax is.
        queries = cross_heads(self.q_proj(x), replace(self.spec, qk_norm_eps=None), rotations, self.backend)
        return choose_keys(shared, index, queries, self.settings.top_k, self.backend), queries

    def distillation_loss(
        self, queries: Tensor, teachers: Teachers, shared: KVView, index: KVView, scored: Tensor
    ) -> Tensor:
        """Return the weighted cross-entropy, summed over the queries that `scored` [B, T], on the host, marks."""
        assert isinstance(shared, DenseKVView)
        assert isinstance(index, DenseKVView)
        ranges = key_ranges(shared.rows, len(scored), scored.shape[1], shared.keys.shape[1])
        # Each row's marked queries come first. Even with none there is a term, as every rank must join the backward.
        marked, columns = (x[:, : max(int(scored.sum(1).max()), 1)] for x in scored.sort(descending=True, stable=True))
        terms = []
        for counts, own in zip(marked.split(_DISTILLED_AT_ONCE, 1), columns.split(_DISTILLED_AT_ONCE, 1), strict=True):
            seen = ranges.take_along_dim(own[None], 2)
            keys = (x[:, : int(seen.max()) + 1] for x in (index.keys, shared.keys.detach()))
            counts, own, seen = (to_device(x, queries.device) for x in (counts, own[..., None, None], seen))
            picked = (q.take_along_dim(own, 1) for q in (queries, *teachers.queries))
            terms.append((checkpoint(self._cross_entropy, seen, *keys, *picked, use_reentrant=False) * counts).sum())
        return self.settings.distillation * torch.stack(terms).sum()

    def new_cache(self, dtype: CacheDtype) -> KVCache:
        return KVCache(_ONE_HEAD, self.settings.dim, dtype)

    def costs(self, context: int) -> PartCosts:
        return PartCosts(mixing_flops=attention_flops(self.settings.dim, context) / 2)  # scores, and no values

    def _cross_entropy(
        self, ranges: Tensor, index_keys: Tensor, keys: Tensor, query: Tensor, *layers: Tensor
    ) -> Tensor:
        with torch.no_grad():
            attention = torch.stack([causal_scores(q, keys, ranges).softmax(-1).mean(1) for q in layers]).mean(0)
            teacher = self.tp_group.all_reduce(attention) / self.tp_group.size
        student = causal_scores(query, index_keys, ranges)[:, 0].log_softmax(-1)
        return -(teacher * student.masked_fill(student == -torch.inf, 0)).sum(-1)

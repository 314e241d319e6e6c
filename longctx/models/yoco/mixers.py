"""The mixers that only YOCO has. Its windowed self-decoder has the ordinary `Attention`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.cache import CacheDtype, RecurrentState, StateBatch
from longctx.kernels import Backend
from longctx.kernels.chunked_retention import CHUNK
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.indexed_attention import Attendable
from longctx.kernels.kv import KVView
from longctx.layout import Layout, Phase
from longctx.models.costs import attention_flops
from longctx.models.layers import AttentionSpec, Linear, Part, PartCosts, Rotations, split_heads
from longctx.models.layers.slices import UNSLICED, Slices
from longctx.models.splits import ParallelStyle, Split, Splits, TensorParallelGroup, attention_splits
from longctx.models.yoco.config import YocoConfig

# Dividing the log-gate by this starts the decay near 1, so that the state remembers.
GATE_TEMPERATURE = 16


class GatedRetention(Part):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        dim, backend = config.dim, config.backend
        self.heads, self.head_dim, self.eps = config.n_self_heads, config.self_head_dim, config.norm_eps
        self.rope = config.rope_theta, config.self_head_dim
        self.backend, self.autotune = backend, config.autotune
        self.q_proj = Linear(dim, dim, backend)
        self.k_proj = Linear(dim, dim, backend)
        self.v_proj = Linear(dim, dim, backend)
        self.g_proj = Linear(dim, dim, backend)
        self.gt_proj = Linear(dim, config.n_self_heads, backend)
        self.out_proj = Linear(dim, dim, backend)

    def forward(
        self, x: Tensor, layout: Layout, rotations: Rotations, cache: StateBatch | Slices | None = None
    ) -> Tensor:
        rotation = rotations[self.rope]
        q, k, v = (split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotation(q), rotation(k) * self.head_dim**-0.5
        gate = self.gt_proj(x)
        log_gate = F.logsigmoid(gate.to(accumulator_dtype(gate))) / GATE_TEMPERATURE
        if layout.has_documents:
            log_gate = log_gate.masked_fill(layout.positions[..., None] == 0, -torch.inf)
        retain = partial(kernels.gated_retention, backend=self.backend, autotune=self.autotune)
        if cache is None or isinstance(cache, Slices):
            out = (cache or UNSLICED).retain(retain, q, k, v, log_gate)[0]
        else:
            out = cache.scan(retain, layout, q, k, v, log_gate)
        out = kernels.rms_norm(out, None, self.eps, self.backend).flatten(2)
        return self.out_proj(kernels.swiglu(self.g_proj(x), out, self.backend))

    def new_cache(self, dtype: CacheDtype) -> RecurrentState:
        return RecurrentState(state=(self.heads, self.head_dim, self.head_dim))

    def splits(self) -> Splits:
        into = {f"{x}_proj": Split(ParallelStyle.COLWISE, self.heads, "heads") for x in ("q", "k", "v", "g", "gt")}
        return into | {"out_proj": Split(ParallelStyle.ROWWISE, self.heads, "heads")}

    def costs(self, context: int) -> PartCosts:
        dim = self.heads * self.head_dim
        # q, k, v, the gate, the output three times (raw, normed, gated), and a state for each chunk.
        return PartCosts(7 * dim + dim * self.head_dim // CHUNK, 4 * dim * (self.head_dim + CHUNK))


class CrossAttention(Part):
    """In place of a cache it gets the keys and values that all cross layers share."""

    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.spec, self.backend, self.top_k = config.cross_spec, config.backend, config.attend_top_k
        self.q_proj = Linear(config.dim, config.dim, config.backend)
        self.out_proj = Linear(config.dim, config.dim, config.backend)
        self.softmax_scale = nn.Parameter(torch.empty(config.n_attn_heads)) if config.scalable_softmax else None
        self.tp_group = TensorParallelGroup()

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, shared: Attendable) -> Tensor:
        q = cross_heads(self.q_proj(x), self.spec, rotations, self.backend)
        if self.softmax_scale is not None:
            # To stand out among n keys, a score needs a margin of ln n.
            log_keys = (layout.positions[..., None] + 2).to(accumulator_dtype(q)).log()
            q = q * (self.tp_group.scatter(self.softmax_scale) * log_keys)[..., None].to(q.dtype)
        if self.top_k is None or layout.phase is Phase.PREFILL:
            return self.out_proj(shared.attend(q, self.backend).flatten(2))
        assert isinstance(shared, KVView)
        return self.out_proj(shared.attend_top_k(q, self.top_k, self.backend).flatten(2))

    def splits(self) -> Splits:
        return attention_splits(self.spec.n_heads, self.spec.n_kv_heads, out="out_proj")

    def costs(self, context: int) -> PartCosts:
        kept = 2 + (self.spec.qk_norm_eps is not None) + (self.softmax_scale is not None)
        return PartCosts(kept * self.spec.q_dim, attention_flops(self.spec.q_dim, context))


def cross_heads(x: Tensor, spec: AttentionSpec, rotations: Rotations, backend: Backend) -> Tensor:
    """From the projection [B, T, H * D] of the cross queries or the shared keys to heads that are ready to attend."""
    heads = split_heads(x, spec.head_dim)
    if spec.qk_norm_eps is not None:
        heads = kernels.rms_norm(heads, None, spec.qk_norm_eps, backend)
    return heads if spec.rope is None else rotations[spec.rope](heads)

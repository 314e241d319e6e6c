"""The three ways in which a YOCO layer mixes tokens."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.rows import by_document
from longctx.models.attention import SelfAttention
from longctx.models.attention_spec import AttentionSpec
from longctx.models.cache import KVCache, KVView, RecurrentState
from longctx.models.layers import Linear, split_heads
from longctx.models.layout import Layout
from longctx.models.rope import Rotation
from longctx.models.splits import TensorParallelGroup
from longctx.models.yoco.config import YocoConfig

# Dividing the log-gate by this starts the decay near 1, so that the state remembers.
GATE_TEMPERATURE = 16


class GatedRetention(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        dim, backend = config.dim, config.backend
        self.head_dim, self.eps = config.self_head_dim, config.norm_eps
        self.backend, self.autotune = backend, config.autotune
        self.q_proj = Linear(dim, dim, backend)
        self.k_proj = Linear(dim, dim, backend)
        self.v_proj = Linear(dim, dim, backend)
        self.g_proj = Linear(dim, dim, backend)
        self.gt_proj = Linear(dim, config.n_self_heads, backend)
        self.out_proj = Linear(dim, dim, backend)

    def forward(self, x: Tensor, layout: Layout, rotation: Rotation, cache: RecurrentState | None = None) -> Tensor:
        q, k, v = (split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotation(q), rotation(k) * self.head_dim**-0.5
        gate = self.gt_proj(x)
        log_gate = F.logsigmoid(gate.to(torch.promote_types(gate.dtype, torch.float32))) / GATE_TEMPERATURE
        if layout.has_documents:
            log_gate = log_gate.masked_fill(layout.positions[..., None] == 0, -torch.inf)
        if layout.real is not None:
            log_gate = log_gate.masked_fill(~layout.real[..., None], 0)
            k = k * layout.real[..., None, None]

        cache = cache or RecurrentState()
        retain = cache.retain if layout.slots is None else cache.retain_in_place
        out = retain(q, k, v, log_gate, self.backend, self.autotune)
        out = kernels.rms_norm(out, None, self.eps, self.backend).flatten(2)
        return self.out_proj(kernels.swiglu(self.g_proj(x), out, self.backend))


class WindowAttention(SelfAttention):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__(config.dim, config.window_spec, config.backend)
        self.out_proj = Linear(config.dim, config.dim, config.backend)

    def forward(self, x: Tensor, layout: Layout, rotation: Rotation, cache: KVCache | None = None) -> Tensor:
        return self.out_proj(self.attend(x, layout, rotation, cache))


class CrossAttention(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.spec, self.backend = config.cross_spec, config.backend
        self.q_proj = Linear(config.dim, config.dim, config.backend)
        self.out_proj = Linear(config.dim, config.dim, config.backend)
        self.softmax_scale = nn.Parameter(torch.empty(config.n_attn_heads)) if config.scalable_softmax else None
        self.tp_group = TensorParallelGroup()

    def forward(
        self, x: Tensor, shared: KVView, positions: Tensor, rotation: Rotation | None, top_k: int | None
    ) -> Tensor:
        q = cross_heads(self.q_proj(x), self.spec, rotation, self.backend)
        if self.softmax_scale is not None:
            # To stand out among n keys, a score needs a margin of ln n.
            log_keys = (positions[..., None] + 2).to(torch.promote_types(q.dtype, torch.float32)).log()
            q = q * (self.tp_group.scatter(self.softmax_scale) * log_keys)[..., None].to(q.dtype)
        if top_k is None:
            out = shared.attend(q, self.backend)
        elif q.shape[1] == 1:
            out = shared.attend_top_k(q, top_k, self.backend)
        else:
            out = by_document(partial(self._as_decoded, top_k), q, shared.keys, shared.values, shared.rows)
        return self.out_proj(out.flatten(2))

    def _as_decoded(self, top_k: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each query chooses its own keys. The last one sits on the last key."""
        steps = enumerate(q.split(1, 1), k.shape[1] - q.shape[1] + 1)
        return torch.cat(
            [KVView(k[:, :n], v[:, :n], None).attend_top_k(each, top_k, self.backend) for n, each in steps], 1
        )


def cross_heads(x: Tensor, spec: AttentionSpec, rotation: Rotation | None, backend: Backend) -> Tensor:
    """From the projection [B, T, H * D] of the cross queries or the shared keys to heads that are ready to attend."""
    heads = split_heads(x, spec.head_dim)
    if spec.qk_norm_eps is not None:
        heads = kernels.rms_norm(heads, None, spec.qk_norm_eps, backend)
    return heads if rotation is None else rotation(heads)

"""Causal self-attention, as an `AttentionSpec` describes it."""

from torch import Tensor, nn

from longctx.kernels import Backend
from longctx.models.attention_spec import AttentionSpec
from longctx.models.cache import KVCache, KVView
from longctx.models.layers import Linear, RMSNorm, split_heads
from longctx.models.layout import Layout
from longctx.models.rope import Rotation


class SelfAttention(nn.Module):
    """Attention up to the output projection, which each family adds under its own name."""

    def __init__(
        self,
        dim: int,
        spec: AttentionSpec,
        backend: Backend,
        *,
        bias: bool = False,
        dropout: float = 0.0,
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.spec, self.dropout, self.backend = spec, dropout, backend
        self.q_proj = Linear(dim, spec.q_dim, backend, bias)
        self.k_proj = Linear(dim, spec.kv_dim, backend, bias)
        self.v_proj = Linear(dim, spec.kv_dim, backend, bias)
        if spec.qk_norm_eps is not None:
            self.q_norm = RMSNorm(spec.head_dim, spec.qk_norm_eps, backend, norm_offset)
            self.k_norm = RMSNorm(spec.head_dim, spec.qk_norm_eps, backend, norm_offset)

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """From [B, T, dim] to queries, keys and values [B, T, heads, head_dim], ready to attend."""
        q, k, v = (split_heads(each(x), self.spec.head_dim) for each in (self.q_proj, self.k_proj, self.v_proj))
        return *self.encode_positions(q, k, rotation), v

    def encode_positions(self, q: Tensor, k: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        """Apply the QK-norm and RoPE. The kernels scale scores by head_dim ** -0.5, so any other scale goes into q."""
        spec = self.spec
        if spec.qk_norm_eps is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotation(q), rotation(k)
        return q if spec.scale is None else q * (spec.scale * spec.head_dim**0.5), k

    def attend(self, x: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | None) -> Tensor:
        """From [B, T, dim] to the heads' outputs, [B, T, heads * head_dim]."""
        (q, k, v), dropout = self.project(x, rotation), self.dropout if self.training else 0.0
        if cache is not None:
            return cache.attend(q, k, v, layout, self.backend, dropout).flatten(2)
        return KVView(k, v, layout.rows(), self.spec.window).attend(q, self.backend, dropout).flatten(2)

"""Causal self-attention, as an `AttentionSpec` describes it."""

from torch import Tensor

from longctx import kernels
from longctx.cache import CacheDtype, KVBatch, KVCache, SharedKV
from longctx.kernels import Backend
from longctx.kernels.blocks import FusedAttention, FusedNorm
from longctx.kernels.kv import DenseKVView, KVView
from longctx.layout import Layout
from longctx.models.costs import attention_flops
from longctx.models.layers.attention_spec import AttentionSpec
from longctx.models.layers.basic import Linear, RMSNorm, split_heads
from longctx.models.layers.part import Part, PartCosts
from longctx.models.layers.rope import Rotations
from longctx.models.splits import Splits, TensorParallelGroup, attention_splits
from longctx.runtime.fusion import NotFusable, fused_form


class Attention(Part):
    def __init__(
        self,
        dim: int,
        spec: AttentionSpec,
        backend: Backend,
        *,
        out_name: str = "out_proj",
        bias: bool = False,
        out_bias: bool = False,
        dropout: float = 0.0,
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.spec, self.backend, self.out_name, self.dropout = spec, backend, out_name, dropout
        self.tp_group = TensorParallelGroup()
        self.q_proj = Linear(dim, spec.q_dim * (1 + spec.output_gate), backend, bias)
        if not spec.shares_kv:
            self.k_proj = Linear(dim, spec.kv_dim, backend, bias)
        if not (spec.shares_kv or spec.k_eq_v):
            self.v_proj = Linear(dim, spec.kv_dim, backend, bias)
        if spec.qk_norm_eps is not None:
            self.q_norm = RMSNorm(spec.head_dim, spec.qk_norm_eps, backend, norm_offset)
        if spec.qk_norm_eps is not None and not spec.shares_kv:
            self.k_norm = RMSNorm(spec.head_dim, spec.qk_norm_eps, backend, norm_offset)
        self.add_module(out_name, Linear(spec.q_dim, dim, backend, out_bias))

    def forward(
        self, x: Tensor, layout: Layout, rotations: Rotations, cache: KVBatch | SharedKV | None = None
    ) -> Tensor:
        q, gate = self.queries(x, rotations)
        if not isinstance(cache, SharedKV):
            view = self.visible(*self.keys_and_values(x, rotations), layout, cache)
        elif self.spec.shares_kv and cache.view is not None:
            view = cache.view
        else:
            view = cache.view = self.visible(*self.keys_and_values(x, rotations), layout, cache.cache)
        if layout.observe:
            layout.observe(self, x, q, cache)
        heads = view.attend(q, self.backend, self.dropout if self.training else 0.0)
        return self.output(heads if gate is None else heads * gate.sigmoid())

    def project(self, x: Tensor, rotations: Rotations) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values [B, T, heads, head_dim] of x [B, T, dim], ready to attend."""
        return self.queries(x, rotations)[0], *self.keys_and_values(x, rotations)

    def queries(self, x: Tensor, rotations: Rotations) -> tuple[Tensor, Tensor | None]:
        """Return the queries, and the gate of the output if there is one."""
        q = split_heads(self.q_proj(x), self.spec.head_dim)
        q, gate = q.unflatten(2, (-1, 2)).unbind(3) if self.spec.output_gate else (q, None)
        return self.encode_queries(q, rotations), gate

    def keys_and_values(self, x: Tensor, rotations: Rotations) -> tuple[Tensor, Tensor]:
        spec, k = self.spec, split_heads(self.k_proj(x), self.spec.head_dim)
        v = k if spec.k_eq_v else split_heads(self.v_proj(x), spec.head_dim)
        v = kernels.rms_norm(v, None, self.k_norm.eps, self.backend) if spec.v_norm else v
        return self.encode_keys(k, rotations), v

    def encode_queries(self, q: Tensor, rotations: Rotations) -> Tensor:
        """Apply the QK-norm and RoPE. The kernels scale scores by head_dim ** -0.5, so any other scale goes into q."""
        spec = self.spec
        q = q if spec.qk_norm_eps is None else self.q_norm(q)
        q = q if spec.rope is None else rotations[spec.rope](q)
        return q if spec.scale is None else q * (spec.scale * spec.head_dim**0.5)

    def encode_keys(self, k: Tensor, rotations: Rotations) -> Tensor:
        k = k if self.spec.qk_norm_eps is None else self.k_norm(k)
        return k if self.spec.rope is None else rotations[self.spec.rope](k)

    def visible(self, k: Tensor, v: Tensor, layout: Layout, cache: KVBatch | None) -> KVView:
        """Add k and v to the cache, if there is one, and return all that this call's queries may see."""
        if cache is None:
            return DenseKVView(k, v, layout.rows(), self.spec.head_groups(self.tp_group))
        return cache.update(k, v, layout)

    def output(self, heads: Tensor) -> Tensor:
        return getattr(self, self.out_name)(heads.flatten(2))

    def fused_form(self) -> FusedAttention:
        if self.dropout and self.training:
            raise NotFusable(self, "has dropout")
        spec, q, out = self.spec, fused_form(self.q_proj), fused_form(getattr(self, self.out_name))
        optional = (self._modules.get(name) for name in ("k_proj", "v_proj", "q_norm", "k_norm"))
        k, v, q_norm, k_norm = (None if module is None else fused_form(module) for module in optional)
        v_norm = FusedNorm(None, 0.0, k_norm.eps) if spec.v_norm and k_norm else None
        heads = spec.head_dim, spec.n_kv_heads, spec.rope, spec.scale or spec.head_dim**-0.5
        return FusedAttention(q, k, v, out, q_norm, k_norm, v_norm, *heads, spec.output_gate)

    def new_cache(self, dtype: CacheDtype) -> KVCache | None:
        return None if self.spec.shares_kv else KVCache(self.spec.head_groups(self.tp_group), self.spec.head_dim, dtype)

    def splits(self) -> Splits:
        return attention_splits(self.spec.n_heads, self.spec.n_kv_heads, out=self.out_name)

    def costs(self, context: int) -> PartCosts:
        spec, flops = self.spec, 0.0
        for heads, window, sinks in spec.head_groups(TensorParallelGroup()):
            flops += attention_flops(spec.q_dim, context, window and window + sinks) * len(heads) / spec.n_kv_heads
        # q, k, v and the output. A QK-norm keeps its inputs, and a window the edge of the block before.
        activations = (2 + (spec.qk_norm_eps is not None)) * (spec.q_dim + spec.kv_dim * (not spec.shares_kv))
        activations += 2 * spec.q_dim * spec.output_gate
        if spec.window is not None and context > spec.window:
            activations += spec.q_dim + 2 * spec.kv_dim
        return PartCosts(activations, flops, 3 * spec.n_heads * context * bool(self.dropout))  # weights, mask, product

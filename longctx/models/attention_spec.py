"""What one attention layer computes. The layer, its cache and the fused decoding step all read this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    n_heads: int
    n_kv_heads: int
    head_dim: int
    window: int | None = None  # the keys that a query sees, its own included; None is all
    rope_theta: float | None = None  # None is no RoPE
    qk_norm_eps: float | None = None  # of an RMSNorm on each query and key head, before RoPE; None is no norm
    scale: float | None = None  # of the scores; None is head_dim ** -0.5

    @property
    def q_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

"""What one attention layer computes. The layer, its cache and the fused decoding step all read this."""

from dataclasses import dataclass

from longctx.kernels.pages import HeadGroup
from longctx.models.splits import TensorParallelGroup


@dataclass(frozen=True)
class AttentionSpec:
    n_heads: int
    n_kv_heads: int
    head_dim: int
    window: int | None = None  # the keys that a query sees, its own included; None is all
    rope_theta: float | None = None  # None is no RoPE
    qk_norm_eps: float | None = None  # of an RMSNorm on each query and key head, before RoPE; None is no norm
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    sinks: int = 0  # a document's first keys, which are seen as well as the window
    full_heads: tuple[int, ...] = ()  # the KV heads to which the window does not apply
    output_gate: bool = False  # the query projection also gives a sigmoid gate for each feature of the output
    v_norm: bool = False  # an RMSNorm without a weight on each value head, with the QK-norm's eps
    k_eq_v: bool = False  # the key projection gives the values too
    shares_kv: bool = False  # it has queries only, and reads an earlier layer's keys and values

    @property
    def q_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def rope(self) -> tuple[float, int] | None:
        """Its key among a call's rotations."""
        return None if self.rope_theta is None else (self.rope_theta, self.head_dim)

    def head_groups(self, ranks: TensorParallelGroup) -> list[HeadGroup]:
        """Return this rank's KV heads, grouped by what they see."""
        first, heads = ranks.rank * self.n_kv_heads // ranks.size, range(max(self.n_kv_heads // ranks.size, 1))
        full = tuple(head for head in heads if self.window is None or first + head in self.full_heads)
        windowed = tuple(head for head in heads if head not in full)
        return [group for group in (HeadGroup(full), HeadGroup(windowed, self.window, self.sinks)) if group.heads]

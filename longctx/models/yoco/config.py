"""YOCO's settings, under the names of the authors' params.json."""

from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from longctx.models.config import ModelConfig
from longctx.models.layers import AttentionSpec


class YocoConfig(ModelConfig):
    RUNTIME_KEYS: ClassVar = ModelConfig.RUNTIME_KEYS | {"attend_top_k"}

    family: Literal["yoco"] = "yoco"
    hidden_dim: PositiveInt
    n_self_heads: PositiveInt
    n_attn_heads: PositiveInt
    n_attn_kv_heads: PositiveInt | None = None  # None is one for each query head
    sliding_window: PositiveInt | None = None  # None selects gated retention
    rope_theta: PositiveFloat = 10_000.0
    norm_eps: PositiveFloat = 1e-5

    # Ours, for recall far beyond the trained length. The defaults give the authors' model.
    cross_rope: bool = True  # False leaves the shared keys and the cross queries without positions
    cross_qk_norm: bool = False  # an RMS norm, without gains, on each head of those keys and queries
    scalable_softmax: bool = False  # cross queries grow with the log of their position, by a learned factor a head

    attend_top_k: PositiveInt | None = None  # the shared values that each head of a decoded token reads; None is all

    @property
    def self_head_dim(self) -> int:
        return self.dim // self.n_self_heads

    @property
    def cross_head_dim(self) -> int:
        return self.dim // self.n_attn_heads

    @property
    def window_spec(self) -> AttentionSpec:
        heads = self.n_self_heads
        return AttentionSpec(heads, heads, self.self_head_dim, self.sliding_window, self.rope_theta)

    @property
    def cross_spec(self) -> AttentionSpec:
        heads, kv_heads = self.n_attn_heads, self.n_attn_kv_heads or self.n_attn_heads
        theta, eps = self.rope_theta if self.cross_rope else None, self.norm_eps if self.cross_qk_norm else None
        return AttentionSpec(heads, kv_heads, self.cross_head_dim, rope_theta=theta, qk_norm_eps=eps)

    @property
    def ways_to_extend(self) -> str:
        if self.cross_rope:
            return super().ways_to_extend
        return "Its shared cache has no positions, so it may reach that far: `longctx eval needle` tells."

    @property
    def approximations(self) -> list[str]:
        return super().approximations + [f"attention to the top {self.attend_top_k} keys"] * bool(self.attend_top_k)

    @property
    def has_uniform_steps(self) -> bool:
        return self.attend_top_k is None

    def dense_counterpart(self) -> dict[str, Any]:
        shared = ("dim", "hidden_dim", "n_layers", "vocab_size", "max_position_embeddings", "tie_embeddings")
        heads = {"n_heads": self.n_attn_heads, "n_kv_heads": self.n_attn_kv_heads}
        return {"family": "llama", **heads, **{name: getattr(self, name) for name in shared}}

    @model_validator(mode="before")
    @classmethod
    def _no_rope_scaling(cls, values: dict[str, Any]) -> dict[str, Any]:
        if {"rope_method", "rope_factor"} & set(values):
            raise ValueError(
                "RoPE scaling is for Llama-style models. Extend a YOCO by training with a larger model.rope_theta."
            )
        return values

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.n_layers % 2:
            raise ValueError(
                f"model.n_layers={self.n_layers} is odd, and YOCO has two halves. Try {self.n_layers + 1}."
            )
        self._require_multiple("n_attn_heads", of="n_attn_kv_heads")
        for heads in ("n_self_heads", "n_attn_heads"):
            self._require_multiple("dim", of=heads)
            width = self.dim // getattr(self, heads)
            if width % 2 or width < 4:
                raise ValueError(
                    f"model.dim / model.{heads} gives heads of width {width}; rotary positions need an even width of "
                    "at least 4. Change one of the two."
                )
        return self

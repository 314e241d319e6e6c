"""YOCO's settings, under the names of the authors' params.json."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from longctx.config.settings import Settings
from longctx.errors import suggest
from longctx.models.config import MAX_LAYERS, ModelConfig
from longctx.models.layers import AttentionSpec
from longctx.system.imports import IMPORT_PATH

SELF_MIXERS = ("retention", "gated_delta_net", "mamba2")


class IndexerConfig(Settings):
    top_k: PositiveInt = 256  # the tokens that a query's cross layers see
    dim: Annotated[int, Field(ge=4, multiple_of=2)] = 32  # of a token's index key and query
    distillation: NonNegativeFloat = 0.1  # the weight of the indexer's loss


class YocoConfig(ModelConfig):
    RUNTIME_KEYS: ClassVar = ModelConfig.RUNTIME_KEYS | {"attend_top_k"}
    ADD_ONS: ClassVar = (".indexer.",)

    family: Literal["yoco"] = "yoco"
    hidden_dim: PositiveInt
    n_self_heads: PositiveInt
    n_attn_heads: PositiveInt
    n_attn_kv_heads: PositiveInt | None = None  # None is one for each query head
    self_mixer: str = "retention"  # one of SELF_MIXERS, or the import path of a Mixer
    sliding_window: PositiveInt | None = None  # with one, attention takes the place of retention
    self_loops: PositiveInt = 1  # the passes through the self-decoder, which share its weights
    rope_theta: PositiveFloat = 10_000.0
    norm_eps: PositiveFloat = 1e-5

    # Ours, for recall far beyond the trained length. The defaults give the authors' model.
    cross_rope: bool = True  # False leaves the shared keys and the cross queries without positions
    cross_qk_norm: bool = False  # an RMS norm, without gains, on each head of those keys and queries
    scalable_softmax: bool = False  # cross queries grow with the log of their position, by a learned factor a head
    indexer: IndexerConfig | None = None  # chooses the tokens that all cross layers see; None is every token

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
    def rotated_widths(self) -> set[int]:
        """The widths of the heads that have rotary positions."""
        cross = {self.cross_head_dim, self.indexer.dim} if self.indexer else {self.cross_head_dim}
        own = {self.self_head_dim} if self.self_mixer == "retention" else set()
        return own | cross if self.cross_rope else own

    @property
    def import_paths(self) -> dict[str, str]:
        own = {} if self.self_mixer in SELF_MIXERS else {"model.self_mixer": self.self_mixer}
        return super().import_paths | own

    @property
    def chooses_keys(self) -> bool:
        return self.indexer is not None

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
        return super().has_uniform_steps and self.attend_top_k is None and self.indexer is None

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
    def _self_decoder_is_known(self) -> Self:
        mixer = self.self_mixer
        if mixer not in SELF_MIXERS and not IMPORT_PATH.fullmatch(mixer):
            raise ValueError(
                f"Unknown model.self_mixer={mixer}. {suggest(mixer, SELF_MIXERS)} "
                "A class of your own is named by its import path, as in mine.Mixer."
            )
        if self.sliding_window and mixer != "retention":
            raise ValueError(
                f"model.sliding_window={self.sliding_window} and model.self_mixer={mixer} both choose the "
                "self-decoder's mixer. Set model.sliding_window=null."
            )
        if self.self_loops > (most := max(2 * MAX_LAYERS // self.n_layers, 1)):  # each pass has caches of its own
            raise ValueError(f"model.self_loops={self.self_loops} is too many for this depth. Use at most {most}.")
        return self

    @model_validator(mode="after")
    def _one_choice_of_keys(self) -> Self:
        others = [name for name in ("attend_top_k", "sparse_attention") if getattr(self, name)]
        if self.indexer and others:
            raise ValueError(
                f"model.indexer and model.{others[0]} both choose the keys that are read. "
                f"Drop model.{others[0]}, or set model.indexer=null."
            )
        return self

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

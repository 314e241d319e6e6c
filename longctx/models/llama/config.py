"""The settings of the Llama-style decoder."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longctx.cache import CacheDtype
from longctx.errors import ConfigError
from longctx.models.config import ModelConfig
from longctx.models.eviction.config import LEARNED, EvictionConfig
from longctx.models.eviction.learned import SCORER
from longctx.models.layers import AttentionSpec
from longctx.models.llama.beacon_config import BEACON, BeaconConfig, beacon_of
from longctx.models.llama.compression_config import FILL, CompressionConfig, eviction_in_force
from longctx.models.llama.part_configs import ExpertsConfig, MambaConfig, RecurrenceConfig
from longctx.models.llama.rope_config import RopeConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Beacons rotate every layer's keys alike as they move, and their embedding starts as a plain row of the table.
_WITHOUT_BEACONS = ("layers_without_rope", "window_rope_theta", "post_norms", "scale_embeddings")
_HfType = Literal[
    "llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3", "granite",
    "granitemoe", "granitemoehybrid", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text",
]  # fmt: skip
_EXTRA_PARTS = {
    "experts": "experts",
    "mamba": "Mamba-2 layers",
    "delta_net": "Gated DeltaNet layers",
    "n_shared_kv_layers": "layers that share keys and values",
    "per_layer_input_dim": "per-layer embeddings",
    "attention_output_gate": "gated attention",
    "v_norm": "a norm on the values",
    "full_head_dim": "heads of two widths",
    "full_n_kv_heads": "two numbers of KV heads",
    "full_k_eq_v": "keys that serve as values",
    "layer_scalars": "a scalar on each layer",
    "logit_softcap": "soft-capped logits",
}


class LlamaConfig(RopeConfig):
    ADD_ONS: ClassVar = (BEACON, FILL, SCORER)

    family: Literal["llama"] = "llama"
    hidden_dim: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None  # None is one for each query head
    head_dim: PositiveInt | None = None  # None is dim / n_heads
    norm_eps: PositiveFloat = 1e-5
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    first_window_layer: NonNegativeInt = 0  # the layers below it see everything, as Qwen2's do
    # None is all sliding. A linear layer is recurrent, and has the settings of `mamba` or of `delta_net`.
    layer_types: tuple[Literal["full_attention", "sliding_attention", "linear_attention"], ...] | None = None
    qk_norm: bool = False
    query_pre_attn_scalar: PositiveInt | None = None  # scores are divided by its root; None is head_dim
    activation: Literal["silu", "gelu_tanh"] = "silu"  # of the MLP's gate
    post_norms: bool = False  # a norm on the output of the attention and of the MLP too
    unit_offset_norms: bool = False  # norms multiply by 1 + weight
    scale_embeddings: bool = False  # by the root of dim
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0  # on the output of the attention and of the MLP
    attention_multiplier: PositiveFloat | None = None  # on the scores; None follows from query_pre_attn_scalar
    logits_scaling: PositiveFloat = 1.0  # divides the logits
    logit_softcap: PositiveFloat | None = None  # logits are cap * tanh(logits / cap)
    attention_output_gate: bool = False
    v_norm: bool = False  # beside the QK-norm, one without a weight on the values
    full_head_dim: PositiveInt | None = None  # of the layers without a window; None is head_dim
    full_n_kv_heads: PositiveInt | None = None  # likewise
    full_k_eq_v: bool = False  # in the layers without a window, the key projection gives the values too
    n_shared_kv_layers: NonNegativeInt = 0  # these last layers read the cache of the last earlier one of their type
    double_wide_mlp: bool = False  # in those layers
    per_layer_input_dim: PositiveInt | None = None  # of an embedding that each layer has for itself
    layer_scalars: bool = False  # a parameter on the output of each layer
    experts: ExpertsConfig | None = None
    mamba: MambaConfig | None = None
    delta_net: RecurrenceConfig | None = None
    # The type to export as, where several could hold the model.
    hf_model_type: _HfType | None = None

    beacon: BeaconConfig | None = None
    compression: CompressionConfig | None = None

    @property
    def resolved_cache_dtype(self) -> CacheDtype:
        return self.compression.cache_dtype if self.compression and self.cache_dtype == "auto" else self.cache_dtype

    @property
    def resolved_eviction(self) -> EvictionConfig | None:
        return eviction_in_force(self.eviction, self.compression)

    def obstacle_to(self, eviction: EvictionConfig) -> str:
        if eviction.method == LEARNED and not (self.compression and self.compression.keep):
            return "`learned` needs `longctx compress` to calibrate it. Run that, or set model.eviction.method=kvzip"
        obstacles = {
            "it has beacons": self.beacon,
            "its heads have windows from `compress`": self.compression and self.compression.full_heads,
            "some of its layers share keys and values": self.n_shared_kv_layers,
            "its RoPE frequencies follow a text's length": self.depends_on_call_length,
            "no layer of it keeps every token": all(
                window or layer in self.recurrent_layers for layer, window in enumerate(self.windows)
            ),
        }
        way_out = "Set model.eviction.keep=1" if eviction.method == LEARNED else "Set it to null"
        return next((f"{obstacle}. {way_out}" for obstacle, holds in obstacles.items() if holds), "")

    def check_trainable(self) -> None:
        if self.compression is not None:
            raise ConfigError(
                "A compressed model cannot be trained: its scorer, heads and fills were made for these weights. "
                "Train it with model.compression=null, and compress the result."
            )

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def resolved_head_dim(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def norm_offset(self) -> float:
        return float(self.unit_offset_norms)

    @property
    def windows(self) -> list[int | None]:
        return [
            self.sliding_window if kind == SLIDING and layer >= self.first_window_layer else None
            for layer, kind in enumerate(self.layer_types or [SLIDING] * self.n_layers)
        ]

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """One for each layer. With beacons, their window takes the place of a sliding one."""
        specs = [self._attention_spec(layer, window) for layer, window in enumerate(self.windows)]
        if (compression := self.compression) is None or compression.full_heads is None:
            return specs
        return [  # a sliding layer is left as it is
            spec if spec.window else replace(spec, window=compression.window, sinks=compression.sinks, full_heads=heads)
            for spec, heads in zip(specs, compression.full_heads, strict=True)
        ]

    def _attention_spec(self, layer: int, window: int | None) -> AttentionSpec:
        head_dim = (None if window else self.full_head_dim) or self.resolved_head_dim
        has_rope = (
            layer not in self.layers_without_rope and (self.layer_types or [FULL] * self.n_layers)[layer] != LINEAR
        )
        return AttentionSpec(
            self.n_heads,
            (None if window else self.full_n_kv_heads) or self.kv_heads,
            head_dim,
            window=None if self.beacon else window,
            rope_theta=self._theta_for(window) if has_rope else None,
            qk_norm_eps=self.norm_eps if self.qk_norm else None,
            scale=None if self.attention_scale == head_dim**-0.5 else self.attention_scale,
            output_gate=self.attention_output_gate,
            v_norm=self.v_norm,
            k_eq_v=self.full_k_eq_v and not window,
            shares_kv=layer >= self.first_shared_kv_layer,
        )

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.layer_types or ()) if kind == LINEAR]

    @property
    def first_predicted_layer(self) -> int:
        return (self.compression.split if self.compression else None) or self.n_layers

    @property
    def first_shared_kv_layer(self) -> int:
        return self.n_layers - self.n_shared_kv_layers

    @property
    def kv_sources(self) -> list[int]:
        """For each layer that shares keys and values, the layer that computes them."""
        windows, first = self.windows, self.first_shared_kv_layer
        last = {window: layer for layer, window in enumerate(windows[:first])}
        return [last[window] for window in windows[first:]]

    @property
    def extra_parts(self) -> list[str]:
        return [part for name, part in _EXTRA_PARTS.items() if getattr(self, name)]

    @property
    def aux_loss_coef(self) -> float:
        return self.experts.aux_loss_coef if self.experts else 0.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or (self.query_pre_attn_scalar or self.resolved_head_dim) ** -0.5

    @property
    def trained_length(self) -> int | None:
        beacon, positions = self.beacon, self.scaled_length
        if beacon is None or positions is None:
            return positions
        capacities = [beacon.capacity(ratio, positions) for ratio in beacon.ratios]
        return max(min(capacities) if beacon.headroom is None else max(capacities), 1)

    def after_training_at(self, length: int) -> dict[str, Any]:
        """The ratios that beacons adapt to start from max_position_embeddings, so with beacons it stays."""
        return {} if self.beacon else super().after_training_at(length)

    @property
    def depends_on_call_length(self) -> bool:
        return self.rope_method in ("dynamic", "longrope") and not self.beacon  # whose frequencies change by the window

    @property
    def approximations(self) -> list[str]:
        compressed = self.compression.approximations(fills=not self.depends_on_call_length) if self.compression else []
        return super().approximations + compressed + ["beacons"] * bool(self.beacon and any(self.beacon.ratios))

    @property
    def has_uniform_steps(self) -> bool:
        return super().has_uniform_steps and not (self.beacon or self.experts)

    @property
    def preferred_hf_type(self) -> str | None:
        return self.hf_model_type

    @property
    def can_speculate(self) -> bool:
        return super().can_speculate and self.beacon is None

    @property
    def adapts_to_prompt(self) -> bool:
        return self.depends_on_call_length or (self.beacon is not None and self.beacon.headroom is not None)

    def in_place_of(self, before: ModelConfig) -> Self:
        old, new = beacon_of(before), self.beacon
        if old is None or new is None or all(getattr(old, name) == getattr(new, name) for name in old.FORM):
            return self
        return self.replace(beacon=new.replace(trained_ratios=()))

    def starting_values(self) -> dict[str, tuple[str, slice]]:
        if self.beacon is None:
            return {}
        biased = {"q": self.qkv_bias, "k": self.qkv_bias, "v": self.qkv_bias, "o": self.out_bias}
        names = [f"{x}_proj.{kind}" for x in self.beacon.param for kind in ("weight", "bias")[: 1 + biased[x]]]
        owners = [f"model.layers.{layer}.self_attn." for layer in range(self.n_layers)]
        starts = {owner + BEACON + name: (owner + name, slice(None)) for owner in owners for name in names}
        token = next(iter(self.eos_token_ids), None) if self.beacon.embed_init == "eos" else self.bos_token_id
        if token is not None:
            starts["model.beacon_embed_tokens.weight"] = "model.embed_tokens.weight", slice(token, token + 1)
        return starts

    @property
    def ways_to_extend(self) -> str:
        if self.beacon:
            return "To extend it, compress more: raise model.beacon.ratio, or set model.beacon.ratio_mix=adapt-1024."
        return (
            "To extend it, set model.rope_method (linear, dynamic, yarn, llama3) and model.rope_factor, "
            "or raise model.rope_theta, and best train on at that length."
        )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.compression is not None:
            self.compression.check_fits(self.n_layers, self.kv_heads)
            if self.compression.split and self.device_map != "none":
                raise ValueError("model.device_map cannot spread filled layers. Use --world-size.")
            if self.beacon is not None:
                raise ValueError("model.beacon and model.compression both change the cache. Set one of them to null.")
        if self.attention_multiplier and self.query_pre_attn_scalar:
            raise ValueError("model.attention_multiplier and model.query_pre_attn_scalar both set one scale. Drop one.")
        self._require_multiple("n_heads", of="n_kv_heads")
        if self.head_dim is None:
            self._require_multiple("dim", of="n_heads")
        if self.resolved_head_dim % 2 or self.resolved_head_dim < 4:
            raise ValueError(
                f"Heads of width {self.resolved_head_dim} cannot rotate. Set an even model.head_dim of 4 or more."
            )
        if self.layer_types is not None and len(self.layer_types) != self.n_layers:
            raise ValueError(
                f"model.layer_types has {len(self.layer_types)} entries for {self.n_layers} layers. Give one for each."
            )
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.extra_parts and (method := "beacon" if self.beacon else "compression" if self.compression else None):
            raise ValueError(f"model.{method} does not work on a model with {self.extra_parts[0]}. Set it to null.")
        if bool(self.mamba) + bool(self.delta_net) != bool(self.recurrent_layers):
            raise ValueError(
                f"Set one of model.mamba and model.delta_net if model.layer_types has {LINEAR}, and otherwise neither."
            )
        sources = set(self.windows[: max(self.first_shared_kv_layer, 0)])
        if self.n_shared_kv_layers and (self.recurrent_layers or sources != set(self.windows)):
            raise ValueError(
                f"model.n_shared_kv_layers={self.n_shared_kv_layers} needs an earlier layer of each type, and no "
                "recurrent one. Lower it."
            )
        if self.experts and set(range(self.n_layers)) <= set(self.experts.dense_layers):
            raise ValueError("model.experts.dense_layers names every layer. Set model.experts=null.")
        if self.v_norm and not self.qk_norm:
            raise ValueError("model.v_norm goes with the QK-norm. Set model.qk_norm=true.")
        self._require_multiple("n_heads", of="full_n_kv_heads")
        return self

    @model_validator(mode="after")
    def _rope_settings_agree(self) -> Self:
        self._check_rope(self.resolved_head_dim, self.full_head_dim, has_windows=any(self.windows))
        return self

    @model_validator(mode="after")
    def _beacons_fit(self) -> Self:
        if self.beacon is None:
            return self
        if self.sparse_attention:
            raise ValueError("Beacons leave no distant keys for model.sparse_attention to skip. Set it to false.")
        misfits = [f"model.{name}" for name in _WITHOUT_BEACONS if getattr(self, name)]
        if misfits := misfits + ["model.rope_method=longrope"] * (self.rope_method == "longrope"):
            raise ValueError(
                f"Beacons do not work on this {self.hf_model_type or self.family} model, which has "
                f"{', '.join(misfits)}. They work on Llama, Mistral, Qwen2, Qwen3, Granite, and Phi without LongRoPE."
            )
        if any(self.windows):
            warnings.warn(
                "With beacons, model.sliding_window is not applied: their window takes its place.", stacklevel=1
            )
        return self

"""Granite: Llama with four multipliers. Granite 4.0 has the type of the hybrids, even where it has only attention."""

import math
from dataclasses import replace
from typing import Any

from longctx.models.keys import read_fields, write_fields
from longctx.models.llama.architectures.base import (
    TABLE,
    Fields,
    expert_keys,
    hf_format,
    layer_key,
    layers_of,
    read_attention_bias,
    read_recurrent,
)
from longctx.models.llama.architectures.expert_fields import GRANITE_EXPERTS, read_experts, write_experts
from longctx.models.llama.architectures.llama import read_biases, write_biases
from longctx.models.llama.config import FULL, LINEAR, LlamaConfig

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_DEFAULTS = dict.fromkeys(_MULTIPLIERS, 1.0)
_MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID_DEFAULTS = _MOE_DEFAULTS | {"shared_intermediate_size": 1024, "mamba_expand": 2}
_MAMBA_FIELDS = {
    "n_heads": ("mamba_n_heads", 128),
    "n_key_heads": ("mamba_n_groups", 1),
    "key_dim": ("mamba_d_state", 256),
    "conv_size": ("mamba_d_conv", 4),
    "bias": ("mamba_proj_bias", False),
    "conv_bias": ("mamba_conv_bias", True),
}
_INFINITY = {"__float__": "Infinity"}  # as transformers writes it, since JSON has none
_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}  # as Granite's own configs name them, and as transformers has since

_MOE_KEYS = (
    layer_key("block_sparse_moe.router.layer", "mlp.router"),
    *expert_keys("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
_HYBRID_KEYS = (
    *(layer_key("shared_mlp.input_linear", f"{x}.gate_proj", f"{x}.up_proj") for x in ("mlp", "mlp.shared_expert")),
    *(layer_key("shared_mlp.output_linear", f"{x}.down_proj") for x in ("mlp", "mlp.shared_expert")),
)


def _read_multipliers(source: Fields) -> dict[str, Any]:
    return {name: source[name] for name in _MULTIPLIERS}


def _write_multipliers(config: LlamaConfig) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in _MULTIPLIERS}
    return values | {"attention_multiplier": config.attention_scale}


def _read_moe(source: Fields) -> dict[str, Any]:
    return _read_multipliers(source) | read_attention_bias(source) | read_experts(source, GRANITE_EXPERTS)


def _write_moe(config: LlamaConfig) -> dict[str, Any]:
    return _write_multipliers(config) | write_experts(config, GRANITE_EXPERTS) | {"attention_bias": config.qkv_bias}


def _read_mamba(source: Fields) -> dict[str, Any]:
    values, (low, high) = read_fields(source, _MAMBA_FIELDS), source.get("time_step_limit") or (0, math.inf)
    return values | {
        "value_dim": source["mamba_expand"] * source["hidden_size"] // max(values["n_heads"] or 1, 1),
        "min_time_step": low,
        "max_time_step": None if high in (math.inf, _INFINITY) else high,
    }


def _write_mamba(config: LlamaConfig) -> dict[str, Any]:
    if (mamba := config.mamba) is None:
        return {"mamba_n_heads": 1}  # no layer uses it, but transformers checks that it divides the width
    values = write_fields(mamba, _MAMBA_FIELDS)
    values |= {"mamba_d_head": mamba.value_dim, "mamba_expand": mamba.spec.value_width // config.dim}
    if mamba.min_time_step or mamba.max_time_step:
        values["time_step_limit"] = [mamba.min_time_step, mamba.max_time_step or _INFINITY]
    return values


def _read_hybrid(source: Fields) -> dict[str, Any]:
    kinds = source.get("layer_types") or source.get("layers_block_type") or [LINEAR for _ in layers_of(source)]
    values = (
        _read_multipliers(source) | read_attention_bias(source) | {"hidden_dim": source["shared_intermediate_size"]}
    )
    values |= read_recurrent([_LAYER_TYPES.get(kind, kind) for kind in kinds], "mamba", _read_mamba(source))
    if source["num_local_experts"]:
        values |= read_experts(source, GRANITE_EXPERTS, shared="plain")
    if source.get("position_embedding_type") != "rope":
        values["layers_without_rope"] = list(layers_of(source))
    return values


def _write_hybrid(config: LlamaConfig) -> dict[str, Any]:
    own = {
        "layer_types": ["mamba" if n in config.recurrent_layers else "attention" for n in range(config.n_layers)],
        "position_embedding_type": "nope" if config.layers_without_rope else "rope",
        "shared_intermediate_size": config.hidden_dim,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    }
    return own | _write_moe(config) | _write_mamba(config)


GRANITE = hf_format(
    "granite",
    "GraniteForCausalLM",
    defaults=_DEFAULTS,
    read=lambda source: read_biases(source) | _read_multipliers(source),
    write=lambda config: write_biases(config) | _write_multipliers(config),
)
GRANITE_MOE = hf_format(
    "granitemoe",
    "GraniteMoeForCausalLM",
    defaults=_MOE_DEFAULTS,
    read=_read_moe,
    write=_write_moe,
    table=replace(TABLE, keys=_MOE_KEYS),
    needs="experts",
)
GRANITE_HYBRID = hf_format(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    defaults=_HYBRID_DEFAULTS,
    read=_read_hybrid,
    write=_write_hybrid,
    table=replace(TABLE, keys=_MOE_KEYS + _HYBRID_KEYS),
)

"""Granite: Llama with four multipliers. Granite 4.0 has the type of the hybrids, even where it has only attention."""

from dataclasses import replace
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.config import MAX_LAYERS
from longctx.models.keys import Key
from longctx.models.llama.architectures.base import TABLE, Fields, hf_format, read_attention_bias
from longctx.models.llama.architectures.llama import read_biases, write_biases
from longctx.models.llama.config import FULL, LlamaConfig

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_DEFAULTS = dict.fromkeys(_MULTIPLIERS, 1.0)
_HYBRID_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "shared_intermediate_size": 1024}
_ATTENTION = ("attention", FULL)  # as Granite's own configs name it, and as transformers has since
_SHARED, _MLP = "model.layers.{i}.shared_mlp.", "model.layers.{i}.mlp."
_HYBRID_KEYS = (
    Key(_SHARED + "input_linear", (_MLP + "gate_proj", _MLP + "up_proj")),
    Key(_SHARED + "output_linear", (_MLP + "down_proj",)),
)


def _read_multipliers(source: Fields) -> dict[str, Any]:
    return {name: source[name] for name in _MULTIPLIERS}


def _write_multipliers(config: LlamaConfig) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in _MULTIPLIERS}
    return values | {"attention_multiplier": config.attention_scale}


def _read_hybrid(source: Fields) -> dict[str, Any]:
    if experts := source["num_local_experts"]:
        raise CheckpointError(f"config.json has {experts} experts, and longctx runs granitemoehybrid without any.")
    kinds = source.get("layer_types") or source.get("layers_block_type") or ["mamba"]
    if others := set(kinds).difference(_ATTENTION):
        raise CheckpointError(
            f"config.json has {min(others)} layers, and longctx runs granitemoehybrid with attention layers only."
        )
    values = _read_multipliers(source) | read_attention_bias(source)
    if source.get("position_embedding_type") != "rope":
        values["layers_without_rope"] = list(range(min(source["num_hidden_layers"], MAX_LAYERS)))
    return values | {"hidden_dim": source["shared_intermediate_size"]}


def _write_hybrid(config: LlamaConfig) -> dict[str, Any]:
    return _write_multipliers(config) | {
        "attention_bias": config.qkv_bias,
        "layer_types": ["attention"] * config.n_layers,
        "position_embedding_type": "nope" if config.layers_without_rope else "rope",
        "shared_intermediate_size": config.hidden_dim,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 1,  # no layer uses it, but transformers checks that it divides the width
    }


GRANITE = hf_format(
    "granite",
    "GraniteForCausalLM",
    defaults=_DEFAULTS,
    read=lambda source: read_biases(source) | _read_multipliers(source),
    write=lambda config: write_biases(config) | _write_multipliers(config),
)
GRANITE_HYBRID = hf_format(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    defaults=_HYBRID_DEFAULTS,
    read=_read_hybrid,
    write=_write_hybrid,
    table=replace(TABLE, keys=_HYBRID_KEYS),
)

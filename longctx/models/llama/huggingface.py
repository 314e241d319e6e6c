"""Llama, Mistral and Qwen2 as transformers stores them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.keys import HfFormat, KeyTable, read_fields, write_fields
from longctx.models.llama.beacon_config import BEACON, BeaconConfig
from longctx.models.llama.config import LlamaConfig

_TABLE = KeyTable(optional_prefix="model.", ignored=(".rotary_emb.inv_freq",))

_FIELDS = {
    "vocab_size": ("vocab_size", 32000),
    "dim": ("hidden_size", 4096),
    "hidden_dim": ("intermediate_size", 11008),
    "n_layers": ("num_hidden_layers", 32),
    "n_heads": ("num_attention_heads", 32),
    "n_kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
# Where a type's defaults differ from those above.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
}
_ROPE_FIELDS = {
    "linear": {"factor": "rope_factor"},
    "dynamic": {"factor": "rope_factor"},
    "yarn": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_original_length",
        "beta_fast": "rope_beta_fast",
        "beta_slow": "rope_beta_slow",
        "truncate": "rope_truncate",
        "attention_factor": "rope_attention_factor",
    },
    "llama3": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_original_length",
        "low_freq_factor": "rope_low_freq_factor",
        "high_freq_factor": "rope_high_freq_factor",
    },
}


def _read(source: Mapping[str, Any]) -> dict[str, Any]:
    model_type = source["model_type"]
    source = _DEFAULTS[model_type] | dict(source)
    if source.get("hidden_act", "silu") not in ("silu", "swish"):
        raise CheckpointError(f"config.json has hidden_act={source['hidden_act']}, and longctx supports only silu.")
    values = read_fields(source, _FIELDS) | _read_rope(source) | {"family": "llama", "hf_model_type": model_type}
    values |= _read_beacon(source)
    if model_type == "llama":
        bias = source.get("attention_bias", False)
        return values | {"qkv_bias": bias, "out_bias": bias, "mlp_bias": source.get("mlp_bias", False)}
    if model_type == "mistral":
        return values | {"sliding_window": source["sliding_window"]}
    return values | {"qkv_bias": True} | _read_qwen2_window(source)


def _read_beacon(source: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the Activation Beacon authors add to a config."""
    given = {
        name.removeprefix(BEACON): value
        for name, value in source.items()
        if name.startswith(BEACON) and value is not None
    }
    if not given:
        return {}
    # Their code has its own YaRN, which reads the factor and nothing else.
    own_yarn = "beta_fast" not in (source.get("rope_scaling") or source.get("rope_parameters") or {})
    defaults = {
        "stride": 1024,
        "param": [],
        "trained_ratios": given.get("ratio", BeaconConfig().ratio),
        "authors_yarn": own_yarn,
    }
    beacon = defaults | given
    if beacon["stride"] == beacon.get("window", 1024):  # so that it follows an override of the window
        beacon["stride"] = None
    yarn = beacon["authors_yarn"] and _read_rope(source).get("rope_method") == "yarn"
    return {"beacon": beacon} | ({"rope_original_length": None} if yarn else {})


def _write_beacon(beacon: BeaconConfig | None) -> dict[str, Any]:
    if beacon is None:
        return {}
    warnings.warn(
        "transformers has no class for beacons, and will load the base model alone. "
        "The folder holds them too, as the Activation Beacon authors' code stores them.",
        stacklevel=1,
    )
    return {BEACON + name: value for name, value in (beacon.to_dict() | {"stride": beacon.step}).items()}


def _read_qwen2_window(source: Mapping[str, Any]) -> dict[str, Any]:
    if not source.get("use_sliding_window") or source["sliding_window"] is None:
        return {}
    first, kinds = source["max_window_layers"], source.get("layer_types")
    if kinds is not None:
        first = kinds.count("full_attention")
        if set(kinds[first:]) - {"sliding_attention"}:
            raise CheckpointError(
                "config.json's layer_types mixes windows and full attention; full layers must be first."
            )
    return {"sliding_window": source["sliding_window"], "first_window_layer": first}


def _read_rope(source: Mapping[str, Any]) -> dict[str, Any]:
    """Read `rope_theta` with `rope_scaling`, or their successor `rope_parameters`."""
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", source.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError("config.json has a partial_rotary_factor, and longctx rotates whole heads only.")
    values = {"rope_theta": rope.get("rope_theta") or source.get("rope_theta") or 10_000.0}
    method = rope.get("rope_type") or rope.get("type") or "default"
    if method == "default":
        return values
    if method not in _ROPE_FIELDS:
        raise CheckpointError(f"config.json has RoPE scaling {method!r}; longctx supports {', '.join(_ROPE_FIELDS)}.")
    values["rope_method"] = method
    values |= {ours: rope[theirs] for theirs, ours in _ROPE_FIELDS[method].items() if rope.get(theirs) is not None}
    if "rope_factor" not in values:
        raise CheckpointError(f"config.json has RoPE scaling {method!r} without a factor. Add one there.")
    if method == "yarn" and "rope_attention_factor" not in values and rope.get("mscale") and rope.get("mscale_all_dim"):
        slope = 0.1 * math.log(values["rope_factor"])
        values["rope_attention_factor"] = (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
    return values


def _write_common(config: LlamaConfig) -> dict[str, Any]:
    values = write_fields(config, _FIELDS) | {
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.resolved_head_dim,
    }
    # The older spelling, which every version of transformers, and every other reader, understands.
    values |= {"hidden_act": "silu", "rope_theta": config.rope_theta, "rope_scaling": None}
    if config.rope_method in _ROPE_FIELDS:
        settings = dict(config) | {"rope_original_length": config.unscaled_length}
        fields = {theirs: settings[ours] for theirs, ours in _ROPE_FIELDS[config.rope_method].items()}
        values["rope_scaling"] = {"rope_type": config.rope_method} | {k: v for k, v in fields.items() if v is not None}
    return values | _write_beacon(config.beacon)


def _write_llama(config: LlamaConfig) -> dict[str, Any]:
    return _write_common(config) | {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}


def _write_mistral(config: LlamaConfig) -> dict[str, Any]:
    return _write_common(config) | {"sliding_window": config.sliding_window}


def _write_qwen2(config: LlamaConfig) -> dict[str, Any]:
    return _write_common(config) | {
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
        "max_window_layers": config.first_window_layer,
    }


def _not_llama(config: LlamaConfig) -> str | None:
    if any(config.windows):
        return "it has no sliding window"
    return None if config.qkv_bias == config.out_bias else "its attention has all biases or none"


def _not_mistral(config: LlamaConfig) -> str | None:
    if config.qkv_bias or config.out_bias or config.mlp_bias:
        return "it has no biases"
    return None if set(config.windows) == {config.sliding_window} else "its window is in every layer"


def _not_qwen2(config: LlamaConfig) -> str | None:
    return (
        None if config.qkv_bias and not config.out_bias and not config.mlp_bias else "it has biases on q, k and v only"
    )


HF_FORMATS = (
    HfFormat("llama", "LlamaForCausalLM", _TABLE, _read, _write_llama, _not_llama),
    HfFormat("mistral", "MistralForCausalLM", _TABLE, _read, _write_mistral, _not_mistral),
    HfFormat("qwen2", "Qwen2ForCausalLM", _TABLE, _read, _write_qwen2, _not_qwen2, imposes_tokenizer=True),
)

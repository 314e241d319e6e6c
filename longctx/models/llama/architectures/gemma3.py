"""Gemma 3: windowed and full layers with a RoPE base each, four norms of 1 + w a layer, GeGLU and scaled embeddings."""

from dataclasses import replace
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.llama.architectures.base import (
    HF_ACTIVATIONS,
    TABLE,
    Fields,
    hf_format,
    layers_of,
    multimodal,
    read_attention_bias,
    read_windows,
    write_windows,
)
from longctx.models.llama.architectures.rope_fields import ORIGINAL_LENGTH, rope_parameters
from longctx.models.llama.config import FULL, SLIDING, LlamaConfig

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}
_ALWAYS = dict.fromkeys(("qk_norm", "post_norms", "unit_offset_norms", "scale_embeddings"), True)


def _standardize(source: Fields) -> Fields:
    """Leave the full layers' RoPE where Llama has it, and the windowed layers' base under its older name."""
    by_type = source.get("rope_parameters") or {}
    full, sliding = (by_type.get(FULL) or {}) | (source.get("rope_scaling") or {}), by_type.get(SLIDING) or {}
    if (method := rope_parameters({"rope_parameters": sliding})["rope_type"]) != "default":
        raise CheckpointError(f"config.json has {method} RoPE scaling in {SLIDING}, and longctx scales only {FULL}.")
    return dict(source) | {
        "hidden_act": source["hidden_activation"],
        "rope_parameters": None,
        # transformers looks for these two beside the settings of each type of layer, and so never finds them.
        "rope_scaling": full | {"truncate": None},
        ORIGINAL_LENGTH: None,
        "rope_local_base_freq": sliding.get("rope_theta", source["rope_local_base_freq"]),
    }


def _read(source: Fields) -> dict[str, Any]:
    layers, pattern = layers_of(source), source["sliding_window_pattern"]
    layer_types = source.get("layer_types") or [SLIDING if (layer + 1) % pattern else FULL for layer in layers]
    own = {
        "window_rope_theta": source["rope_local_base_freq"],
        "query_pre_attn_scalar": source["query_pre_attn_scalar"],
    }
    if (rope := rope_parameters(source))["rope_type"] == "linear":  # Gemma 3 states its final length
        own["rope_included_factor"] = rope["factor"]
    return _ALWAYS | read_attention_bias(source) | read_windows(source["sliding_window"], layer_types) | own


def _write(config: LlamaConfig) -> dict[str, Any]:
    final = {"max_position_embeddings": config.scaled_length, ORIGINAL_LENGTH: None}
    return write_windows(config) | {
        **(final if config.rope_method == "linear" else {}),
        "sliding_window": config.sliding_window or _DEFAULTS["sliding_window"],  # it builds that mask in any case
        "hidden_activation": HF_ACTIVATIONS[config.activation],
        "attention_bias": config.qkv_bias,
        "query_pre_attn_scalar": config.query_pre_attn_scalar or config.resolved_head_dim,
        "rope_local_base_freq": config.window_rope_theta or config.rope_theta,
    }


_TABLE = replace(
    TABLE,
    renamed_prefixes=(("language_model.", ""), ("model.language_model.", "model.")),
    unused_parts=("vision_tower", "multi_modal_projector"),
)
GEMMA3_TEXT = hf_format(
    "gemma3_text",
    "Gemma3ForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    write=_write,
    standardize=_standardize,
    table=_TABLE,
)
GEMMA3 = multimodal(GEMMA3_TEXT, "gemma3", "Gemma3ForConditionalGeneration")

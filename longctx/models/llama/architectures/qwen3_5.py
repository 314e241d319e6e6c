"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others. On text, its RoPE is the usual one."""

from dataclasses import replace
from typing import Any

from longctx.models.keys import KeyTable, read_fields, write_fields
from longctx.models.llama.architectures.base import (
    TABLE,
    Fields,
    hf_format,
    layers_of,
    multimodal,
    read_attention_bias,
    read_recurrent,
)
from longctx.models.llama.architectures.expert_fields import QWEN_EXPERTS, read_experts, write_experts
from longctx.models.llama.architectures.qwen import MOE_TABLE
from longctx.models.llama.config import FULL, LINEAR, LlamaConfig

_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_DELTA_NET_FIELDS = {
    "n_heads": ("linear_num_value_heads", 32),
    "n_key_heads": ("linear_num_key_heads", 16),
    "key_dim": ("linear_key_head_dim", 128),
    "value_dim": ("linear_value_head_dim", 128),
    "conv_size": ("linear_conv_kernel_dim", 4),
}
_ALWAYS = dict.fromkeys(("qk_norm", "unit_offset_norms", "attention_output_gate"), True)


def _read(source: Fields) -> dict[str, Any]:
    interval = max(source["full_attention_interval"], 1)
    kinds = source.get("layer_types") or [LINEAR if (layer + 1) % interval else FULL for layer in layers_of(source)]
    recurrent = read_recurrent(kinds, "delta_net", read_fields(source, _DELTA_NET_FIELDS))
    return _ALWAYS | read_attention_bias(source) | recurrent


def _write(config: LlamaConfig) -> dict[str, Any]:
    return (write_fields(config.delta_net, _DELTA_NET_FIELDS) if config.delta_net else {}) | {
        "attention_bias": config.qkv_bias,
        "partial_rotary_factor": config.partial_rotary_factor,
        "layer_types": [LINEAR if layer in config.recurrent_layers else FULL for layer in range(config.n_layers)],
    }


def _read_moe(source: Fields) -> dict[str, Any]:
    experts = read_experts(source, QWEN_EXPERTS, shared="gated")
    return _read(source) | experts | {"hidden_dim": source["shared_expert_intermediate_size"]}


def _write_moe(config: LlamaConfig) -> dict[str, Any]:
    return _write(config) | write_experts(config, QWEN_EXPERTS) | {"shared_expert_intermediate_size": config.hidden_dim}


def _inside_a_larger_model(table: KeyTable) -> KeyTable:
    """`mtp` is a layer that drafts further tokens."""
    return replace(table, renamed_prefixes=(("model.language_model.", "model."),), unused_parts=("visual", "mtp"))


QWEN3_5_TEXT = hf_format(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    write=_write,
    table=_inside_a_larger_model(TABLE),
    needs="attention_output_gate",
)
QWEN3_5_MOE_TEXT = hf_format(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    defaults=_MOE_DEFAULTS,
    read=_read_moe,
    write=_write_moe,
    table=_inside_a_larger_model(MOE_TABLE),
    needs="experts",
)
QWEN3_5 = multimodal(QWEN3_5_TEXT, "qwen3_5", "Qwen3_5ForConditionalGeneration")
QWEN3_5_MOE = multimodal(QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")

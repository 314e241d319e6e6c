"""Qwen2 has biases on queries, keys and values. Qwen3 has a QK-norm, and heads of their own width."""

from dataclasses import replace
from typing import Any

from longctx.models.llama.architectures.base import (
    TABLE,
    Fields,
    expert_keys,
    hf_format,
    layer_key,
    layers_of,
    read_attention_bias,
    read_windows,
    write_windows,
)
from longctx.models.llama.architectures.expert_fields import QWEN_EXPERTS, read_experts, write_experts
from longctx.models.llama.config import LlamaConfig

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
}
MOE_TABLE = replace(
    TABLE,
    keys=(layer_key("mlp.gate", "mlp.router"), *expert_keys("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    experts_apart=True,
)


def _read_windows(source: Fields) -> dict[str, Any]:
    if not source.get("use_sliding_window") or source["sliding_window"] is None:
        return {}
    if source.get("layer_types") is None:
        return {"sliding_window": source["sliding_window"], "first_window_layer": source["max_window_layers"]}
    return read_windows(source["sliding_window"], source["layer_types"])


def _write_windows(config: LlamaConfig) -> dict[str, Any]:
    older = {"use_sliding_window": config.sliding_window is not None, "max_window_layers": config.first_window_layer}
    return write_windows(config) | older


def _read_moe(source: Fields) -> dict[str, Any]:
    values = read_attention_bias(source) | {"qk_norm": True}
    values["sliding_window"] = source["sliding_window"] if source.get("use_sliding_window") else None
    source = dict(source) | {"num_experts": source.get("num_local_experts", source["num_experts"])}
    step, listed = max(source["decoder_sparse_step"], 1), source.get("mlp_only_layers") or ()
    dense = [layer for layer in layers_of(source) if layer in listed or (layer + 1) % step]
    if not source["num_experts"] or len(dense) == source["num_hidden_layers"]:
        return values
    return values | read_experts(
        source, QWEN_EXPERTS, normalize=source.get("norm_topk_prob", False), dense_layers=dense
    )


def _write_moe(config: LlamaConfig) -> dict[str, Any]:
    assert config.experts is not None
    return write_experts(config, QWEN_EXPERTS) | {
        "attention_bias": config.qkv_bias,
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
        "norm_topk_prob": config.experts.normalize,
        "mlp_only_layers": list(config.experts.dense_layers),
    }


QWEN2 = hf_format(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults=_DEFAULTS,
    read=lambda source: _read_windows(source) | {"qkv_bias": True},
    write=_write_windows,
    imposes_tokenizer=True,
)
QWEN3 = hf_format(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults=_DEFAULTS | {"head_dim": 128},
    read=lambda source: _read_windows(source) | read_attention_bias(source) | {"qk_norm": True},
    write=lambda config: _write_windows(config) | {"attention_bias": config.qkv_bias},
)
QWEN3_MOE = hf_format(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults=_MOE_DEFAULTS,
    read=_read_moe,
    write=_write_moe,
    table=MOE_TABLE,
    needs="experts",
)

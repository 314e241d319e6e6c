"""Qwen2 has biases on queries, keys and values. Qwen3 has a QK-norm, and heads of their own width."""

from typing import Any

from longctx.models.llama.architectures.base import Fields, hf_format, read_attention_bias, read_windows, write_windows
from longctx.models.llama.config import LlamaConfig

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _read_windows(source: Fields) -> dict[str, Any]:
    if not source.get("use_sliding_window") or source["sliding_window"] is None:
        return {}
    if source.get("layer_types") is None:
        return {"sliding_window": source["sliding_window"], "first_window_layer": source["max_window_layers"]}
    return read_windows(source["sliding_window"], source["layer_types"])


def _write_windows(config: LlamaConfig) -> dict[str, Any]:
    older = {"use_sliding_window": config.sliding_window is not None, "max_window_layers": config.first_window_layer}
    return write_windows(config) | older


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

"""Mistral has a window in every layer, and Ministral in those that `layer_types` names."""

from typing import Any

from longctx.models.llama.architectures.base import Fields, hf_format, read_windows, write_windows
from longctx.models.llama.config import LlamaConfig

_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def _read(source: Fields) -> dict[str, Any]:
    """transformers reads a `mistral` that has `layer_types` as a `ministral`."""
    if source.get("layer_types") is None:
        return {"sliding_window": source["sliding_window"]}
    return read_windows(source["sliding_window"], source["layer_types"])


def _write_mistral(config: LlamaConfig) -> dict[str, Any]:
    return {"sliding_window": config.sliding_window}


MISTRAL = hf_format("mistral", "MistralForCausalLM", defaults=_DEFAULTS, read=_read, write=_write_mistral)
MINISTRAL = hf_format("ministral", "MinistralForCausalLM", defaults=_DEFAULTS, read=_read, write=write_windows)

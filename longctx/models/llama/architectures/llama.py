"""Llama: full attention in every layer, and biases if the config asks for them."""

from typing import Any

from longctx.models.llama.architectures.base import Fields, hf_format, read_attention_bias
from longctx.models.llama.config import LlamaConfig


def read_biases(source: Fields) -> dict[str, Any]:
    return read_attention_bias(source) | {"mlp_bias": source.get("mlp_bias", False)}


def write_biases(config: LlamaConfig) -> dict[str, Any]:
    return {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}


LLAMA = hf_format("llama", "LlamaForCausalLM", defaults={}, read=read_biases, write=write_biases)

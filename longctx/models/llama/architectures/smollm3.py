"""SmolLM3: Llama with no RoPE in some layers, which may have a window instead."""

from typing import Any

from longctx.models.llama.architectures.base import Fields, hf_format, layers_of, read_windows, write_windows
from longctx.models.llama.architectures.llama import read_biases, write_biases
from longctx.models.llama.config import FULL, SLIDING, LlamaConfig

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_theta": 2_000_000.0,
    "no_rope_layer_interval": 4,
}


def _read(source: Fields) -> dict[str, Any]:
    layers = layers_of(source)
    # Despite its name, `no_rope_layers` is 1 where a layer has RoPE.
    has_rope = source.get("no_rope_layers") or [(layer + 1) % source["no_rope_layer_interval"] for layer in layers]
    without_rope = [layer for layer in layers if not has_rope[layer]]
    windowed = without_rope if source.get("use_sliding_window") else []
    layer_types = source.get("layer_types") or [SLIDING if layer in windowed else FULL for layer in layers]
    windows = read_windows(source.get("sliding_window"), layer_types)
    return read_biases(source) | windows | {"layers_without_rope": without_rope}


def _write(config: LlamaConfig) -> dict[str, Any]:
    own = {
        "use_sliding_window": any(config.windows),
        "no_rope_layers": [int(layer not in config.layers_without_rope) for layer in range(config.n_layers)],
    }
    return write_biases(config) | write_windows(config) | own


SMOLLM3 = hf_format("smollm3", "SmolLM3ForCausalLM", defaults=_DEFAULTS, read=_read, write=_write)

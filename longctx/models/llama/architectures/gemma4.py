"""Gemma 4: its full layers have wider heads, its last layers share earlier caches, and each layer has an embedding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.keys import Key, read_fields, write_fields
from longctx.models.llama.architectures.base import (
    HF_ACTIVATIONS,
    TABLE,
    Fields,
    expert_keys,
    hf_format,
    layer_key,
    layers_of,
    multimodal,
    read_attention_bias,
    read_windows,
    write_windows,
)
from longctx.models.llama.architectures.expert_fields import GEMMA_EXPERTS, read_experts, write_experts
from longctx.models.llama.architectures.rope_fields import rope_parameters
from longctx.models.llama.config import FULL, SLIDING, LlamaConfig

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_FIELDS = {
    "n_shared_kv_layers": ("num_kv_shared_layers", 0),
    "double_wide_mlp": ("use_double_wide_mlp", False),
    "full_k_eq_v": ("attention_k_eq_v", False),
}
_ALWAYS = dict.fromkeys(("qk_norm", "v_norm", "post_norms", "scale_embeddings", "layer_scalars"), True)
_WINDOW_PATTERN = 6
_KEYS = (
    Key("model.embed_tokens_per_layer", ("model.per_layer.embed_tokens",)),
    Key("model.per_layer_model_projection", ("model.per_layer.projection",)),
    Key("model.per_layer_projection_norm", ("model.per_layer.norm",)),
    layer_key("per_layer_input_gate", "layer_input.gate_proj"),
    layer_key("per_layer_projection", "layer_input.down_proj"),
    # The rest is for a model with experts.
    *(layer_key(f"mlp.{name}_proj", f"mlp.shared_expert.{name}_proj") for name in ("gate", "up", "down")),
    *expert_keys("experts.gate_up_proj", "experts.down_proj"),
    layer_key("router.proj", "mlp.router"),
    layer_key("router.scale", "mlp.router_norm.weight", of_tensors=True),
    layer_key("router.per_expert_scale", "mlp.per_expert_scale", of_tensors=True),
    layer_key("pre_feedforward_layernorm", "mlp.pre_shared_norm"),
    layer_key("post_feedforward_layernorm_1", "mlp.post_shared_norm"),
    layer_key("pre_feedforward_layernorm_2", "mlp.pre_experts_norm"),
    layer_key("post_feedforward_layernorm_2", "mlp.post_experts_norm"),
)


def _standardize(source: Fields) -> Fields:
    """Leave the full layers' RoPE where Llama has it, and put what only Gemma 4 has under `own`."""
    by_type = source.get("rope_parameters") or _ROPE
    full, sliding = (rope_parameters({"rope_parameters": by_type.get(kind)}) for kind in (FULL, SLIDING))
    if sliding["rope_type"] != "default" or full["rope_type"] not in ("default", "proportional"):
        raise CheckpointError("config.json has RoPE scaling that longctx does not support for Gemma 4.")
    proportional = full if full["rope_type"] == "proportional" else {}
    factor = proportional.get("factor", 1)
    kinds = source.get("layer_types") or [SLIDING if (n + 1) % _WINDOW_PATTERN else FULL for n in layers_of(source)]
    kinds = [*kinds[:-1], FULL]  # whatever the config says
    own = {
        "window_rope_theta": sliding.get("rope_theta", _ROPE[SLIDING]["rope_theta"]),
        "rope_proportion": proportional.get("partial_rotary_factor", 1),
        "logit_softcap": source.get("final_logit_softcapping"),
        "rope_included_factor": None if factor == 1 else factor,
    }
    return dict(source) | {
        "own": own | _read_full_heads(source, kinds),
        "hidden_act": source["hidden_activation"],
        "layer_types": kinds,
        "rope_theta": full.get("rope_theta", _ROPE[FULL]["rope_theta"]),
        "rope_scaling": None if factor == 1 else {"rope_type": "linear", "factor": factor},
        "use_bidirectional_attention": source.get("use_bidirectional_attention") == "all",  # else only in images
        **dict.fromkeys(("rope_parameters", "per_layer_config", "final_logit_softcapping")),
    }


def _read_full_heads(source: Fields, kinds: list[str]) -> dict[str, Any]:
    if "per_layer_config" not in source:
        heads = source.get("num_global_key_value_heads") if source.get("attention_k_eq_v") else None
        return {"full_head_dim": source["global_head_dim"], "full_n_kv_heads": heads}
    by_layer = {int(layer): fields for layer, fields in (source["per_layer_config"] or {}).items() if fields}
    full = by_layer.get(len(kinds) - 1, {})
    alike = all(by_layer.get(layer, {}) == (full if kind == FULL else {}) for layer, kind in enumerate(kinds))
    if not alike or full.keys() - {"head_dim", "num_key_value_heads"}:
        raise CheckpointError(
            "config.json's per_layer_config differs from Gemma 4's. longctx supports one head_dim and one "
            f"num_key_value_heads there, for all layers of {FULL}."
        )
    return {"full_head_dim": full.get("head_dim"), "full_n_kv_heads": full.get("num_key_value_heads")}


def _read(source: Fields) -> dict[str, Any]:
    width = source["hidden_size_per_layer_input"] or None
    if width and source["vocab_size_per_layer_input"] != source["vocab_size"]:
        raise CheckpointError("config.json's vocab_size_per_layer_input is not its vocab_size, and longctx needs that.")
    values = _ALWAYS | source["own"] | read_fields(source, _FIELDS) | read_attention_bias(source)
    values |= read_windows(source["sliding_window"], source["layer_types"])
    values |= read_experts(source, GEMMA_EXPERTS, shared="normed") if source.get("enable_moe_block") else {}
    return values | {"attention_multiplier": 1.0, "per_layer_input_dim": width}


def _write(config: LlamaConfig) -> dict[str, Any]:
    full = {"rope_type": "proportional", "rope_theta": config.rope_theta}
    full |= {"partial_rotary_factor": config.rope_proportion}
    full |= {"factor": config.rope_factor} if config.rope_method == "linear" else {}
    sliding = {"rope_type": "default", "rope_theta": config.window_rope_theta or config.rope_theta}
    return (
        write_windows(config)
        | write_fields(config, _FIELDS)
        | write_experts(config, GEMMA_EXPERTS)
        | {
            "sliding_window": config.sliding_window or _DEFAULTS["sliding_window"],
            "hidden_activation": HF_ACTIVATIONS[config.activation],
            "attention_bias": config.qkv_bias,
            "max_position_embeddings": config.scaled_length,
            "rope_parameters": {FULL: full, SLIDING: sliding},
            "global_head_dim": config.full_head_dim or config.resolved_head_dim,
            "num_global_key_value_heads": config.full_n_kv_heads,
            "final_logit_softcapping": config.logit_softcap,
            "vocab_size_per_layer_input": config.vocab_size,
            "hidden_size_per_layer_input": config.per_layer_input_dim or 0,
            "enable_moe_block": config.experts is not None,
        }
    )


def _unused_modules(config: LlamaConfig) -> Iterator[str]:
    """The published files have these for the layers that share keys and values too."""
    for layer in range(config.first_shared_kv_layer, config.n_layers):
        yield from (f"model.layers.{layer}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm"))


_TABLE = replace(
    TABLE,
    keys=_KEYS,
    renamed_prefixes=(("model.language_model.", "model."),),
    unused_parts=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
)
_TEXT = hf_format(
    "gemma4_text",
    "Gemma4ForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    write=_write,
    standardize=_standardize,
    table=_TABLE,
    needs="v_norm",
)
GEMMA4_TEXT = replace(_TEXT, unused_modules=_unused_modules)
GEMMA4 = multimodal(GEMMA4_TEXT, "gemma4", "Gemma4ForConditionalGeneration")

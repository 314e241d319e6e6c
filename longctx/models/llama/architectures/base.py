"""What the configs of all Llama-style types share, and how a type's own fields make an `HfFormat`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from longctx.errors import CheckpointError, LongctxError
from longctx.models.config import MAX_LAYERS
from longctx.models.keys import HfFormat, Key, KeyTable, read_fields, write_fields
from longctx.models.llama.architectures.beacon_fields import read_beacon, write_beacon
from longctx.models.llama.architectures.rope_fields import ORIGINAL_LENGTH, read_rope, write_scaling
from longctx.models.llama.config import FULL, LINEAR, SLIDING, LlamaConfig

Fields = Mapping[str, Any]

TABLE = KeyTable(optional_prefix="model.", ignored=(".rotary_emb.inv_freq",))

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
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
HF_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}
# The settings that only some types can express.
_OPTIONAL = (
    *("qkv_bias", "out_bias", "mlp_bias", "qk_norm", "post_norms", "unit_offset_norms", "scale_embeddings"),
    *("partial_rotary_factor", "layers_without_rope", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    *("mamba", "delta_net", "n_shared_kv_layers", "per_layer_input_dim", "attention_output_gate", "v_norm"),
    *("double_wide_mlp", "layer_scalars", "logit_softcap", "rope_proportion", "recurrent_layers"),
)


def hf_format(
    model_type: str,
    architecture: str,
    *,
    defaults: Fields,
    read: Callable[[Fields], dict[str, Any]],
    write: Callable[[LlamaConfig], dict[str, Any]],
    standardize: Callable[[Fields], Fields] = dict,
    table: KeyTable = TABLE,
    imposes_tokenizer: bool = False,
    needs: str | None = None,
) -> HfFormat:
    """Describe one type of transformers. It can hold a model if writing and reading the config loses nothing.

    Args:
        model_type, architecture: the type's name in `config.json`, and its class.
        defaults: transformers' values for the fields that a config leaves out, where they are not Llama's.
        read, write: between the fields that only this type has and our settings.
        standardize: respells the shared fields as Llama has them.
        table, imposes_tokenizer: as in `HfFormat`.
        needs: a setting without which no model is of this type. `write` may count on it.
    """
    defaults = dict(_FIELDS.values()) | dict(defaults)

    def read_config(source: Fields) -> dict[str, Any]:
        source = standardize(defaults | dict(source))
        values = {"family": "llama", "hf_model_type": model_type} | _read_shared(source) | read(source)
        if values.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in defaults:
            raise CheckpointError(f"config.json has a partial_rotary_factor, and {model_type} rotates whole heads.")
        return values

    def write_config(config: LlamaConfig) -> dict[str, Any]:
        shared, own = _write_shared(config), write(config)
        replaced = ("rope_theta", "rope_scaling") if "rope_parameters" in own else ()
        return {name: value for name, value in shared.items() if name not in replaced} | own

    def unsupported_reason(config: LlamaConfig) -> str | None:
        if config.compression is not None:
            return "it has nothing that `compress` adds (model.compression=null exports the source model)"
        if needs and not getattr(config, needs):
            return f"it needs model.{needs}"
        config = config.model_copy(update={"beacon": None})
        try:
            held = LlamaConfig.parse(read_config(write_config(config)))
        except LongctxError:
            return (
                f"it cannot have model.rope_method={config.rope_method}" if config.rope_method else "it has other sizes"
            )
        wanted, kept = _optional_parts(config), _optional_parts(held)
        return next((f"it differs in {part}" for part in wanted if wanted[part] != kept[part]), None)

    return HfFormat(model_type, architecture, table, read_config, write_config, unsupported_reason, imposes_tokenizer)


def multimodal(text: HfFormat, model_type: str, architecture: str) -> HfFormat:
    """Describe a type that has a decoder of the `text` type inside. It is only read."""

    def read_config(source: Fields) -> dict[str, Any]:
        tied = {name: bool(source[name]) for name in ("tie_word_embeddings",) if name in source}
        return text.read_config((source.get("text_config") or {}) | tied)

    return replace(
        text,
        model_type=model_type,
        architecture=architecture,
        read_config=read_config,
        unsupported_reason=lambda config: "it has a vision tower",
        is_only_read=True,
    )


def layer_key(foreign: str, *native: str, of_tensors: bool = False) -> Key:
    """Return the key of a module that every layer may have."""
    layer = "model.layers.{i}."
    return Key(layer + foreign, tuple(layer + name for name in native), of_tensors=of_tensors)


def expert_keys(gate_up: str, down: str) -> tuple[Key, ...]:
    """Return the keys of the two stacks of a layer's experts, from the names of their tensors."""
    stacks = {gate_up: "mlp.experts.gate_up_proj.weight", down: "mlp.experts.down_proj.weight"}
    return tuple(layer_key(foreign, native, of_tensors=True) for foreign, native in stacks.items())


def layers_of(source: Fields) -> range:
    return range(min(source["num_hidden_layers"], MAX_LAYERS))


def read_recurrent(layer_types: Sequence[str], name: str, settings: Fields) -> dict[str, Any]:
    """The settings for layers of the linear type among full ones."""
    if unknown := set(layer_types) - {FULL, LINEAR}:
        raise CheckpointError(f"config.json's layer_types has {min(unknown)}; its type has {FULL} and {LINEAR}.")
    return {"layer_types": layer_types, name: settings} if LINEAR in layer_types else {}


def read_windows(window: int | None, layer_types: Sequence[str]) -> dict[str, Any]:
    """The settings for a window in the layers of the sliding type."""
    if unknown := set(layer_types) - {FULL, SLIDING}:
        raise CheckpointError(f"config.json's layer_types has {min(unknown)}; longctx supports {FULL} and {SLIDING}.")
    if window is None:
        return {}
    first = layer_types.count(FULL)
    if FULL not in layer_types[first:]:
        return {"sliding_window": window, "first_window_layer": first}
    return {"sliding_window": window, "layer_types": layer_types}


def write_windows(config: LlamaConfig) -> dict[str, Any]:
    return {
        "sliding_window": config.sliding_window,
        "layer_types": [FULL if window is None else SLIDING for window in config.windows],
    }


def read_attention_bias(source: Fields) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), source.get("attention_bias", False))


def _read_shared(source: Fields) -> dict[str, Any]:
    if (activation := source.get("hidden_act", "silu")) not in _ACTIVATIONS:
        raise CheckpointError(f"config.json has hidden_act={activation}; longctx supports {', '.join(_ACTIVATIONS)}.")
    if not source.get("is_causal", True) or source.get("use_bidirectional_attention"):
        raise CheckpointError("config.json asks for bidirectional attention, and longctx has causal models only.")
    for name in ("per_layer_config", "final_logit_softcapping", "attn_logit_softcapping"):
        if source.get(name):
            raise CheckpointError(f"config.json has {name}={source[name]}, which longctx does not support.")
    for name in ("attention_dropout", "resid_pdrop"):
        if source.get(name):
            warnings.warn(
                f"config.json has {name}={source[name]}, but this model trains without dropout.", stacklevel=1
            )
    layers = source["num_hidden_layers"]
    if source.get("layer_types") is not None and len(source["layer_types"]) != layers:
        raise CheckpointError(f"config.json has {len(source['layer_types'])} layer_types for {layers} layers.")
    values = read_fields(source, _FIELDS) | read_rope(source) | {"activation": _ACTIVATIONS[activation]}
    return values | read_beacon(source)


def _write_shared(config: LlamaConfig) -> dict[str, Any]:
    own = {
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.resolved_head_dim,
        "hidden_act": HF_ACTIVATIONS[config.activation],
        # The older spelling, which every version of transformers, and every other reader, understands.
        "rope_theta": config.rope_theta,
        "rope_scaling": write_scaling(config),
    }
    # These methods state the unscaled length apart, and vLLM stops at this one. Beacon's authors read it as unscaled.
    if config.rope_method in ("yarn", "llama3") and config.beacon is None:
        own["max_position_embeddings"] = config.scaled_length
    if config.rope_method == "linear":  # publishers differ in whether their length includes the factor
        own[ORIGINAL_LENGTH] = round(config.unscaled_length / (config.rope_included_factor or 1))
    return write_fields(config, _FIELDS) | own | write_beacon(config.beacon)


def _optional_parts(config: LlamaConfig) -> dict[str, Any]:
    scaling, specs = write_scaling(config), config.attention_specs
    return {f"model.{name}": getattr(config, name) for name in _OPTIONAL} | {
        "the layers' windows": config.windows,
        "the layers' RoPE bases": [spec.rope_theta for spec in specs],
        "RoPE scaling": scaling,
        "the scale of attention": [spec.scale for spec in specs],
        "the layers' heads": [(spec.n_kv_heads, spec.head_dim, spec.k_eq_v) for spec in specs],
        "model.experts": config.experts and config.experts.replace(aux_loss_coef=0),
    }

"""GPT-2 and OPT as transformers stores them."""

from collections.abc import Mapping
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.gpt.config import GptConfig
from longctx.models.keys import HfFormat, Key, KeyTable, read_fields, write_fields

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu": "relu"}

_GPT2_FIELDS = {
    "vocab_size": ("vocab_size", 50257),
    "dim": ("n_embd", 768),
    "n_layers": ("n_layer", 12),
    "n_heads": ("n_head", 12),
    "hidden_dim": ("n_inner", None),
    "max_position_embeddings": ("n_positions", 1024),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_GPT2_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_H, _L = "transformer.h.{i}", "layers.{i}"
_GPT2_TABLE = KeyTable(
    (
        Key("transformer.wte", ("embed_tokens",)),
        Key("transformer.wpe", ("embed_positions",)),
        Key(f"{_H}.ln_1", (f"{_L}.self_attn_layer_norm",)),
        Key(f"{_H}.attn.c_attn", tuple(f"{_L}.self_attn.{x}_proj" for x in "qkv"), transposed=True),
        Key(f"{_H}.attn.c_proj", (f"{_L}.self_attn.out_proj",), transposed=True),
        Key(f"{_H}.ln_2", (f"{_L}.final_layer_norm",)),
        Key(f"{_H}.mlp.c_fc", (f"{_L}.fc1",), transposed=True),
        Key(f"{_H}.mlp.c_proj", (f"{_L}.fc2",), transposed=True),
        Key("transformer.ln_f", ("final_layer_norm",)),
    ),
    optional_prefix="transformer.",
    ignored=(".attn.bias", ".attn.masked_bias"),
)

_OPT_FIELDS = {
    "vocab_size": ("vocab_size", 50272),
    "dim": ("hidden_size", 768),
    "n_layers": ("num_hidden_layers", 12),
    "n_heads": ("num_attention_heads", 12),
    "hidden_dim": ("ffn_dim", 3072),
    "embed_dim": ("word_embed_proj_dim", None),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "norm_first": ("do_layer_norm_before", True),
    "dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.0),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_OPT_FIXED = {"enable_bias": True, "layer_norm_elementwise_affine": True, "_remove_final_layer_norm": False}
_OPT_MODULES = (
    *("embed_tokens", "embed_positions", "project_in", "project_out", "final_layer_norm"),
    *(f"{_L}.self_attn.{x}_proj" for x in ("q", "k", "v", "out")),
    *(f"{_L}.{name}" for name in ("self_attn_layer_norm", "final_layer_norm", "fc1", "fc2")),
)
_OPT_TABLE = KeyTable(tuple(Key(f"model.decoder.{name}", (name,)) for name in _OPT_MODULES), optional_prefix="model.")


def _read_common(source: Mapping[str, Any], fixed: Mapping[str, bool], default_activation: str) -> dict[str, Any]:
    for name, value in fixed.items():
        if source.get(name, value) != value:
            raise CheckpointError(f"config.json has {name}={source[name]}, and longctx supports only {value}.")
    activation = source.get("activation_function", default_activation)
    if activation not in _ACTIVATIONS:
        supported = ", ".join(_ACTIVATIONS)
        raise CheckpointError(f"config.json has activation_function={activation}; longctx supports {supported}.")
    return {"family": "gpt", "activation": _ACTIVATIONS[activation]}


def _write_common(config: GptConfig) -> dict[str, Any]:
    return {"activation_function": next(name for name, ours in _ACTIVATIONS.items() if ours == config.nonlinearity)}


def _read_gpt2(source: Mapping[str, Any]) -> dict[str, Any]:
    return read_fields(source, _GPT2_FIELDS) | _read_common(source, _GPT2_FIXED, "gelu_new")


def _write_gpt2(config: GptConfig) -> dict[str, Any]:
    resolved = {"layer_norm_epsilon": config.eps, "embd_pdrop": config.dropout}
    return write_fields(config, _GPT2_FIELDS) | _write_common(config) | resolved


def _not_gpt2(config: GptConfig) -> str | None:
    if config.variant != "gpt2":
        return f"its positions start at 0, and those of model.variant={config.variant} at {config.first_position}"
    return None if config.norm_first and config.word_dim == config.dim else "it has no post-norm or embed_dim"


def _read_opt(source: Mapping[str, Any]) -> dict[str, Any]:
    return read_fields(source, _OPT_FIELDS) | _read_common(source, _OPT_FIXED, "relu") | {"variant": "opt"}


def _write_opt(config: GptConfig) -> dict[str, Any]:
    resolved = {"ffn_dim": config.mlp_dim, "word_embed_proj_dim": config.word_dim}
    return write_fields(config, _OPT_FIELDS) | _write_common(config) | resolved


def _not_opt(config: GptConfig) -> str | None:
    return None if config.variant == "opt" and config.eps == 1e-5 else "it needs model.variant=opt and norm_eps=1e-5"


HF_FORMATS = (
    HfFormat("gpt2", "GPT2LMHeadModel", _GPT2_TABLE, _read_gpt2, _write_gpt2, _not_gpt2),
    HfFormat("opt", "OPTForCausalLM", _OPT_TABLE, _read_opt, _write_opt, _not_opt),
)

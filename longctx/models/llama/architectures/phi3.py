"""Phi-3 and Phi-4-mini: fused projections, RoPE on a part of each head, and LongRoPE."""

from dataclasses import replace
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.keys import Key
from longctx.models.llama.architectures.base import TABLE, Fields, hf_format
from longctx.models.llama.architectures.rope_fields import ORIGINAL_LENGTH, rope_parameters
from longctx.models.llama.config import LlamaConfig

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    ORIGINAL_LENGTH: 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
}
_ATTENTION, _MLP = "model.layers.{i}.self_attn.", "model.layers.{i}.mlp."
_FUSED = (
    Key(_ATTENTION + "qkv_proj", (_ATTENTION + "q_proj", _ATTENTION + "k_proj", _ATTENTION + "v_proj")),
    Key(_MLP + "gate_up_proj", (_MLP + "gate_proj", _MLP + "up_proj")),
)


def _standardize(source: Fields) -> Fields:
    rope = rope_parameters(source)
    if rope["rope_type"] in ("su", "yarn"):  # what the first releases called it
        rope["rope_type"] = "longrope"
    if rope["rope_type"] not in ("default", "longrope"):
        raise CheckpointError(f"config.json has RoPE scaling {rope['rope_type']!r}, and phi3 has longrope only.")
    return dict(source) | {"rope_scaling": rope}


def _write(config: LlamaConfig) -> dict[str, Any]:
    return {
        "sliding_window": config.sliding_window,
        "partial_rotary_factor": config.partial_rotary_factor,
        ORIGINAL_LENGTH: config.unscaled_length,
    }


PHI3 = hf_format(
    "phi3",
    "Phi3ForCausalLM",
    defaults=_DEFAULTS,
    read=lambda source: {"sliding_window": source["sliding_window"]},
    write=_write,
    standardize=_standardize,
    table=replace(TABLE, keys=_FUSED),
)

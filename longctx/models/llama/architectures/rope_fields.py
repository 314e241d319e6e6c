"""RoPE's base and scaling in a config of transformers."""

import math
from collections.abc import Mapping
from typing import Any

from longctx.errors import CheckpointError
from longctx.models.llama.config import LlamaConfig

ORIGINAL_LENGTH = "original_max_position_embeddings"
_LLAMA_2_LENGTH = 4096
_SCALING_FIELDS = {
    "linear": {"factor": "rope_factor"},
    "dynamic": {"factor": "rope_factor"},
    "yarn": {
        "factor": "rope_factor",
        ORIGINAL_LENGTH: "rope_original_length",
        "beta_fast": "rope_beta_fast",
        "beta_slow": "rope_beta_slow",
        "truncate": "rope_truncate",
        "attention_factor": "rope_attention_factor",
    },
    "llama3": {
        "factor": "rope_factor",
        ORIGINAL_LENGTH: "rope_original_length",
        "low_freq_factor": "rope_low_freq_factor",
        "high_freq_factor": "rope_high_freq_factor",
    },
    "longrope": {
        "factor": "rope_factor",
        ORIGINAL_LENGTH: "rope_original_length",
        "short_factor": "rope_short_factor",
        "long_factor": "rope_long_factor",
        "attention_factor": "rope_attention_factor",
    },
}


def rope_parameters(source: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_scaling`, or its successor `rope_parameters`, with the method always under `rope_type`."""
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    return dict(rope) | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def read_rope(source: Mapping[str, Any]) -> dict[str, Any]:
    rope = rope_parameters(source)
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise CheckpointError(f"config.json has RoPE settings for {nested[0]} alone, which its type does not read.")
    values = {
        "rope_theta": rope.get("rope_theta") or source.get("rope_theta") or 10_000.0,
        "partial_rotary_factor": rope.get("partial_rotary_factor") or source.get("partial_rotary_factor") or 1.0,
    }
    if (method := rope["rope_type"]) == "default":
        return values
    if method not in _SCALING_FIELDS:
        raise CheckpointError(
            f"config.json has RoPE scaling {method!r}; longctx supports {', '.join(_SCALING_FIELDS)}."
        )
    rope[ORIGINAL_LENGTH] = source.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH)  # the outer one wins
    if rope.get("factor") is None:
        if method not in ("yarn", "longrope"):
            raise CheckpointError(f"config.json has RoPE scaling {method!r} without a factor. Add one there.")
        length = source["max_position_embeddings"]
        rope["factor"] = max(length / (rope[ORIGINAL_LENGTH] or length), 1.0)
    values["rope_method"] = method
    values |= {ours: rope[theirs] for theirs, ours in _SCALING_FIELDS[method].items() if rope.get(theirs) is not None}
    if method == "linear":
        values["rope_included_factor"] = _included_factor(source["max_position_embeddings"], rope)
    if method == "yarn" and "rope_attention_factor" not in values and rope.get("mscale") and rope.get("mscale_all_dim"):
        slope = 0.1 * math.log(values["rope_factor"])
        values["rope_attention_factor"] = (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
    return values


def _included_factor(length: int, rope: Mapping[str, Any]) -> float | None:
    """Return how much of a linear factor the stated length includes.

    Vicuna states the length before scaling, as transformers defines it. DeepSeek Coder and LLaMA-2-7B-32K state the
    final one, which shows in its being Llama 2's length times the factor.
    """
    original = rope[ORIGINAL_LENGTH] or (_LLAMA_2_LENGTH if length == _LLAMA_2_LENGTH * rope["factor"] else length)
    return length / original if length > original else None


def write_scaling(config: LlamaConfig) -> dict[str, Any] | None:
    if config.rope_method not in _SCALING_FIELDS:
        return None
    settings = config.to_dict() | {"rope_original_length": config.unscaled_length}
    fields = {theirs: settings[ours] for theirs, ours in _SCALING_FIELDS[config.rope_method].items()}
    return {"rope_type": config.rope_method} | {name: value for name, value in fields.items() if value is not None}

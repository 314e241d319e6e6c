"""Rotary frequencies, and the four ways of stretching them beyond the trained length."""

import math

import torch
from torch import Tensor

from longctx.models.llama.config import LlamaConfig


def rotary_frequencies(config: LlamaConfig, length: int, theta: float | None = None) -> tuple[Tensor, float]:
    """Radians a token for each pair of features, in fp64, and the factor on cos and sin.

    Only the dynamic method looks at `length`, the length that the sequence reaches in this call.
    """
    width, theta, factor = config.resolved_head_dim, theta or config.rope_theta, config.rope_factor
    if config.rope_method == "dynamic" and length > config.unscaled_length:
        theta *= (factor * length / config.unscaled_length - factor + 1) ** (width / (width - 2))
    frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)

    # The other methods slow each frequency by `factor`, wholly or in part.
    match config.rope_method:
        case "linear":
            return frequencies / factor, 1.0
        case "yarn":
            magnitude = config.rope_attention_factor or 1 + 0.1 * math.log(factor)
            return frequencies.lerp(frequencies / factor, _yarn_share(config)), magnitude
        case "llama3":
            rotations = frequencies * config.unscaled_length / (2 * math.pi)
            low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
            return frequencies.lerp(frequencies / factor, ((high - rotations) / (high - low)).clamp(0, 1)), 1.0
    return frequencies, 1.0


def _yarn_share(config: LlamaConfig) -> Tensor:
    """0 for pairs that turn more than beta_fast times in the trained length, rising to 1 below beta_slow turns."""
    pairs = config.resolved_head_dim // 2

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(config.unscaled_length / (2 * math.pi * times)) / math.log(config.rope_theta)

    first, last = pair_that_turns(config.rope_beta_fast), pair_that_turns(config.rope_beta_slow)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.resolved_head_dim - 1)
    return ((torch.arange(pairs, dtype=torch.float64) - first) / (last - first or 1e-3)).clamp(0, 1)

"""Rotary frequencies, and the ways of stretching them beyond the trained length."""

import math

import torch
from torch import Tensor

from longctx.models.llama.config import LlamaConfig


def rotary_frequencies(
    config: LlamaConfig, length: int, theta: float | None = None, head_dim: int | None = None
) -> tuple[Tensor, float]:
    """Radians a token for each pair of features, in fp64, and the factor on cos and sin.

    Only dynamic and longrope look at `length`, the length that the sequence reaches in this call. A `theta` other
    than `rope_theta` is not scaled.
    """
    width = config.rotary_dim(head_dim or config.resolved_head_dim)
    theta, factor = theta or config.rope_theta, config.rope_factor
    method = config.rope_method if theta == config.rope_theta else None
    turning = int(width * config.rope_proportion if theta == config.rope_theta else width) // 2
    if method == "dynamic" and length > config.unscaled_length:
        theta *= (factor * length / config.unscaled_length - factor + 1) ** (width / (width - 2))
    frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    frequencies[turning:] = 0

    # The other methods slow each frequency, wholly or in part.
    match method:
        case "longrope":
            divisors = config.rope_long_factor if length > config.unscaled_length else config.rope_short_factor
            magnitude = config.rope_attention_factor or math.sqrt(1 + math.log(factor, max(config.unscaled_length, 2)))
            return frequencies / frequencies.new_tensor(divisors), magnitude
        case "linear":
            return frequencies / factor, 1.0
        case "yarn":
            magnitude = config.rope_attention_factor or 1 + 0.1 * math.log(factor)
            return frequencies.lerp(frequencies / factor, _yarn_share(config, width)), magnitude
        case "llama3":
            rotations = frequencies * config.unscaled_length / (2 * math.pi)
            low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
            return frequencies.lerp(frequencies / factor, ((high - rotations) / (high - low)).clamp(0, 1)), 1.0
    return frequencies, 1.0


def _yarn_share(config: LlamaConfig, width: int) -> Tensor:
    """0 for pairs that turn more than beta_fast times in the trained length, rising to 1 below beta_slow turns."""
    pairs = width // 2

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(config.unscaled_length / (2 * math.pi * times)) / math.log(config.rope_theta)

    first, last = pair_that_turns(config.rope_beta_fast), pair_that_turns(config.rope_beta_slow)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((torch.arange(pairs, dtype=torch.float64) - first) / (last - first or 1e-3)).clamp(0, 1)

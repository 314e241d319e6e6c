"""The memory that `compress` takes."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from longctx.config.overrides import apply_overrides, parse_overrides
from longctx.config.settings import Settings
from longctx.models.base import LanguageModel
from longctx.models.llama import LlamaConfig
from longctx.planning.inference import inference_dtype, prefill_bytes
from longctx.planning.work import CUDA_RUNTIME_BYTES, cache_bytes, count_parameters

# On a CPU: Python, PyTorch with its optimizers, and Numba.
_RUNTIME_BYTES = {"cpu": 560 * 2**20, "cuda": CUDA_RUNTIME_BYTES}
# The shapes of the calibration, in tokens: the default length of a sample, the text after its prompt, and the
# questions after that; a sample that scores heads, with its scored part; one that fits or tries fills; and one that
# the scorer is fitted to.
_DEFAULT_LENGTH, CONTINUATION, _QUESTIONS = 4096, 192, 256
GATE_TOKENS, _GATE_TARGETS = 448, 112
FILL_TOKENS, SCORED_TOKENS = 1024, 2048
_PROSE_TEXTS = 8  # that are written at once
SPLIT_SHARES = [share / 30 for share in range(15, 27)]  # of the layers


class CompressionEffort(Settings):
    """The settings under `compress` that its memory depends on."""

    length: Annotated[int, Field(ge=256)] | None = None  # of the samples; None is the trained one, to 4,096
    samples: PositiveInt = 3  # for the search, and as many again that are held out
    scorer_tokens: PositiveInt = 16_384
    # With either of these, some heads get a window, and none evicts.
    full_heads: NonNegativeInt | Literal["all"] | None = None
    window: Annotated[int, Field(gt=0, le=2**20)] | None = None

    @classmethod
    def split_off(cls, overrides: Sequence[str]) -> tuple[Self, list[str]]:
        """Return the settings that `overrides` give under `compress`, and the other overrides."""
        parsed = parse_overrides(overrides)
        own = apply_overrides({"compress": {}}, (each for each in parsed if each.section == "compress"))
        others = [text for text, each in zip(overrides, parsed, strict=True) if each.section != "compress"]
        return cls.parse(own["compress"], "compress."), others

    @property
    def has_windows(self) -> bool:
        return self.full_heads is not None or self.window is not None

    def length_for(self, config: LlamaConfig) -> int:
        return self.length or min(config.trained_length or _DEFAULT_LENGTH, _DEFAULT_LENGTH)


def compression_memory(
    model: LanguageModel, weights: torch.dtype, effort: CompressionEffort, device: torch.device
) -> dict[str, int] | None:
    """Peak bytes by use, or None for a model that cannot be compressed."""
    config = model.config
    if not isinstance(config, LlamaConfig) or config.beacon or config.compression or config.extra_parts:
        return None
    length = effort.length_for(config)
    dtype, on_cpu, logits = inference_dtype(config, weights, device), device.type == "cpu", 4 * config.vocab
    widened = dtype.itemsize * (weights != dtype)  # for each entry of a matrix that is cast for a product
    text = min(CONTINUATION, length // 8)
    predictions = effort.samples * text * logits * on_cpu  # of one model, on one part of the data
    for_splits = 4 * effort.samples * min(text, FILL_TOKENS // 8) * logits * on_cpu  # on more and shorter samples

    # A second model, which on a CPU is in 8 bits, writes the prose. It then gives the scorer's features, in bf16.
    features = 2 * config.attention_specs[0].kv_dim * config.n_layers
    scoring = count_parameters(model) * (1.1 if on_cpu else weights.itemsize)
    scoring += features * max(_PROSE_TEXTS * length * (1.1 if on_cpu else dtype.itemsize), 2.5 * effort.scorer_tokens)
    # The backward pass through the gates keeps every cast matrix, and two attentions' outputs.
    gates = widened * count_parameters(model) + 5 * _GATE_TARGETS * logits
    gates += round(1.5 * GATE_TOKENS * sum(model.costs(GATE_TOKENS).activations)) * dtype.itemsize
    splits = {round(share * config.n_layers) for share in SPLIT_SHARES}
    outputs = [2 * config.attention_specs[0].kv_dim * (config.n_layers - split) for split in splits]
    fitting = 8 * config.dim * (len(outputs) * config.dim + sum(outputs) + 2 * max(outputs))  # sums in fp64
    reading = prefill_bytes(model, min(length, model.prefill_chunk_size), weights, dtype)
    predicting = widened * model.head.weight.numel() + 3 * (text + _QUESTIONS) * logits
    trying = cache_bytes(model, length, dtype) + reading + predicting + for_splits
    comparing = 5 * for_splits  # the other model's, both sides joined, and the terms of the KL divergence
    return {
        "weights": count_parameters(model) * weights.itemsize,
        "fills": 4 * config.dim * sum(outputs) * on_cpu,
        "predictions": 2 * predictions + for_splits,
        "scorer": round(scoring * (1 + on_cpu)),  # on a CPU, the allocator keeps that and as much again
        "largest_step": max(gates * effort.has_windows, fitting, trying, comparing),
        "runtime": _RUNTIME_BYTES[device.type],
    }

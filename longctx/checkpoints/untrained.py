"""A model with seeded random weights, as a checkpoint."""

from functools import partial

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import LazyTensor
from longctx.models.config import ModelConfig
from longctx.models.registry import initial_weight, meta_model
from longctx.system.hardware import DTYPES
from longctx.tokenizers import Tokenizer


def untrained(config: ModelConfig, seed: int, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """A checkpoint whose weights are drawn as they are read, so that it is never held whole."""
    model, dtype = meta_model(config), DTYPES.get(config.dtype, torch.float32)
    weights = {
        name: LazyTensor(tuple(parameter.shape), dtype, partial(initial_weight, model, name, seed))
        for name, parameter in model.named_parameters()
    }
    return Checkpoint(f"an untrained {config.family} model", config, weights, lambda: tokenizer)

"""AdamW and its learning rate."""

import math

import torch
from torch import nn

from longctx.config.schema import OptimConfig


def new_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.AdamW:
    """Matrices decay. Biases and the gains of norms do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def learning_rate(config: OptimConfig, step: int, max_steps: int) -> float:
    """The rate of the update that follows `step` finished ones. It has no state, so there is none to resume."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    done = min((step - config.warmup_steps) / max((config.decay_steps or max_steps) - config.warmup_steps, 1), 1)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "polynomial": (1 - done) ** config.power, "constant": 1}
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left[config.schedule])

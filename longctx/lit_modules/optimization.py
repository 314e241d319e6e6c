"""AdamW and its learning rate."""

import math
from collections import defaultdict

import torch
from torch import nn

from longctx.config.schema import OptimConfig


def new_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.AdamW:
    """Matrices decay. Biases and the gains of norms do not."""
    # A fused step cannot mix plain tensors and DTensors, or two meshes, so those get groups of their own.
    kinds: defaultdict[tuple[bool, object], list[nn.Parameter]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            kinds[parameter.ndim > 1, getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [
        {"params": members, "weight_decay": config.weight_decay * decays} for (decays, _), members in kinds.items()
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def learning_rate(config: OptimConfig, step: int, max_steps: float) -> float:
    """The rate of the update that follows `step` finished ones. It has no state, so there is none to resume."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    done = min((step - config.warmup_steps) / max((config.decay_steps or max_steps) - config.warmup_steps, 1), 1)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "polynomial": (1 - done) ** config.power, "constant": 1}
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left[config.schedule])

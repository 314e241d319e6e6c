"""The optimizer and its learning rate."""

import math
from collections import defaultdict

import torch
from torch import nn

from longctx.config.schema import OptimConfig
from longctx.lit_modules.muon import Muon
from longctx.models.base import LanguageModel

# A matrix with fewer rows or columns is a set of gates, which gain nothing from orthogonal updates.
_THINNEST_FOR_MUON = 32


def new_optimizer(model: LanguageModel, config: OptimConfig) -> torch.optim.Optimizer:
    """Matrices decay. Biases and the gains of norms do not."""
    matrices = hidden_matrices(model) if config.name == "muon" else set()
    # A fused step cannot mix plain tensors and DTensors, or two meshes, so those get groups of their own.
    kinds: defaultdict[tuple[bool, bool, object], list[nn.Parameter]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            kinds[parameter.ndim > 1, parameter in matrices, getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [
        {"params": members, "weight_decay": config.weight_decay * decays} | ({"muon": True} if muon else {})
        for (decays, muon, _), members in kinds.items()
    ]
    if config.name == "muon":
        return Muon(groups, lr=config.lr, momentum=config.momentum, betas=config.betas, eps=config.eps)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def hidden_matrices(model: LanguageModel) -> set[torch.Tensor]:
    """The weights that Muon is for: those of the linear layers, but for the head and thin gates."""
    weights = (module.weight for module in model.modules() if isinstance(module, nn.Linear))
    return {weight for weight in weights if min(weight.shape) >= _THINNEST_FOR_MUON} - {model.head.weight}


def learning_rate(config: OptimConfig, step: int, max_steps: float) -> float:
    """The rate of the update that follows `step` finished ones. It has no state, so there is none to resume."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    done = min((step - config.warmup_steps) / max((config.decay_steps or max_steps) - config.warmup_steps, 1), 1)
    left = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "polynomial": (1 - done) ** config.power,
        "constant": 1,
        "wsd": min((1 - done) / config.decay_share, 1),
    }
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left[config.schedule])

"""Between the stacked matrices of a layer's experts, and the three for each expert that Qwen's files have."""

import re
from collections import defaultdict
from functools import lru_cache, partial

import torch
from torch import Tensor

from longctx.checkpoints.weights import LazyTensor, Weights, check_weights
from longctx.config.arithmetic import ceil_div

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OF_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def stack_experts(weights: Weights, source: object) -> Weights:
    """Return the weights with each layer's experts in two stacks, [experts, outputs, inputs]."""
    stacked, apart = Weights(), defaultdict[tuple[str, str], Weights](dict)
    for name, lazy in weights.items():
        if match := _OF_ONE_EXPERT.fullmatch(name):
            apart[match[1], "down_proj" if match[3] == "down" else "gate_up_proj"][name] = lazy
        else:
            stacked[name] = lazy
    for (owner, stack), found in apart.items():
        first, count = next(iter(found.values())), ceil_div(len(found), len(_PARTS[stack]))
        names = _names(owner, stack, count)
        check_weights(found, dict.fromkeys(names, first.shape), source)
        shape = (count, len(_PARTS[stack]) * sum(first.shape[:1]), *first.shape[1:])
        stacked[f"{owner}.{stack}"] = LazyTensor(shape, first.dtype, partial(_join, [found[n] for n in names], shape))
    return stacked


def split_experts(weights: Weights) -> Weights:
    """Undo `stack_experts`."""
    read = lru_cache(maxsize=1)(lambda name: weights[name].read())

    def read_matrix(name: str, index: int, shape: tuple[int, ...]) -> Tensor:
        return read(name).reshape(-1, *shape)[index]

    apart = Weights()
    for name, lazy in weights.items():
        owner, _, stack = name.rpartition(".")
        if not (owner.endswith(".experts") and stack in _PARTS):
            apart[name] = lazy
            continue
        shape = (lazy.shape[1] // len(_PARTS[stack]), lazy.shape[2])
        for index, each in enumerate(_names(owner, stack, lazy.shape[0])):
            apart[each] = LazyTensor(shape, lazy.dtype, partial(read_matrix, name, index, shape))
    return apart


def _names(owner: str, stack: str, count: int) -> list[str]:
    return [f"{owner}.{expert}.{part}.weight" for expert in range(count) for part in _PARTS[stack]]


def _join(matrices: list[LazyTensor], shape: tuple[int, ...]) -> Tensor:
    return torch.stack([each.read() for each in matrices]).view(shape)

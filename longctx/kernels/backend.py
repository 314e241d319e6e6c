"""Which implementation of an operation runs."""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from longctx.errors import ConfigError

Backend = Literal["auto", "reference", "cpu"]
_Gradients = TypeVar("_Gradients")

# Above this many tokens a product is bound by arithmetic, not by memory, and PyTorch's is the faster one.
FEW_TOKENS = 16


def use_reference(backend: Backend, x: Tensor) -> bool:
    """Choose between the plain formula and the tuned path, whose PyTorch code runs on any device."""
    if backend == "cpu" and not x.is_cpu:
        raise ConfigError(f"model.backend=cpu cannot run on {x.device}. Use model.backend=auto.")
    return backend == "reference"


def decoding_kernels(x: Tensor) -> ModuleType | None:
    """The Numba kernels, if `x` [B, T, ...] is a few fp32 tokens on a CPU that need no gradient."""
    if torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cpu or x.dtype != torch.float32:
        return None
    tokens = x.shape[0] * x.shape[1] if x.ndim > 2 else x.shape[0]
    return _launchers() if 0 < tokens <= FEW_TOKENS and not torch.is_autocast_enabled("cpu") else None


@cache
def _launchers() -> ModuleType:
    from longctx.kernels.cpu import launch  # training never pays for importing Numba

    return launch


def without_autocast(backward: Callable[..., _Gradients]) -> Callable[..., _Gradients]:
    """For a backward pass that must keep its dtypes, even when it is started inside an autocast region."""

    @wraps(backward)
    def guarded(ctx: Any, *grads: Tensor) -> _Gradients:
        with torch.autocast(grads[0].device.type, enabled=False):
            return backward(ctx, *grads)

    return guarded


def accumulator_dtype(x: Tensor) -> torch.dtype:
    """fp32, or fp64 for fp64 input."""
    return torch.promote_types(x.dtype, torch.float32)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

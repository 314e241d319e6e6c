"""The dtypes in which kernels multiply and accumulate."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


def without_autocast(backward: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a backward pass that must keep its dtypes, even when it is started inside an autocast region."""

    @wraps(backward)
    def guarded(ctx: Any, *grads: Tensor) -> _Result:
        with torch.autocast(grads[0].device.type, enabled=False):
            return backward(ctx, *grads)

    return guarded


def accumulator_dtype(x: Tensor) -> torch.dtype:
    """fp32, or fp64 for fp64 input."""
    return torch.promote_types(x.dtype, torch.float32)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matmul."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

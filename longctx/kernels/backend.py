"""Which implementation of an operation runs."""

from typing import Literal

import torch
from torch import Tensor

from longctx.errors import ConfigError

Backend = Literal["auto", "reference", "cpu"]


def use_reference(backend: Backend, x: Tensor) -> bool:
    """Choose between the plain formula and the tuned path, whose PyTorch code runs on any device."""
    if backend == "cpu" and not x.is_cpu:
        raise ConfigError(f"model.backend=cpu cannot run on {x.device}. Use model.backend=auto.")
    return backend == "reference"


def use_numba(x: Tensor) -> bool:
    """Whether the tuned path may hand `x` to a Numba loop, which has no gradient and computes in fp32 on a CPU."""
    return (
        x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    )


def accumulator_dtype(x: Tensor) -> torch.dtype:
    """fp32, or fp64 for fp64 input."""
    return torch.promote_types(x.dtype, torch.float32)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

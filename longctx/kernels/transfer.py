"""Copies between the host and a GPU. Each blocking one waits for all the work that the GPU has queued."""

from functools import cache

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Queue the copy of a tensor from the host, without waiting for it."""
    return x.to(device, non_blocking=x.is_cpu and device.type == "cuda")  # mps may read `x` after it has been freed


def int32_like(x: Tensor, values: list[int] | list[tuple[int, int]]) -> Tensor:
    """Numbers from the host, on the device of `x`."""
    return to_device(torch.tensor(values, dtype=torch.int32), x.device)


def fp64_device(device: torch.device) -> torch.device:
    """Where to compute in fp64. Apple's GPU has none, and shares its memory with the host."""
    return torch.device("cpu") if device.type == "mps" else device


def to_fp64(x: Tensor) -> Tensor:
    return x.to(fp64_device(x.device)).double()


def constant_on(device: torch.device, x: Tensor) -> Tensor:
    """`to_device` for a short vector that recurs. It is copied once and kept, so a CUDA graph can read it."""
    return x if x.device == device else _kept(device, x.dtype, tuple(x.tolist()))


@cache
@torch.inference_mode(False)
def _kept(device: torch.device, dtype: torch.dtype, values: tuple[float, ...]) -> Tensor:
    return to_device(torch.tensor(values, dtype=dtype), device)


def to_host(*tensors: Tensor | None) -> list[Tensor | None]:
    """Fetch integer tensors of one shape in one copy. Those on the host already, and None, stay as they are."""
    remote = [x.long() for x in tensors if x is not None and not x.is_cpu]
    fetched = iter(torch.stack(remote).cpu() if remote else ())
    return [x if x is None or x.is_cpu else next(fetched) for x in tensors]

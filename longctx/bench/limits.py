"""What the machine can do at best, measured in the run that is compared with it."""

import time
from collections.abc import Callable

import torch

from longctx import kernels


def timed(work: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second: the best of several products."""
    size = 8192 if device.type == "cuda" else 2048
    a, out = torch.randn(size, size, device=device, dtype=dtype), torch.empty(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: torch.mm(a, a, out=out), device) for _ in range(10))


@torch.no_grad()
def read_rate(device: torch.device) -> float:
    """Bytes a second: the best of three ways to read a buffer far larger than any cache."""
    buffer = torch.ones(2**18, 1024, device=device)
    row = buffer[:1]
    ways = (buffer.sum, lambda: row @ buffer.T, lambda: kernels.linear(row, buffer))
    return buffer.nbytes / min(timed(way, device) for way in ways for _ in range(4))

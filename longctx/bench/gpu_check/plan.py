"""What is checked, and at which sizes. The tests run a small plan on a CPU, under Triton's interpreter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from longctx.kernels import Backend


class Skipped(Exception):
    """This machine lacks what a check needs."""


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # describes what is wrong, or gives ""


@dataclass(frozen=True)
class Plan:
    device: torch.device
    half: torch.dtype = torch.bfloat16
    backend: Backend = "triton"  # of the models
    # Each width, dtype and kind of length (1, a multiple of 16, any other) compiles anew, and that is most of the time.
    width: int = 128
    other_widths: tuple[int, ...] = (32, 64, 256)
    lengths: tuple[int, ...] = (1, 63, 64, 65, 500)
    heads: int = 24
    huge_elements: int = 9 * 2**28  # past 2^31, in three rows of 262,144 tokens
    train_steps: int = 20
    whole_runs: bool = True  # `torch.compile`, and the command line
    bench_lengths: tuple[int, ...] = (2048, 32768)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return torch.float32, self.half

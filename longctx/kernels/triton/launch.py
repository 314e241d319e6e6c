"""Launching a kernel in one of its stored configurations, or in the fastest of them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import triton
import triton.testing

from longctx.kernels.triton.tiles import Matrices

Configuration = Mapping[str, int]  # tile sizes, num_warps and num_stages

# Every kernel stores this many configurations. The first is its default.
CONFIGURATIONS = 3
ENOUGH_PROGRAMS = 1024  # several for each of a large GPU's processors


@dataclass(frozen=True)
class Kernel:
    """`triton.autotune` cannot be switched off for a call, nor made to run a chosen configuration for a check."""

    function: Any
    configurations: tuple[Configuration, ...]
    _fastest: dict[Hashable, int] = field(default_factory=dict)

    def launch(
        self,
        choice: int | None,
        programs: int | Callable[[Configuration], int],
        first: Matrices,
        *others: Any,
        **constants: int,
    ) -> None:
        """`choice` picks a configuration. None times them all, once for each rough size, and keeps the fastest."""

        def run(index: int) -> None:
            configuration = self.configurations[index]
            grid = (programs(configuration) if callable(programs) else programs,)
            try:
                # Without `maxnreg`, the assembler spills a few registers to fit more programs on a processor.
                self.function[grid](first, *others, **constants, **configuration, maxnreg=255, enable_fp_fusion=True)
            except triton.OutOfResources:  # only the default has to fit every card in every dtype
                if index == 0:
                    raise
                run(0)

        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(first.data):
            if choice is None:
                sizes = (x.data.numel().bit_length() for x in (first, *others) if isinstance(x, Matrices))
                key = (first.data.device, first.data.dtype, *sizes, *constants.values())
                if key not in self._fastest:  # no kernel writes what it reads, so repeating it does no harm
                    self._fastest[key] = min(range(CONFIGURATIONS), key=lambda index: _time(partial(run, index)))
                choice = self._fastest[key]
            run(choice)


def stored(*configurations: Configuration) -> Callable[[Any], Kernel]:
    assert len(configurations) == CONFIGURATIONS
    return partial(Kernel, configurations=configurations)


def _time(run: Callable[[], None]) -> float:
    if triton.knobs.runtime.interpret:  # its timings say nothing of a GPU's
        return 0.0
    return triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")

"""Which implementation of an operation runs.

A forced backend holds for the operations that it has kernels for. The others are chosen as under `auto`.
"""

import logging
import operator
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from longctx.errors import ConfigError
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.operations import Operation
from longctx.system.hardware import DTYPE_NAMES
from longctx.system.numba_cache import ensure_cache_folder

log = logging.getLogger(__name__)

Backend = Literal["auto", "reference", "cpu", "triton", "flash"]
# "torch" is the tuned PyTorch code, which runs on any device, and the Numba kernels where `decoding_kernels` has them.
Implementation = Literal["reference", "torch", "triton", "flash"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Above this many tokens a product is bound by arithmetic, not by memory, and PyTorch's is the faster one.
FEW_TOKENS = 16

_PACKAGES = {"triton": "Triton", "flash": "flash-attn"}
_HALF = (torch.bfloat16, torch.float16)
_WIDEST_ATTENTION_HEAD = 256
# On consumer cards, flash-attn has no backward pass for a wider head with dropout.
_WIDEST_HEAD_WITH_DROPOUT = 192


def use_reference(backend: Backend, x: Tensor) -> bool:
    """Choose between the plain formula and the tuned path, for an operation that has no GPU kernel."""
    if backend not in ("auto", "reference") and (unsupported_reason := _unsupported_machine(backend, x.device)):
        raise ConfigError(
            f"model.backend={backend} cannot run on {x.device}: {unsupported_reason}. Use model.backend=auto."
        )
    return backend == "reference"


def use_formula(backend: Backend, x: Tensor) -> bool:
    """As `use_reference`, for an elementwise operation: `torch.compile` fuses the plain formula best."""
    return use_reference(backend, x) or torch.compiler.is_compiling()


def choose(
    operation: Operation,
    backend: Backend,
    x: Tensor,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    *,
    dropout: float = 0.0,
    autotune: bool = False,
) -> Implementation:
    """The implementation for inputs on the device of `x`, in `dtype`. `widths` are those of the keys and the values."""
    use_reference(backend, x)
    # To `torch.compile` numbers may be symbols. `index` and `not` make plain values of them; `int` and `bool` do not.
    widths, no_dropout = tuple(map(operator.index, widths)), not dropout
    options = not no_dropout, autotune, torch.is_grad_enabled()
    chosen, unsupported_reason = _decide(operation, backend, x.device, dtype, widths, *options)
    if unsupported_reason:
        raise ConfigError(
            f"model.backend={backend} cannot run {operation}: {unsupported_reason}. Use model.backend=auto."
        )
    return chosen


def runs_in_triton(operation: Operation, backend: Backend, x: Tensor, widths: tuple[int, ...]) -> bool:
    """For an operation whose Triton kernel has no backward pass, and that has CPU kernels of its own."""
    if (x.is_cpu and backend != "triton") or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return choose(operation, backend, x, matmul_dtype(x), widths) == "triton"


def has_flash_kernel(q: Tensor, dtype: torch.dtype, dropout: float = 0.0) -> bool:
    """Whether PyTorch's own flash kernel takes the heads of `q` in `dtype`."""
    return dtype in _HALF and q.shape[-1] <= _widest_head(dropout) and _is_ampere_or_newer(q.device)


def _widest_head(dropout: float) -> int:
    return _WIDEST_HEAD_WITH_DROPOUT if dropout else _WIDEST_ATTENTION_HEAD


def widened_for_decoding(x: Tensor) -> Tensor:
    """A few tokens on a CPU go through the fp32 kernels whatever their dtype, since reading the weights is the cost."""
    few = x.is_cpu and x.dtype in _HALF and _token_count(x) <= FEW_TOKENS and not torch.is_grad_enabled()
    return x.float() if few else x


def widened_for_inference(x: Tensor) -> Tensor:
    """For an operation whose CPU kernel is in fp32, and beats PyTorch's form at any length."""
    return x.float() if x.is_cpu and x.dtype in _HALF and not torch.is_grad_enabled() else x


def triton_choice(autotune: bool) -> int | None:
    """Which stored configuration the Triton kernels run: the first or, for None, the fastest."""
    return None if autotune else 0


def inference_kernels(x: Tensor) -> ModuleType | None:
    """The Numba kernels, if `x` is in fp32 on a CPU and needs no gradient."""
    if torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cpu or x.dtype != torch.float32:
        return None
    return None if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.numel() else _launchers()


def decoding_kernels(x: Tensor) -> ModuleType | None:
    """`inference_kernels`, if `x` [B, T, ...] is also just a few tokens."""
    return inference_kernels(x) if _token_count(x) <= FEW_TOKENS else None


def _token_count(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.ndim > 2 else x.shape[0]


@cache
def _launchers() -> ModuleType | None:
    if _NUMBA_STARTED_IN - {os.getpid()}:  # after a fork, OpenMP's threads are gone, and Numba would abort the process
        return None
    ensure_cache_folder(Path(__file__).parent / "cpu")
    from longctx.kernels.cpu import launch  # a training step never pays for importing Numba

    _NUMBA_STARTED_IN.add(os.getpid())
    return launch


_NUMBA_STARTED_IN: set[int] = set()
os.register_at_fork(after_in_child=_launchers.cache_clear)


def _once(function: _Function) -> _Function:
    """Cache the result, and have `torch.compile` take it as a constant instead of tracing the function."""
    cached = cache(function)

    def constant(*arguments: Any) -> Any:
        return cached(*arguments)

    # All that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes seconds.
    vars(constant).update(_dynamo_marked_constant=True, cache_clear=cached.cache_clear)
    return constant  # type: ignore[return-value]


@_once
def _decide(
    operation: Operation,
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    dropout: bool,
    autotune: bool,
    backward: bool,
) -> tuple[Implementation, str]:
    """The implementation, and what stands in the way of a forced one."""
    if backend == "reference":
        _log_once(f"Kernels on {device}: the reference formulas")
        return "reference", ""
    package: Literal["triton", "flash"] = "flash" if operation == "attention" else "triton"
    forced = backend == package
    if not forced and device.type != "cuda":
        numba = ", and Numba for decoding in fp32" if device.type == "cpu" else ""
        _log_once(f"Kernels on {device}: PyTorch{numba}")
        return "torch", ""

    unsupported_reason = _unsupported_machine(package, device) or _unsupported_input(operation, dtype, widths, dropout)
    # A GPU that could run Triton is expected to, so any rank says why it does not.
    level, difference = logging.WARNING if package == "triton" and _is_ampere_or_newer(device) else logging.INFO, ""
    if package == "triton" and not unsupported_reason:
        if _interpreting() and not forced:
            unsupported_reason = "TRITON_INTERPRET is set"
        else:
            unsupported_reason, difference = _try_triton(operation, device, dtype, widths, autotune, backward)
            level = logging.WARNING
    if unsupported_reason and forced:
        return "torch", unsupported_reason
    subject = f"{operation[0].upper()}{operation[1:]} in {DTYPE_NAMES.get(dtype, dtype)} on {device}"
    if unsupported_reason or difference:
        _log_once(f"{subject}: PyTorch, because {unsupported_reason or difference}", level)
        return "torch", ""
    _log_once(f"{subject}: {_PACKAGES[package]}")
    return package, ""


def _try_triton(
    operation: Operation,
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    autotune: bool,
    backward: bool,
) -> tuple[str, str]:
    """Why the kernels do not run, and how they differ from the reference. Both are empty if all is well."""
    from longctx.kernels.checks import self_check

    try:
        difference = self_check(operation, device, dtype, widths, every_choice=autotune, backward=backward)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton needs a C compiler, the driver's library and a cache folder, for a start
        return f"the Triton kernels failed with {type(error).__name__}: {str(error).strip()}", ""
    return "", difference and f"the Triton kernels differ from the reference ({difference})"


@_once
def _unsupported_machine(backend: Backend, device: torch.device) -> str:
    if backend == "cpu":
        return "" if device.type == "cpu" else "its kernels are for a CPU"
    if not _is_ampere_or_newer(device) and not (backend == "triton" and _interpreting()):
        hint = ", or TRITON_INTERPRET=1 in the environment to emulate one" if backend == "triton" else ""
        return f"{_PACKAGES[backend]} needs an NVIDIA GPU, Ampere or newer{hint}"
    try:
        import_module(f"longctx.kernels.{'triton.launch' if backend == 'triton' else 'flash'}")
    except ImportError as error:
        how = ", with nvcc and pip's --no-build-isolation" if backend == "flash" else ""
        return f"{_PACKAGES[backend]} cannot be imported ({error}); the `{backend}` extra installs it{how}"
    return ""


def _unsupported_input(operation: Operation, dtype: torch.dtype, widths: tuple[int, ...], dropout: bool) -> str:
    name = DTYPE_NAMES.get(dtype, dtype)
    if operation == "attention" and dtype not in _HALF:
        return f"flash-attn computes in bf16 or fp16, not {name} (model.compute_dtype, trainer.precision)"
    if dtype not in DTYPE_NAMES:
        return f"the Triton kernels compute in fp32, bf16 or fp16, not {name}"
    if operation != "attention" and dtype == torch.bfloat16 and _interpreting():
        return "Triton's interpreter computes wrongly in bf16 (model.compute_dtype, trainer.precision)"
    if operation in ("attention", "selected attention", "paged attention"):
        widest = _widest_head(dropout)
        if widths[0] != widths[1] or widths[0] > widest:
            return f"keys and values must have one width, at most {widest}, not {widths[0]} and {widths[1]}"
    return ""


@_once
def _is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _interpreting() -> bool:
    try:
        return bool(import_module("triton").knobs.runtime.interpret)
    except (ImportError, AttributeError):
        return False


@cache
def _log_once(message: str, level: int = logging.INFO) -> None:
    log.log(level, "%s", message)

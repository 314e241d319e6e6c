"""What this machine has."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import torch

from longctx.errors import ConfigError, ResourceError
from longctx.system.cgroups import memory_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def pick_device(name: str | torch.device = "auto", *, allow_mps: bool = True) -> torch.device:
    """`auto` never takes Apple's GPU, for which we have no kernels."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdigit()):
        raise ConfigError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if kind == "mps" and not allow_mps:
        raise ConfigError("On mps, a model can generate, be scored and be served, and no more. Use --device cpu.")
    if kind != "cpu" and int(index or 0) >= (count := torch.get_device_module(kind).device_count()):
        raise ResourceError(f"Device {name} was asked for, but PyTorch sees {count} GPUs. Use cpu.")
    return torch.device(name)


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 arithmetic is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported())


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if has_fast_bf16(device) else torch.float32
    return DTYPES[precision]


def available_memory(device: torch.device) -> int:
    """Bytes that this process may hold in all, counting those that it holds already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min(available, memory_limit() or available)


def free_disk(path: Path) -> int:
    """Bytes that can be written where `path` is, or will be."""
    target = path.expanduser().resolve()
    usage = shutil.disk_usage(next(each for each in (target, *target.parents) if each.exists()))
    return usage.free if usage.total else sys.maxsize  # a mounted bucket has no size


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()
    name = capabilities.get("cpu_name") or f"{os.cpu_count()}-core CPU"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"

"""Named tensors that are read one at a time, so that a model larger than memory can pass through."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longctx.errors import CheckpointError, abridge
from longctx.models.quantization import Quantizer

_DTYPE_CODES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}  # only to be refused by name
_CACHE_LINE = 64


class LazyTensor(NamedTuple):
    """`read` may return a view of a mapped file: only the part that is used gets read, and to keep it, copy it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    packed: "Packed | None" = None  # what is stored, if that is quantized

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def to(self, dtype: torch.dtype | None) -> "LazyTensor":
        return self if dtype in (None, self.dtype) else self._replace(dtype=dtype, read=lambda: self.read().to(dtype))

    def rows(self, rows: slice) -> "LazyTensor":
        return LazyTensor((len(range(self.shape[0])[rows]), *self.shape[1:]), self.dtype, lambda: self.read()[rows])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Weights = dict[str, LazyTensor]


class Packed(NamedTuple):
    """A matrix as `format.pack` gave it."""

    format: Quantizer
    parts: Weights

    def read(self, device: torch.device) -> dict[str, Tensor]:
        """On a CPU the parts stay mapped, so processes share them. The kernels are slower on unaligned ones."""
        parts = {name: lazy.read() for name, lazy in self.parts.items()}
        return {name: x.to(device, copy=x.data_ptr() % _CACHE_LINE != 0) for name, x in parts.items()}


def read_weights(path: Path) -> Weights:
    """List the tensors of a safetensors file or a `torch.save`d dict, told apart by content."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return _read_safetensors(path) if is_safetensors else _read_pickled(path)
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            raise CheckpointError(
                f"{path} is damaged, or in the format from before PyTorch 1.6, and loading that could run code. "
                "Fetch it again or, if you trust it, load it with weights_only=False and save it anew."
            ) from error
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, and loading those could run code. "
            "Fetch it again, or save its state dict alone."
        ) from error
    except (OSError, SafetensorError, RuntimeError, EOFError, IndexError, KeyError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).partition(". ")[0]
        raise CheckpointError(f"Cannot read the weights in {path}: {cause}. Fetch or copy the file again.") from error


def write_weights(path: Path, weights: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> None:
    """Write safetensors tensor by tensor. The library's own writer needs them all in memory at once."""
    # Widest first keeps every tensor aligned.
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, lazy in ordered:
        header[name] = {
            "dtype": (_DTYPE_CODES | {torch.int64: "I64", torch.uint8: "U8"})[lazy.dtype],
            "shape": lazy.shape,
            "data_offsets": [offset, offset + lazy.nbytes],
        }
        offset += lazy.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-(8 + len(encoded)) % _CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, lazy in ordered:
            file.write(tensor_bytes(lazy.read()))


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError) as error:
        cause = "is damaged, or not a safetensors file" if path.is_file() else "is not a file"
        raise CheckpointError(f"{path} {cause}. Fetch or make it again.") from error


def check_weights(found: Mapping[str, LazyTensor], shapes: Mapping[str, Iterable[int]], source: object) -> None:
    """Every expected tensor must be there in its shape, and nothing else."""
    problems = []
    if missing := shapes.keys() - found.keys():
        problems.append(f"missing {abridge(missing)}")
    if unused := found.keys() - shapes.keys():
        problems.append(f"unused {abridge(unused)}")
    both = [(name, found[name], list(shape)) for name, shape in shapes.items() if name in found]
    if misshapen := [
        f"{name} is {list(lazy.shape)}, not {shape}" for name, lazy, shape in both if list(lazy.shape) != shape
    ]:
        problems.append(abridge(misshapen, 3))
    if quantised := [name for name, lazy, _ in both if lazy.dtype not in _DTYPE_CODES]:
        problems.append(f"{abridge(quantised, 3)} not in fp32, bf16 or fp16")
    if problems:
        raise CheckpointError(
            f"The weights of {source} do not fit its config: {'; '.join(problems)}. "
            "Check that they belong together, and drop any override that changes a size."
        )


def _read_safetensors(path: Path) -> Weights:
    def read(name: str) -> Tensor:
        # A fresh mapping each time, so that the pages read leave memory again with the tensor. Packed parts stay
        # mapped in a model, and each would reserve addresses for the whole file.
        if name in packed:
            return shared().get_tensor(name)
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    shared = cache(partial(safe_open, path, "pt"))
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        packed = {name for name, part in slices.items() if part.get_dtype() == "U8"}
        return {
            name: LazyTensor(tuple(part.get_shape()), _DTYPES.get(part.get_dtype(), torch.uint8), partial(read, name))
            for name, part in slices.items()
        }


def _read_pickled(path: Path) -> Weights:
    mappable = zipfile.is_zipfile(path)  # files from before PyTorch 1.6 can only be read whole
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(x, Tensor) and x.layout == torch.strided and x.is_cpu
        for name, x in tensors.items()
    ):
        raise CheckpointError(f"{path} is not a flat dict of tensors. Save the model's state dict alone.")
    return {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}

"""The optimizer's state in a run's checkpoint, as `torch.distributed.checkpoint` stores it."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from longctx.errors import CheckpointError, NoRoomError
from longctx.files import interpreting, plain_names

OptimizerState = dict[str, dict[str, Tensor]]  # by the name of the parameter

_METADATA_FILE = ".metadata"
# All that describes tensors. BytesStorageMetadata is left out, since PyTorch would unpickle the bytes that it names.
_SAFE_GLOBALS = {
    "torch": {"Size", "float32", "float64", "float16", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def write_optimizer_state(state: OptimizerState, folder: Path) -> None:
    try:
        with _single_process_is_intended():
            dcp.save(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        if isinstance(cause := _cause_of(error), OSError):
            raise cause from None
        if "unexpected pos" in str(cause):  # all that `torch.save` says of a write that fell short
            raise NoRoomError(folder, "A write fell short") from error
        raise


def read_optimizer_state(state: OptimizerState, folder: Path) -> None:
    """Fill the tensors of `state` in place. The folder may come from anyone, and no code of its choice is run."""
    try:
        with _single_process_is_intended():
            dcp.load(state, storage_reader=_Reader(folder))
    except dcp.CheckpointException as error:
        if isinstance(cause := _cause_of(error), MemoryError):
            raise cause from None
        reason = "more than tensors" if isinstance(cause, pickle.UnpicklingError) else str(cause).partition("\n")[0]
        raise CheckpointError(
            f"{folder} does not hold this run's optimizer ({reason}). Copy it again, or start a new run from its "
            "weights with checkpoint=."
        ) from error


def read_metadata(folder: Path) -> dcp.Metadata:
    """Where each tensor is stored. PyTorch's own reader would trust this pickle."""
    path = folder / _METADATA_FILE
    with interpreting(path), path.open("rb") as file:
        try:
            metadata = _MetadataUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise CheckpointError(f"{path} is no list of tensors: {error}. Copy it again.") from error
        plain_names({place.relative_path for place in metadata.storage_data.values()}, path)
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # the folder in which it was written, which nothing uses
            return PurePath
        if name not in _SAFE_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Its base reads the tensors themselves with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata = read_metadata(folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


def _cause_of(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


@contextmanager
def _single_process_is_intended() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield

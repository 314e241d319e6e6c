"""The prefix cache's entries, and the folder that keeps them: one safetensors file each."""

import hashlib
import json
import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longctx.checkpoints.saved_cache import checksum, layout_of
from longctx.errors import LongctxError
from longctx.files import exclusive, new_file, remove_abandoned

log = logging.getLogger(__name__)

Tokens = NDArray[np.int32]

FORMAT_VERSION = 1
_HEADER, _TOKENS, _SUFFIX = "longctx_prefix", "tokens", ".prefix"
_NAME_LENGTH = 32
_DAMAGE = (OSError, SafetensorError, ValueError, KeyError, TypeError)


@dataclass(eq=False)
class Entry:
    """The history of `tokens`, which stand at `start`. Without tokens, the snapshot after `start` tokens."""

    start: int
    prefix: str  # a digest of the model and of the tokens before `start`
    tokens: Tokens
    nbytes: int
    used: int  # when it was last needed, in nanoseconds
    tensors: dict[str, Tensor] | None = None  # while it is in memory
    on_disk: bool = False  # or on its way there
    writing: Future[None] | None = None

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.prefix.encode() + self.tokens.tobytes()).hexdigest()[:_NAME_LENGTH]


def stored_size(tokens: Tokens, tensors: Mapping[str, Tensor]) -> int:
    """The bytes of an entry, with room for its file's header."""
    return 1024 + tokens.nbytes + sum(128 + len(name) + x.nbytes for name, x in tensors.items())


class PrefixFolder:
    """One thread changes the files, in the order asked, so that decoding does not wait for the disk."""

    def __init__(self, path: Path, writer: ThreadPoolExecutor) -> None:
        self._path, self._writer = path, writer
        self._failing = False

    def entries(self) -> Iterator[Entry]:
        """What is there, of any model. A file that cannot be read is removed."""
        for path in sorted(self._path.glob("[0-9a-f]" * _NAME_LENGTH + _SUFFIX)):  # any other file is the user's
            try:
                yield _read_entry(path)
            except _DAMAGE:
                log.warning("%s is damaged or of another format, so its text will be read again.", path)
                _remove(path)

    def read(self, entry: Entry) -> dict[str, Tensor] | None:
        """An entry's tensors, as views of the mapped file. None if that is gone or damaged."""
        with suppress(*_DAMAGE), safe_open(self._file(entry), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys() if name != _TOKENS}  # noqa: SIM118
            if _checksum(entry, tensors) == json.loads(file.metadata()[_HEADER])["checksum"]:
                return tensors
        log.warning("%s is gone or damaged, so its text is read again.", self._file(entry))
        return None

    def write(self, entry: Entry) -> None:
        assert entry.tensors is not None
        # The sums are taken here, since in the writer's thread PyTorch would start a second pool of threads.
        header = {"format_version": FORMAT_VERSION, "start": entry.start, "prefix": entry.prefix}
        header["checksum"] = _checksum(entry, entry.tensors)
        tensors = entry.tensors | {_TOKENS: torch.from_numpy(entry.tokens)}
        entry.on_disk = True
        entry.writing = self._writer.submit(self._write, entry, tensors, {_HEADER: json.dumps(header)})

    def touch(self, entry: Entry) -> None:
        """A file's time of change records its last use, for the next process."""
        self._writer.submit(_touch, self._file(entry), entry.used)

    def remove(self, entry: Entry) -> None:
        entry.on_disk = False
        self._writer.submit(_remove, self._file(entry))

    def _write(self, entry: Entry, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        try:
            with new_file(self._file(entry), force=True) as partial:
                partial.write_bytes(safetensors.torch.save(tensors, metadata))
        except (LongctxError, OSError) as error:
            if not self._failing:
                log.warning("Part of the cache will not outlast this process. %s", error)
            entry.on_disk, self._failing = False, True
        else:
            self._failing = False
            _touch(self._file(entry), entry.used)

    def _file(self, entry: Entry) -> Path:
        return self._path / (entry.name + _SUFFIX)


@contextmanager
def open_folder(path: Path) -> Iterator[PrefixFolder]:
    """Keep other processes out of the folder. Leaving the block waits for the files that are being written."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the files hold the prompts
    refusal = f"Another process keeps its cache in {path}. Stop it, or name another --cache-dir."
    with exclusive(path, refusal), ThreadPoolExecutor(1, "prefix-writer") as writer:
        remove_abandoned(path, only_writer=True)
        yield PrefixFolder(path, writer)


def _read_entry(path: Path) -> Entry:
    with safe_open(path, "np") as file:
        header, tokens = json.loads((file.metadata() or {})[_HEADER]), file.get_tensor(_TOKENS)
    status = path.stat()
    entry = Entry(int(header["start"]), str(header["prefix"]), tokens, status.st_size, status.st_mtime_ns, on_disk=True)
    if header["format_version"] != FORMAT_VERSION or entry.name != path.stem or entry.start < 0:
        raise ValueError(path)
    return entry


def _checksum(entry: Entry, tensors: Mapping[str, Tensor]) -> int:
    return zlib.crc32(json.dumps([entry.name, entry.start, layout_of(tensors)]).encode(), checksum(tensors))


def _touch(path: Path, nanoseconds: int) -> None:
    with suppress(OSError):
        os.utime(path, ns=(nanoseconds, nanoseconds))


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot remove %s from the cache: %s.", path, error.strerror)

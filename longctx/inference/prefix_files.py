"""The prefix cache's entries, and the folder that keeps them: one cache file each."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from longctx.cache import Parts
from longctx.checkpoints.cache_file import OWNER_ONLY, read_header, read_tensors, write_cache_file
from longctx.checkpoints.identity import Identity
from longctx.errors import LongctxError
from longctx.files import exclusive, remove_abandoned

log = logging.getLogger(__name__)

Tokens = NDArray[np.int32]

_TOKENS, _SUFFIX = "tokens", ".prefix"
_FILES = "[0-9a-f]" * 32 + _SUFFIX  # any other file is the user's
_DAMAGE = (OSError, SafetensorError, ValueError, KeyError, TypeError)


@dataclass(eq=False)
class Entry:
    """A block: the history of `tokens`, which stand at `start`. Without tokens, the snapshot after `start` tokens."""

    parent: str  # the name of the block that has the token before `start`, or else a digest of the model
    start: int
    tokens: Tokens
    file_bytes: int = 0
    parts: Parts | None = None  # while it is in memory. A block's begin at the page that has `start`
    writing: Future[None] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        self.name = self.name or xxhash.xxh3_128_hexdigest(
            f"{self.parent}:{self.start}:".encode() + self.tokens.tobytes()
        )


class PrefixFolder:
    """One thread changes the files, in the order asked, so that decoding does not wait for the disk."""

    def __init__(self, path: Path, writer: ThreadPoolExecutor) -> None:
        self._path, self._writer = path, writer
        self._failing = False

    def entries(self, is_older: Callable[[Path], bool]) -> list[Entry]:
        """Return what is there, of any model, the least recently used first. A file that cannot be read is removed.

        A file in an older format gives an entry without a parent, which only takes up room.
        """
        found = []
        for path in self._path.glob(_FILES):
            try:
                entry = Entry("", 0, np.empty(0, np.int32), name=path.stem) if is_older(path) else _read_entry(path)
                entry.file_bytes = (status := path.stat()).st_size
                found.append((status.st_mtime_ns, -entry.start, -len(entry.tokens), entry.name, entry))
            except _DAMAGE:
                log.warning("%s is damaged or of another format, so its text will be read again.", path)
                _remove(path)
        return [entry for *_, entry in sorted(found)]

    def read(self, entry: Entry) -> Parts | None:
        """Return copies of an entry's tensors. None if its file is gone or damaged."""
        with suppress(*_DAMAGE):
            tensors = read_tensors(self._file(entry), read_header(self._file(entry)))
            return {name: [x.clone()] for name, x in tensors.items() if name != _TOKENS}
        log.warning("%s is gone or damaged, so its text is read again.", self._file(entry))
        return None

    def write(self, entry: Entry, model: Identity) -> None:
        assert entry.parts is not None
        parts = {**entry.parts, _TOKENS: [torch.from_numpy(entry.tokens.astype(np.int64))]}
        entry.writing = self._writer.submit(self._write, entry, model, parts)

    def touch(self, entries: Sequence[Entry], nanoseconds: int) -> None:
        """Record their last use, for the next process, as their files' time of change."""
        self._writer.submit(self._touch, entries, nanoseconds)

    def remove(self, entry: Entry) -> None:
        self._writer.submit(_remove, self._file(entry))

    def _write(self, entry: Entry, model: Identity, parts: Parts) -> None:
        try:
            write_cache_file(self._file(entry), model, parts, {"parent": entry.parent, "start": entry.start}, True)
        except (LongctxError, OSError) as error:
            if not self._failing:
                log.warning("Part of the cache will not outlast this process. %s", error)
            self._failing = True
        else:
            self._failing = False

    def _touch(self, entries: Sequence[Entry], nanoseconds: int) -> None:
        for entry in entries:
            with suppress(OSError):
                os.utime(self._file(entry), ns=(nanoseconds, nanoseconds))

    def _file(self, entry: Entry) -> Path:
        return self._path / (entry.name + _SUFFIX)


@contextmanager
def open_folder(path: Path) -> Iterator[PrefixFolder]:
    """Keep other processes out of the folder. Leaving the block waits for the files that are being written."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    refusal = f"Another process keeps its cache in {path}. Stop it, or name another --cache-dir."
    with exclusive(path, refusal), ThreadPoolExecutor(1, "prefix-writer") as writer:
        remove_abandoned(path, only_writer=True)
        _make_private(path)
        yield PrefixFolder(path, writer)


def _make_private(folder: Path) -> None:
    """The files hold the prompts, and their names are digests by which to test a guess.

    A folder that holds anything else keeps its mode, as others may need it.
    """
    files = set(folder.glob(_FILES))
    modes = {file: OWNER_ONLY for file in files if not file.is_symlink()}
    if all(each in files or each.name == ".lock" for each in folder.iterdir()):
        modes[folder] = 0o700
    for path, mode in modes.items():
        with suppress(OSError):  # it is someone else's, or the file system has no modes
            path.chmod(mode)


def _read_entry(path: Path) -> Entry:
    notes = dict(read_header(path).notes or {})
    with safe_open(path, "np") as file:
        entry = Entry(str(notes["parent"]), int(notes["start"]), file.get_tensor(_TOKENS).astype(np.int32))
    if entry.name != path.stem:
        raise ValueError(path)
    return entry


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot remove %s from the cache: %s.", path, error.strerror)

"""Results that appear whole or not at all.

Each is made in a hidden staging directory beside its destination, and renamed. That directory is locked while its
process lives, so the next command that writes there can tell one that a kill left behind, and remove it.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from longctx.errors import CheckpointError, NoRoomError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCK, _STAGING_SUFFIX = ".lock", ".longctx-partial"


def check_new_folder(destination: Path, *, force: bool) -> None:
    target = destination.expanduser().resolve()
    if Path.cwd().is_relative_to(target):
        raise CheckpointError(f"{destination} holds the working directory. Name a folder of its own for the result.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not force:
        raise _taken(destination)
    with _unless_in_use(target):
        pass


def check_new_file(path: Path, *, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise CheckpointError(f"Cannot write {path}: {cause}. Name another file.")
    if path.exists() and not force:
        raise CheckpointError(f"{path} already exists. Name another file, or pass --force to replace it.")


@contextmanager
def new_file(path: Path, *, force: bool = False) -> Iterator[Path]:
    """Yield a hidden path, which takes the place of `path` if the block ends without an error."""
    check_new_file(path, force=force)
    with naming_full_disk(path), _staging_dir(path) as staging_dir:
        yield (partial := staging_dir / "new")
        _flush(partial)
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """Replace a small file in one step."""
    with new_file(path, force=True) as partial:
        # A path that is not UTF-8 holds lone surrogates. JSON reads them back from these escapes.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def new_folder(destination: Path, *, force: bool = False) -> Iterator[Path]:
    """Yield a hidden folder, which takes the place of `destination` if the block ends without an error."""
    check_new_folder(destination, force=force)
    target = destination.expanduser().resolve()
    with naming_full_disk(destination), _staging_dir(target) as staging_dir:
        (partial := staging_dir / "new").mkdir()
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        if force and target.exists():
            with _unless_in_use(target):
                target.rename(staging_dir / "old")
        try:
            partial.rename(target)
        except OSError as error:  # another process has been quicker
            raise _taken(destination) if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error from None
        _flush(target.parent)


def remove(folder: Path) -> None:
    """Delete a folder such that an interruption leaves no part of it under its name."""
    with _staging_dir(folder) as staging_dir:
        folder.rename(staging_dir / "old")


def remove_abandoned(parent: Path, *, only_writer: bool = False) -> None:
    for staging_dir in parent.glob(f".*{_STAGING_SUFFIX}"):
        # If other processes write here, one that holds nothing but a lock may be about to take it.
        if only_writer or (staging_dir / "new").exists() or (staging_dir / "old").exists():
            with suppress(CheckpointError, OSError), exclusive(staging_dir, "in use"):
                shutil.rmtree(staging_dir, ignore_errors=True)


@contextmanager
def exclusive(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of a folder. The system lifts the lock when this one dies."""
    try:
        held = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise CheckpointError(refusal) from None
    with held:
        yield


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except NoRoomError as error:  # of a hidden file, whose name would tell the user nothing
        raise NoRoomError(path, error.cause) from error
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise NoRoomError(path, os.strerror(error.errno)) from error


@contextmanager
def _staging_dir(path: Path) -> Iterator[Path]:
    remove_abandoned(path.parent)
    staging_dir = path.with_name(f".{path.name.lstrip('.')[:50]}.{uuid.uuid4().hex[:8]}{_STAGING_SUFFIX}")
    staging_dir.mkdir(parents=True)
    try:
        with exclusive(staging_dir, f"{staging_dir} is in use. Run the command again."):
            yield staging_dir
    finally:
        shutil.rmtree(staging_dir, ignore_errors=True)


def _unless_in_use(target: Path) -> AbstractContextManager[None]:
    refusal = f"Another process is writing {target}. Stop it, or name another."
    return exclusive(target, refusal) if (target / _LOCK).exists() else nullcontext()


def _taken(destination: Path) -> CheckpointError:
    return CheckpointError(f"{destination} already exists. Name another folder, or pass --force to replace it.")


def _flush(path: Path) -> None:
    """Flush to the disk itself, so that a power cut cannot leave the name without the content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)

"""Checking what a stored header or index says, and blaming its file for what is wrong."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx.errors import CheckpointError, CodeError, ConfigError, LongctxError, abridge
from longctx.files.json_files import read_json_object


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read the JSON header of one of our formats, less its `format_version`."""
    header = read_json_object(path)
    check_version(path, header.pop("format_version", None), newest)
    return header


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{path} is damaged: its format_version is {version!r}. Copy it again.")
    if version > newest:
        raise CheckpointError(
            f"{path} has format version {version}, and this longctx reads up to version {newest}. Upgrade longctx."
        )


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Blame the file for a setting that is refused in the block. Other errors pass unchanged."""
    try:
        yield
    except CodeError:
        raise
    except ConfigError as error:
        raise CheckpointError(f"{path}: {error}") from None


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Report any error in the block as damage to the file. Only take values out there, or a bug would be hidden."""
    with naming_file(path):
        try:
            yield
        except LongctxError:
            raise
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            cause = f"is damaged, or holds what longctx does not expect ({type(error).__name__}: {error})"
            raise CheckpointError(f"{path} {cause}. Fetch or copy it again.") from error


def plain_names(names: Iterable[str], index: Path) -> list[str]:
    """Return the names that an index or a manifest lists, and refuse one that leads out of its folder."""
    names = list(names)
    if outside := [name for name in names if name in ("", "..") or Path(name).name != name]:
        raise CheckpointError(f"{index} points outside its folder, to {abridge(outside)}. Keep its files beside it.")
    return names

"""Where results that can be made again are kept. Much of it is the user's own text, so it is for the user alone."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from longctx.errors import ConfigError, suggest
from longctx.files.writing import remove, remove_abandoned

_PRIVATE = 0o700


class _Kind(NamedTuple):
    folder: str
    names: str  # a pattern, since the root may be a folder with the user's own files in it
    holds: str


_KINDS = {
    "tokens": _Kind("tokens", r"[0-9a-f]{32}(\.lock)?", "Tokenized data"),
    "tokenizers": _Kind("tokenizers", r"[0-9a-f]{32}(\.model)?", "Trained and converted tokenizers"),
    "compress": _Kind("compress", r"[0-9a-f]{16,}\.safetensors", "The measurements of compress"),
    "quantized": _Kind("quantized", r"[0-9a-f]{32}\.safetensors", "Weights that were quantized on loading"),
    "imports": _Kind("imports", r"[0-9a-f]{32}", "Which of your classes a run may resume with"),
    "chat": _Kind("chat", "history", "What you have typed in chat"),
    "sample": _Kind("", r"python-[\d.]+-help\.jsonl", "The default training text"),
}


@dataclass(frozen=True)
class Kept:
    kind: str
    bytes: int
    holds: str


@dataclass(frozen=True)
class CacheListing:
    folder: str
    total_bytes: int
    kinds: list[Kept]
    model_downloads: str  # which other programs share, so `clear_cache` leaves them
    model_download_bytes: int


@dataclass(frozen=True)
class Cleared:
    folder: str
    freed_bytes: int


def cache_root(chosen: str | None = None) -> Path:
    """Return the folder. The default one is closed to other users, and one that the user names keeps its mode."""
    if named := chosen or os.environ.get("LONGCTX_CACHE"):
        return Path(named).expanduser()
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "longctx"
    with suppress(OSError):  # whoever has to write there will report it
        make_private_folder(root)
        root.chmod(_PRIVATE)
    return root


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner can enter. An existing one keeps its mode, since a team may share it."""
    folder.mkdir(_PRIVATE, parents=True, exist_ok=True)


def list_cache() -> CacheListing:
    from huggingface_hub.constants import HF_HUB_CACHE

    root = cache_root()
    kinds = [Kept(name, sum(map(_size, _entries(root, kind))), kind.holds) for name, kind in _KINDS.items()]
    return CacheListing(str(root), sum(each.bytes for each in kinds), kinds, HF_HUB_CACHE, _size(Path(HF_HUB_CACHE)))


def clear_cache(kinds: Sequence[str] = ()) -> Cleared:
    """Delete these kinds, or all."""
    if unknown := [name for name in kinds if name not in _KINDS]:
        raise ConfigError(f"The cache has no kind {unknown[0]}. {suggest(unknown[0], _KINDS)}")
    root, freed = cache_root(), 0
    for kind in (_KINDS[name] for name in kinds or _KINDS):
        remove_abandoned(root / kind.folder)
        for entry in _entries(root, kind):
            freed += _size(entry)
            remove(entry)
    return Cleared(str(root), freed)


def kept_files(kind: str) -> list[Path]:
    """Return what longctx has written of this kind, and nothing else in its folder."""
    return _entries(cache_root(), _KINDS[kind])


def _entries(root: Path, kind: _Kind) -> list[Path]:
    return [entry for entry in (root / kind.folder).glob("*") if re.fullmatch(kind.names, entry.name)]


def _size(path: Path) -> int:
    files = [] if path.is_symlink() else [path, *path.rglob("*")]
    return sum(file.stat().st_size for file in files if file.is_file() and not file.is_symlink())

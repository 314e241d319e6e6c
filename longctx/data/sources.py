"""From the paths that a user gives to weighted lists of files."""

import glob
import logging
import math
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.data.dataset_folder import dataset_files
from longctx.data.source_files import Source
from longctx.errors import DataError, abridge
from longctx.files import interpreting, plain_names, read_json, read_json_object, write_lines

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val")}


def find_sources(paths: Sequence[str], split: str = "train") -> list[Source]:
    """A multi-source directory gives the sources of its `split`. Any other paths are one source."""
    if not paths or not all(paths):
        raise DataError("The data path is empty. Give a file, a folder or a glob.")
    directories = [path for path in paths if _is_multi_source(path)]
    if not directories:
        once = {file.resolve(): file for path in paths for file in _files_of(path, split)}
        return [Source(", ".join(paths), tuple(once.values()))]
    if len(paths) > 1:
        raise DataError(f"{directories[0]} weighs its own sources, so it cannot be listed with others. Give it alone.")
    root = Path(paths[0]).expanduser()
    if (index := split_index(root, split)) is None:
        raise DataError(f"{root} has no json/{split}.json. Add one that lists the sources, or name the files instead.")
    return _indexed_sources(root, index)


def separate_sources(paths: Sequence[str], split: str = "train") -> list[Source]:
    """As `find_sources`, but each path is a source of its own, and may end in `[N]`."""
    if not paths or any(map(_is_multi_source, paths)):
        return find_sources(paths, split)
    sources = [
        replace(source, name=path, draw=draw)
        for path, (pattern, draw) in zip(paths, map(without_draw, paths), strict=True)
        for source in find_sources([pattern], split)
    ]
    if any(source.sharded for source in sources):
        raise DataError(f"{', '.join(paths)} weighs its own sources, so it takes no [N]. Change its weights instead.")
    return sources


def without_draw(path: str) -> tuple[str, int | None]:
    """Take `source[N]` apart. Where only the whole names something, the brackets are part of a name or a glob."""
    found = re.fullmatch(r"(.+)\[(\d+)\]", path)
    if found is None or Path(path).expanduser().exists() or not _matches(found[1]):
        return path, None
    if not int(found[2]):
        raise DataError(f"{path} asks for no samples. Leave the source out, or ask for some.")
    return found[1], int(found[2])


def _is_multi_source(path: str) -> bool:
    return any(split_index(Path(path).expanduser(), split) for split in _SPLIT_NAMES)


def python_help() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def python_source(folder: Path) -> Source:
    """Real text that every Python has: its help topics, and the top level of its standard library."""
    help_file = folder / "python-{}.{}.{}-help.jsonl".format(*sys.version_info)
    if not help_file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_lines(help_file, ({"text": text} for text in python_help()))
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return Source("Python's library and help", (help_file, *(path for path in library if path.stat().st_size)))


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    # A path that exists is taken as typed, even if it has the characters of a glob.
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _files_of(pattern: str, split: str) -> list[Path]:
    if not (matches := _matches(pattern)):
        if without_draw(pattern)[1] is not None:
            raise DataError(
                f"{pattern} asks for a number of records, which only training on records can give. Drop the [N]."
            )
        raise DataError(f"No file or folder matches {pattern}. Check the path.")
    found = (dataset_files(match, _files_below(match), split) if match.is_dir() else [match] for match in matches)
    files = dict.fromkeys(chain.from_iterable(found))
    if not files:
        raise DataError(f"There are no files in {pattern}. Give a folder of text or JSON Lines files.")
    return list(files)


def _files_below(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        raise DataError(f"{folder} holds several splits of a saved data set. Name one, such as {folder / 'train'}.")
    if (folder / "state.json").is_file() and (saved := read_json_object(folder / "state.json").get("_data_files")):
        with interpreting(index := folder / "state.json"):  # beside them lie the `datasets` library's own files
            return [folder / name for name in plain_names((entry["filename"] for entry in saved), index)]
    entries = sorted(folder.iterdir())
    if hidden := [entry.name for entry in entries if entry.name.startswith(".")]:
        log.warning("%s: left out the hidden %s", folder, abridge(hidden))
    if runs := [entry.name for entry in entries if (entry / "run.json").is_file() and (entry / "tokenizer").is_dir()]:
        log.warning("%s: left out the run folders %s", folder, abridge(runs))
    left_out = {*hidden, *runs}
    visible = (entry for entry in entries if entry.name not in left_out)
    return [file for entry in visible for file in (_files_below(entry) if entry.is_dir() else [entry])]


def split_index(root: Path, split: str) -> Path | None:
    return next((path for name in _SPLIT_NAMES[split] if (path := root / "json" / f"{name}.json").is_file()), None)


def _indexed_sources(root: Path, index: Path) -> list[Source]:
    entries = read_json(index)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise DataError(f'{index} should list sources, as in [{{"name": "books", "weight": 2}}].')
    sources = [_indexed_source(root, index, entry) for entry in entries]
    if unweighted := [source.name for source in sources if not source.weight]:
        log.warning("%s: left out %s, of weight 0", index, abridge(unweighted))
    if len(unweighted) == len(sources):
        raise DataError(f"{index} has no source with a weight above 0. Give one a weight.")
    return [source for source in sources if source.weight]


def _indexed_source(root: Path, index: Path, entry: dict[str, Any]) -> Source:
    name, weight = str(entry["name"]), entry.get("weight", entry.get("count"))
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise DataError(f"{index}: source {name} has weight {weight!r}. Give it a weight or a count of 0 or more.")
    listing = index if entry.get("source") else index.with_name(f"{name}.json")
    shards = entry.get("source") or read_json(listing)
    if not isinstance(shards, list) or not shards or not all(isinstance(shard, str) for shard in shards):
        raise DataError(f'{listing}: the shards of {name} should be a list of paths, as in ["shard/00.jsonl"].')
    files = tuple(root / shard for shard in shards)  # an absolute path replaces the root
    if missing := [str(file) for file in files if not file.is_file()]:
        raise DataError(f"{listing}: source {name} lacks {abridge(missing)}. Paths are absolute or relative to {root}.")
    return Source(name, files, weight, sharded=True)

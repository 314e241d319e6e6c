"""The files of a folder or a glob, less what git ignores. Git is not run: a stranger's repository can configure it."""

import glob
import os
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec


def is_glob(path: Path) -> bool:
    """A path that exists is taken as typed, even if it has the characters of a glob."""
    return glob.has_magic(str(path)) and not path.exists()


def files_in(path: Path) -> Iterator[Path]:
    """What the user spells out is read even if git ignores it. That is a folder, or a glob up to its first wildcard."""
    if not is_glob(path):
        yield from _Ignores(path).walk(path)
        return
    ignores = _Ignores(Path(*takewhile(lambda part: not glob.has_magic(part), path.parts)))
    for match in sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        if not ignores.covers(match):
            yield from ignores.walk(match) if match.is_dir() else [match]


class _Ignores:
    """The rules for all that is below `start`."""

    def __init__(self, start: Path) -> None:
        self._start, self._real_start = start, start.resolve()
        folders = (self._real_start, *self._real_start.parents)
        self._top = next((each for each in folders if (each / ".git").exists()), self._real_start)
        self._rules_in = cache(_read_rules)
        if any(self._names(each) for each in folders if self._top in each.parents):
            self._top = self._real_start

    def walk(self, folder: Path) -> Iterator[Path]:
        """A link to a folder is not followed, as it may lead in a circle."""
        try:
            entries = sorted(folder.iterdir())
        except PermissionError:
            entries = []
            yield folder  # to be counted as unreadable
        for entry in entries:
            if not self._names(self._real_start / entry.relative_to(self._start)):
                yield from self.walk(entry) if entry.is_dir() and not entry.is_symlink() else [entry]

    def covers(self, path: Path) -> bool:
        """Return whether a rule names `path`, or a folder on the way to it."""
        below = path.relative_to(self._start)
        return any(self._names(self._real_start / each) for each in (below, *below.parents) if each.parts)

    def _names(self, path: Path) -> bool:
        """Whether `path` is ignored. The nearest file with a rule for it decides."""
        if path.name == ".git":
            return True
        for folder in takewhile(lambda each: each.is_relative_to(self._top), path.parents):
            name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
            if (is_ignored := self._rules_in(folder).check_file(name).include) is not None:
                return is_ignored
        return False


def _read_rules(folder: Path) -> GitIgnoreSpec:
    files = [file for file in (folder / ".git/info/exclude", folder / ".gitignore") if os.path.isfile(file)]  # noqa: PTH113
    lines = (line for file in files for line in file.read_text("utf-8-sig", "replace").splitlines())
    return GitIgnoreSpec.from_lines(filter(_is_a_rule, lines))


def _is_a_rule(line: str) -> bool:
    """Git passes over a malformed line."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True

"""Classes of the user's own, by import path. Importing runs code, so a path that only a file names is refused."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple, TypeVar

from longctx.errors import CodeError

IMPORT_PATH = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)+")
_Class = TypeVar("_Class")


class _Consent(NamedTuple):
    paths: frozenset[str]
    to_all: bool
    is_closed: bool = False  # to further paths


_consent = ContextVar[_Consent | None]("consent", default=None)
_imported: set[str] = set()  # outside a command or a load, as in another thread, these alone may be used again


def model_values(overrides: Iterable[str]) -> list[str]:
    """Return the values of the `model.*` overrides. Others, such as a file's name, may be a stranger's choice."""
    return [found[1] for text in overrides if (found := re.fullmatch(r"\+*model\.[\w.]+=(.*)", text))]


@contextmanager
def naming(texts: Iterable[str], *, trust_code: bool = False) -> Iterator[None]:
    """Within the block, allow the paths in `texts`, which the user wrote. With `trust_code`, allow any."""
    outer = _consent.get() or _Consent(frozenset(), False)
    token = _consent.set(outer._replace(to_all=outer.to_all or trust_code))
    try:
        name_too(texts)
        yield
    finally:
        _consent.reset(token)


def name_too(texts: Iterable[str]) -> None:
    """Allow the paths in more of the user's `texts`, for the rest of the enclosing block of `naming`."""
    if (consent := _consent.get()) and not consent.is_closed:
        paths = {path for text in texts for path in IMPORT_PATH.findall(text)}
        _consent.set(consent._replace(paths=consent.paths | paths))


def name_no_more() -> None:
    """Ignore `name_too` for the rest of the enclosing `naming`, because a file now chooses the presets."""
    if consent := _consent.get():
        _consent.set(consent._replace(is_closed=True))


def check_named(setting: str, path: str) -> None:
    consent = _consent.get() or _Consent(frozenset(_imported), False)
    if not (consent.to_all or path in consent.paths):
        raise CodeError(
            f"{setting}={path} comes from a file, and importing it would run its code. "
            "If you trust that, add --trust-code, or trust_code=True in Python."
        )


def import_named(setting: str, path: str, base: type[_Class]) -> type[_Class]:
    """Return the subclass of `base` at `path`, if the user has named it or trusts the file that does."""
    check_named(setting, path)
    kind = import_class(setting, path, base)
    _imported.add(path)
    source_of(path)  # before it can be edited
    return kind


def import_class(setting: str, path: str, base: type[_Class]) -> type[_Class]:
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise CodeError(f"{setting}={path} cannot be imported ({error}). Check the path, and PYTHONPATH.") from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise CodeError(f"{setting}={path} is no {base.__name__}. Name a subclass of it.")
    return kind


@cache
def _source_of(kind: type) -> str:
    """Return the text of the module that defines a class. One that was typed in has none."""
    try:
        return inspect.getsource(sys.modules[kind.__module__])
    except (OSError, TypeError):
        return ""


def source_of(path: str) -> str:
    """Return the code that was imported for this path."""
    assert path in _imported
    return _source_of(pkgutil.resolve_name(path))

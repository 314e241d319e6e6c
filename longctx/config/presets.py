"""The folders that hold presets: ours, and the user's own from --config-dir."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from longctx.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; an editable install reads the checkout's.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("model", "data", "tokenizer", "task", "optim", "strategy", "trainer", "logger", "experiment")

user_dir: ContextVar[Path | None] = ContextVar("user_dir", default=None)


@contextmanager
def using_config_dir(folder: Path) -> Iterator[None]:
    """Inside the block, the groups and presets in `folder` can be chosen like ours."""
    if not (folder := folder.expanduser()).is_dir() or not any(folder.glob("*/*.yaml")):
        raise ConfigError(
            f"--config-dir {folder} holds no presets. They go in a folder for each group: GROUP/NAME.yaml."
        )
    token = user_dir.set(folder.resolve())
    try:
        yield
    finally:
        user_dir.reset(token)


def user_groups() -> set[str]:
    """The groups that only the user's folder has."""
    folder = user_dir.get()
    return {path.parent.name for path in folder.glob("*/*.yaml")} - set(GROUPS) if folder else set()


def presets_in(folder: Path | None, group: str) -> set[str]:
    paths = (folder / group).rglob("*.yaml") if folder else ()
    return {path.relative_to(folder / group).with_suffix("").as_posix() for path in paths if folder}


def presets(group: str) -> list[str]:
    return sorted(presets_in(CONF_DIR, group) | presets_in(user_dir.get(), group))

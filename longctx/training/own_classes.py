"""The user's own loggers and callbacks. An import runs code, so a run folder, which may be anyone's, cannot order one.

Each import path that the user names is noted in the cache folder, and `--resume` imports only those.
"""

import hashlib
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from longctx.checkpoints.runs import Run
from longctx.config.schema import TARGET, Experiment
from longctx.errors import ConfigError
from longctx.files import cache_root

_OF_LIGHTNING = re.compile(r"lightning\.pytorch\.(callbacks|loggers)(\.\w+)+")


def note_own_classes(experiment: Experiment) -> None:
    """The user has chosen these settings."""
    with suppress(OSError):  # without a cache folder, `--resume` asks for the names again
        for note in map(_note_of, _own_classes(experiment).values()):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def check_own_classes(run: Run, experiment: Experiment, typed: Iterable[object]) -> None:
    """Refuse a class that only the run's files name. `typed` are the values of the command's overrides."""
    stored, typed = _own_classes(run.experiment()).values(), list(typed)
    unknown = [
        f"{key}={path}"
        for key, path in _own_classes(experiment).items()
        if path in stored and path not in typed and not _note_of(path).exists()
    ]
    if unknown:
        raise ConfigError(
            f"{run.config} would import code that you have not named on this machine. If you trust it, go on with "
            f"`{run.resume_command()} {shlex.join(unknown)}`. Otherwise remove it from that file."
        )
    note_own_classes(experiment)


def _own_classes(experiment: Experiment) -> dict[str, str]:
    """Their import paths, by the setting that names each."""
    paths = {f"callbacks.{name}.{TARGET}": config[TARGET] for name, config in experiment.callbacks.items()}
    if "." in experiment.logger.name:
        paths["logger.name"] = experiment.logger.name
    return {key: path for key, path in paths.items() if not _OF_LIGHTNING.fullmatch(path)}


def _note_of(import_path: str) -> Path:
    return cache_root() / "imports" / hashlib.sha256(import_path.encode(errors="replace")).hexdigest()[:32]

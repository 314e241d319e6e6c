"""Loggers and callbacks that can run code. A run folder, which may be anyone's, cannot order one.

Each that the user sets up is noted in the cache folder with its arguments, and `--resume` constructs only those.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longctx.checkpoints.runs import Run
from longctx.config.schema import TARGET, Experiment
from longctx.errors import ConfigError
from longctx.files import cache_root, make_private_folder

# Others of Lightning's can be told to load a pickle from a URL, or to start a program.
_HARMLESS_CALLBACK = re.compile(
    r"lightning\.pytorch\.callbacks\.(\w+\.)?(EarlyStopping|GradientAccumulationScheduler|Timer|(Rich)?ModelSummary"
    r"|(DeviceStats|LearningRate|Throughput)Monitor|(Rich|TQDM)ProgressBar)"
)
_HARMLESS_LOGGER = re.compile(r"(?i)(lightning\.pytorch\.loggers\.(\w+\.)?)?(none|csv|tensorboard)(logger)?")


class _Component(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @property
    def note(self) -> Path:
        spelled = json.dumps(self, sort_keys=True, default=str)
        return cache_root() / "imports" / hashlib.sha256(spelled.encode()).hexdigest()[:32]


def note_own_classes(experiment: Experiment) -> None:
    """The user has chosen these settings."""
    with suppress(OSError):  # without a cache folder, `--resume` asks for the names again
        for component in _needing_trust(experiment).values():
            make_private_folder(component.note.parent)
            component.note.touch()


def check_own_classes(run: Run, experiment: Experiment, typed: Iterable[object]) -> None:
    """Refuse a class that only the run's files set up. `typed` are the values of the command's overrides."""
    theirs = {each.name for each in _needing_trust(run.experiment()).values() if not each.note.exists()}
    theirs -= set(map(str, typed))
    if unknown := [f"{key}={each.name}" for key, each in _needing_trust(experiment).items() if each.name in theirs]:
        raise ConfigError(
            f"{run.config} would run code that you have not set up on this machine. If you trust it, go on with "
            f"`{run.resume_command()} {shlex.join(unknown)}`. Otherwise remove it from that file."
        )
    note_own_classes(experiment)


def _needing_trust(experiment: Experiment) -> dict[str, _Component]:
    """By the setting that names each."""
    found = {
        f"callbacks.{name}.{TARGET}": _Component(config[TARGET], config)
        for name, config in experiment.callbacks.items()
        if not _HARMLESS_CALLBACK.fullmatch(config[TARGET])
    }
    logger = experiment.logger
    if ("." in logger.name or logger.args) and not _HARMLESS_LOGGER.fullmatch(logger.name):
        found["logger.name"] = _Component(logger.name, logger.args)
    return found

"""Loggers and callbacks that can run code. A run folder may come from anyone, so it cannot ask for one.

Each that the user sets up is noted in the cache folder with its arguments, and a run's config gets only those.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longctx.checkpoints.runs import Run
from longctx.config.overrides import Override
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
    """Record that the user has set up this experiment's classes."""
    with suppress(OSError):  # without a cache folder, `--resume` asks for the names again
        for component in _needing_trust(experiment).values():
            make_private_folder(component.note.parent)
            component.note.touch()


def check_resumed_classes(run: Run, experiment: Experiment, overrides: Iterable[Override]) -> None:
    """Refuse a class that only the run's config.yaml sets up, and note the others."""
    if unknown := _untrusted(_needing_trust(run.experiment()).values(), experiment, overrides):
        raise _refusal(run.config, f"go on with `{run.resume_command()} {unknown}`")
    note_own_classes(experiment)


def check_reused_classes(config: Path, experiment: Experiment, overrides: Sequence[Override]) -> None:
    """Refuse such a class in a new run, whose --config is a file of another run."""
    replaced = {each.key for each in overrides if each.picks_preset}  # the file has no part in these sections
    stored = [each for key, each in _needing_trust(experiment).items() if key.partition(".")[0] not in replaced]
    if unknown := _untrusted(stored, experiment, overrides):
        raise _refusal(config, f"add `{unknown}`")


def _untrusted(stored: Iterable[_Component], experiment: Experiment, overrides: Iterable[Override]) -> str:
    """Return the overrides that would name the classes of `stored` which are neither noted nor typed."""
    theirs = {each.name for each in stored if not each.note.exists()}
    theirs -= {str(value) for _, value in overrides}
    return shlex.join(f"{key}={each.name}" for key, each in _needing_trust(experiment).items() if each.name in theirs)


def _refusal(config: Path, way_out: str) -> ConfigError:
    return ConfigError(
        f"{config} would run code that you have not set up on this machine. If you trust it, {way_out}. "
        "Otherwise remove it from that file."
    )


def _needing_trust(experiment: Experiment) -> dict[str, _Component]:
    """Return the classes that can run code, by the setting that names each."""
    found = {
        f"callbacks.{name}.{TARGET}": _Component(config[TARGET], config)
        for name, config in experiment.callbacks.items()
        if not _HARMLESS_CALLBACK.fullmatch(config[TARGET])
    }
    logger = experiment.logger
    if ("." in logger.name or logger.args) and not _HARMLESS_LOGGER.fullmatch(logger.name):
        found["logger.name"] = _Component(logger.name, logger.args)
    return found

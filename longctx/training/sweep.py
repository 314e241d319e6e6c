"""`train --multirun`: a run for each combination of settings. Run again, it goes on where it stopped."""

import gc
import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longctx.checkpoints.runs import RUNS, Run
from longctx.config.overrides import Override, flattened
from longctx.config.schema import Experiment
from longctx.errors import CheckpointError, ConfigError, LongctxError, TrainingError
from longctx.files import read_versioned, remove, write_json
from longctx.sharding import ranks
from longctx.tasks import task_for
from longctx.training.own_classes import note_own_classes
from longctx.training.run_comparison import RunComparison, compare_runs, default_plot
from longctx.training.train import Trained, resume, train

log = logging.getLogger(__name__)


FORMAT_VERSION = 1
_SWEEP_FILE = "sweep.json"


def run_sweep(experiments: Mapping[str, Experiment], arguments: Sequence[str], *, force: bool) -> RunComparison:
    """Train the named experiments in turn, under their `run_dir` or else in a folder named after `arguments`."""
    first = next(iter(experiments.values()))
    folder = Path(first.run_dir or RUNS / f"sweep-{zlib.crc32(repr(sorted(arguments)).encode()):08x}").expanduser()
    for experiment in experiments.values():  # a mistake in the last should not wait for the first
        task_for(experiment).check_new_run()
    if len({(each.devices, each.trainer.num_nodes, each.trainer.accelerator) for each in experiments.values()}) > 1:
        raise ConfigError("The runs of a sweep share their processes. Give all the same devices, or run them apart.")
    ranks.launch(first.trainer.accelerator, first.devices, first.trainer.num_nodes, first.trainer.timeout_minutes)
    runs, received = list[Run](), None
    for number, (name, experiment) in enumerate(experiments.items(), 1):
        log.info("Run %d of %d: %s", number, len(experiments), name)
        if runs:
            gc.collect()  # the last run's Trainer and model form a cycle, and this run needs their room
        runs.append(Run(folder / name))
        try:
            received = _train_or_resume(runs[-1], experiment, force).stopped_by_signal
        except TrainingError as error:
            if ranks.world_size() > 1:  # the other ranks have left
                raise
            log.warning("%s: %s", name, error)
        if received:
            break
    return replace(ranks.on_rank_zero(lambda: compare_runs(runs, default_plot(runs))), stopped_by_signal=received)


def _train_or_resume(run: Run, experiment: Experiment, force: bool) -> Trained:
    """The sweep notes the settings as they were asked for, since a run's own config has them resolved."""
    path, asked = run.folder.parent / _SWEEP_FILE, experiment.replace(run_dir=None).anchored().to_dict()
    noted = ranks.on_rank_zero(lambda: _read_notes(path, force))
    note = partial(_write_notes, path, noted | {run.folder.name: asked})

    def make_way() -> None:
        """Remove the old run first, so that a kill cannot leave it noted under the new settings."""
        if run.folder.exists():
            remove(run.folder)
        note()

    if force or not ranks.on_rank_zero(run.manifest.is_file) or run.folder.name not in noted:
        return train(experiment.replace(run_dir=str(run.folder)), force=force, before_folder=make_way)
    before, now = dict(flattened(Experiment.parse(noted[run.folder.name]).to_dict())), dict(flattened(asked))
    keys = [key for key in before | now if before.get(key) != now.get(key) or key.startswith("trainer.")]
    note_own_classes(experiment)
    trained = resume(run.folder, [Override(key, now.get(key)) for key in keys])  # it refuses what may not change
    ranks.on_rank_zero(note)
    return trained


def _read_notes(path: Path, force: bool) -> dict[str, Any]:
    """With `force`, damaged notes do not matter: every run is made anew."""
    with suppress(LongctxError) if force else nullcontext():
        if path.exists():
            header = read_versioned(path, FORMAT_VERSION)
            if header.get("checksum") != _checksum(header.get("runs")):
                raise CheckpointError(
                    f"{path} is damaged: it fails its checksum. Restore it, go on with each run by --resume, "
                    "or pass --force to start the sweep again."
                )
            return dict(header["runs"])
    return {}


def _write_notes(path: Path, runs: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": FORMAT_VERSION, "checksum": _checksum(runs), "runs": runs})


def _checksum(runs: object) -> int:
    return zlib.crc32(json.dumps(runs, sort_keys=True).encode())

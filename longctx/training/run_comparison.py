"""`longctx runs`: the settings in which runs differ, and their results."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.checkpoints.runs import RUNS, Run
from longctx.config.overrides import flattened
from longctx.display.plots import plot_runs
from longctx.errors import CheckpointError
from longctx.files import read_lines
from longctx.tasks import task_for


@dataclass(frozen=True)
class RunComparison:
    plot: Path
    runs: list[dict[str, Any]]
    stopped_by_signal: int | None = None


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run, or a folder of runs and sweeps. By default that is runs/."""
    folders = []
    for path in paths or [RUNS]:
        manifests = sorted(chain.from_iterable(path.expanduser().glob(f"{'*/' * depth}run.json") for depth in range(3)))
        if not manifests:
            raise CheckpointError(f"There is no run in {path}. Name a run's folder, or train one with `longctx train`.")
        folders += [manifest.parent for manifest in manifests]
    return [Run(folder) for folder in dict.fromkeys(folders)]


def default_plot(runs: Sequence[Run]) -> Path:
    return Path(os.path.relpath(os.path.commonpath([run.folder.resolve().parent for run in runs]))) / "loss_curves.png"


def compare_runs(runs: Sequence[Run], plot: Path) -> RunComparison:
    settings = [dict(flattened(run.experiment().replace(run_dir=None).to_dict())) for run in runs]
    keys = dict.fromkeys(chain.from_iterable(settings))
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    metrics, rows = {str(run.folder): read_lines(run.metrics) for run in runs}, []
    for run, own, (name, records) in zip(runs, settings, metrics.items(), strict=True):
        # An earlier step's validation would pass for the last one's.
        last = (record for record in records if record["step"] == records[-1]["step"])
        latest = {key: value for record in last for key, value in record.items()}
        results = {key: latest.get(key) for key in ("step", "train_loss", "val_loss", "tokens_per_second")}
        rows.append({"run": name, **{key: own.get(key) for key in differing}, "finished": _is_finished(run), **results})
    plot_runs(metrics, plot)
    return RunComparison(plot, rows)


def _is_finished(run: Run) -> bool:
    return max(run.steps(), default=0) >= task_for(run.experiment()).stages()[-1].steps.stop

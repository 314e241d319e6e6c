"""The layout of a run folder."""

import shlex
from contextlib import suppress
from pathlib import Path

from longctx.config.schema import Experiment
from longctx.config.yaml_file import read_yaml
from longctx.errors import CheckpointError
from longctx.files import read_versioned
from longctx.models.config import resolve_aliases

FORMAT_VERSION = 1
RUNS = Path("runs")
KEEP_FILE = "keep.txt"
REPORT_FILE = "report.json"  # in a checkpoint, if its task has findings
RESUME_FOLDER = "resume"  # in a checkpoint, for the optimizer's state


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = folder / "run.json"
        self.config = folder / "config.yaml"
        self.metrics = folder / "metrics.jsonl"
        self.loss_plot = folder / "loss.png"
        self.validation_text = folder / "validation.jsonl"
        self.validation_records = folder / "validation_records.jsonl"
        self.tokenizer = folder / "tokenizer"

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:07d}"

    def results(self, step: int) -> Path:
        return self.folder / "results" / self.checkpoint(step).name

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("checkpoints/step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal() and f"{int(number):07d}" == number)

    def resume_command(self, step: int | None = None) -> str:
        return shlex.join(["longctx", "train", "--resume", str(self.folder if step is None else self.checkpoint(step))])

    def restart_command(self, step: int | None = None) -> str:
        """The command for a new run from these weights, with this run's data and settings."""
        weights = self.folder if step is None else self.checkpoint(step)
        settings = [f"checkpoint={weights}", "run_dir=null", "trainer.stop_at=null"]
        return shlex.join(["longctx", "train", "--config", str(self.config), *settings])

    def experiment(self) -> Experiment:
        read_versioned(self.manifest, FORMAT_VERSION)
        file = read_yaml(self.config)
        with file.naming_lines():
            experiment = Experiment.parse(file.values)
            return experiment.replace(model=resolve_aliases(experiment.model))

    def newest_checkpoint(self) -> Path:
        read_versioned(self.manifest, FORMAT_VERSION)
        if not (steps := self.steps()):
            raise CheckpointError(f"{self.folder} has no checkpoint yet. Go on with `{self.resume_command()}`.")
        return self.checkpoint(steps[-1])


def run_of(path: Path) -> Run | None:
    """The run that `path` is, or is a checkpoint of."""
    folders = [path, path.resolve().parent.parent] if path.resolve().parent.name == "checkpoints" else [path]
    return next((Run(folder) for folder in folders if Run(folder).manifest.is_file()), None)


def keep(checkpoint: Path) -> None:
    """If this is a run's checkpoint, spare it from that run's `keep_last`."""
    if run_of(checkpoint) is not None:
        with suppress(OSError):  # a run that cannot be written to is not pruned either
            (checkpoint / KEEP_FILE).write_text("An adapter was trained on this checkpoint, and needs it.\n")


def newest_run() -> Run | None:
    """The run under runs/ that saved a checkpoint last."""
    saved = [run for run in (Run(manifest.parent) for manifest in RUNS.glob("*/run.json")) if run.steps()]
    return max(saved, key=lambda run: run.checkpoint(run.steps()[-1]).stat().st_mtime_ns, default=None)

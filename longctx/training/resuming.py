"""From `--resume` and its overrides to the settings and the checkpoint to go on from."""

import logging
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from longctx.checkpoints.checksums import check_checksums
from longctx.checkpoints.optimizer_state import read_metadata
from longctx.checkpoints.runs import RESUME_FOLDER, Run, run_of
from longctx.config.compose import recompose
from longctx.config.overrides import Override, parse_overrides
from longctx.config.schema import Experiment
from longctx.errors import CheckpointError, ConfigError, LongctxError
from longctx.loading.sources import lasting_name
from longctx.models.registry import parse_model_config
from longctx.tasks import task_for
from longctx.training.manifest import RunManifest
from longctx.training.own_classes import check_resumed_classes

log = logging.getLogger(__name__)

# A preset leaves these to the tokenizer and the data.
_SETTLED_AT_THE_START = ("vocab_size", "max_position_embeddings", "bos_token_id", "eos_token_ids", "pad_token_id")


def run_to_resume(folder: Path) -> Run:
    if (run := run_of(folder)) is None:
        raise CheckpointError(
            f"{folder} is not a run folder: it has no run.json. If the run was killed before it had one, start it "
            "again. To train on from a model, use checkpoint=."
        )
    return run


def resumed_experiment(run: Run, manifest: RunManifest, overrides: Sequence[Override]) -> Experiment:
    stored = run.experiment()
    if refused := dict(overrides).keys() & {"experiment", "run_dir"}:
        raise ConfigError(f"{min(refused)} cannot be set on --resume, which goes on with {run.config}. Drop it.")
    # A pause applies to the command that asked for it, and the number of ranks to the strategy.
    resets = ["trainer.stop_at=null", "trainer.max_minutes=null"]
    if "strategy" in dict(overrides):
        resets += ["trainer.devices=null", "trainer.num_nodes=1"]
    experiment = recompose(stored, [*parse_overrides(resets), *overrides])
    if experiment.trainer.precision == "auto":  # it stays what it became, on any machine
        experiment = experiment.replace(trainer=experiment.trainer.replace(precision=stored.trainer.precision))
    model = parse_model_config(experiment.model)
    if "model" in dict(overrides):
        model = model.with_defaults(**{name: stored.model.get(name) for name in _SETTLED_AT_THE_START})
    start = experiment.checkpoint and lasting_name(experiment.checkpoint)
    experiment = experiment.anchored().replace(model=model.to_dict(), checkpoint=start, run_dir=str(run.folder))
    manifest.check_settings(run, experiment)
    check_resumed_classes(run, experiment, overrides)
    if experiment.trainer.max_steps != (before := Experiment.parse(manifest.settings)).trainer.max_steps:
        _check_new_end(run, before, experiment)
    return experiment


def step_to_resume(run: Run, named: Path) -> int:
    """The newest checkpoint's step. An earlier one may be named if all after it are damaged; those are set aside."""
    steps = run.steps()
    wanted = next((step for step in steps if run.checkpoint(step).resolve() == named.resolve()), None)
    if wanted is None and named.resolve() != run.folder.resolve():
        raise CheckpointError(f"{named} is no checkpoint of its run. Go on with `{run.resume_command()}`.")
    if not steps:
        return 0
    wanted = wanted or steps[-1]
    whole = next((step for step in reversed(steps) if not _damage(run, step)), None)
    if whole is None or whole < wanted:
        way_out = (
            f"Go on from step {whole}, the newest that is whole, with `{run.resume_command(whole)}`."
            if whole
            else f"No earlier one is whole. Restore it, or move {run.checkpoint(0).parent} away to start from step 0."
        )
        raise CheckpointError(f"{run.checkpoint(wanted)} is damaged. {_damage(run, wanted)}\n{way_out}")
    if whole > wanted:
        raise CheckpointError(
            f"A run resumes from its newest whole checkpoint, of step {whole}. Give that, or start a new run from "
            f"this one with `{run.restart_command(wanted)}`."
        )
    for damaged in (run.checkpoint(step) for step in steps if step > wanted):
        names = (damaged.with_name(f"damaged-{number}-{damaged.name}") for number in count(1))
        log.warning("%s is now %s.", damaged, damaged.rename(next(name for name in names if not name.exists())))
    return wanted


def _damage(run: Run, step: int) -> str:
    try:
        check_checksums(run.checkpoint(step))
        read_metadata(run.checkpoint(step) / RESUME_FOLDER)
    except (LongctxError, OSError) as error:
        return str(error)
    return ""


def _check_new_end(run: Run, before: Experiment, after: Experiment) -> None:
    done = max(run.steps(), default=0)
    starts = [
        [stage.steps.start for stage in task_for(each).stages() if stage.steps.start < done] for each in (before, after)
    ]
    if starts[0] != starts[1]:
        raise ConfigError(
            f"{run.folder} has stages, which trainer.max_steps would move from under it. Keep it at "
            f"{before.trainer.max_steps}, or start a new run from these weights with `{run.restart_command()}`."
        )
    if before.optim.decay_steps is None:
        ends = after.trainer.max_steps, before.trainer.max_steps
        log.warning("The learning rate now decays until step %d, not %d.", *ends)

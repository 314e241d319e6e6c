"""Starting a run and resuming one."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.native import read_native
from longctx.checkpoints.opening import is_remote
from longctx.checkpoints.runs import Run, run_of
from longctx.config.compose import recompose
from longctx.config.overrides import only_in, parse_overrides
from longctx.config.schema import Experiment
from longctx.data.corpus import Corpus, open_corpus
from longctx.data.tokenizers import open_tokenizer
from longctx.display.plots import plot_losses
from longctx.errors import CheckpointError, ConfigError
from longctx.hardware import pick_device
from longctx.loading import build, starting_point
from longctx.models.config import ModelConfig
from longctx.planning import check_training_fits, planned_config
from longctx.training import run_folder

log = logging.getLogger(__name__)

# What a resumed run may change: none of it alters the samples or the model.
_RESUMABLE = (
    "trainer",
    "strategy",
    "logger",
    "data.micro_batch_size",
    "model.activation_checkpointing",
    "model.backend",
)


@dataclass(frozen=True)
class Trained:
    run_dir: Path
    checkpoint: Path
    step: int
    train_loss: float | None
    val_loss: float | None
    seconds: float
    stopped_by_signal: int | None = None


def train(experiment: Experiment, *, force: bool = False) -> Trained:
    began = time.monotonic()
    _check_trainable(planned_config(experiment), experiment)
    run = run_folder.choose_folder(experiment, force=force)
    if experiment.checkpoint and Path(experiment.checkpoint).resolve().is_relative_to(run.folder.resolve()):
        raise CheckpointError(f"{run.folder} holds the checkpoint that this run starts from. Name another run_dir.")
    check_training_fits(experiment)
    start = starting_point(experiment)
    start = start.with_settings({"max_position_embeddings": _length_after(start.config, experiment)})
    corpus = open_corpus(experiment.data, start.tokenizer(), parse_special=experiment.tokenizer.parse_special)
    experiment = _resolved(experiment, start.config, run)
    run_folder.create(run, experiment, corpus, force=force)
    with run_folder.claim(run):
        return _go_on(run, experiment, start, corpus, 0, began)


def resume(folder: Path, overrides: Sequence[str] = ()) -> Trained:
    began = time.monotonic()
    if (run := run_of(folder)) is None:
        raise CheckpointError(
            f"{folder} is not a run folder: it has no run.json. To train on from a model, use checkpoint=."
        )
    if folder.resolve() not in (run.folder.resolve(), *(run.checkpoint(step).resolve() for step in run.steps()[-1:])):
        raise CheckpointError(
            f"A run resumes from its newest checkpoint. Give {run.folder}, or use checkpoint={folder}."
        )
    parsed, stored = parse_overrides(overrides), run.experiment()
    only_in(_RESUMABLE, parsed, "a resumed run keeps its model, data and optimizer")
    # A pause applies to the command that asked for it.
    experiment = recompose(stored, [*parse_overrides(["trainer.stop_at=null", "trainer.max_minutes=null"]), *parsed])
    if experiment.trainer.max_steps != stored.trainer.max_steps and stored.optim.decay_steps is None:
        log.warning(
            "The learning rate now decays until step %d, not %d.",
            experiment.trainer.max_steps,
            stored.trainer.max_steps,
        )

    from longctx.training.checkpointing import naming_damage

    with run_folder.claim(run):
        step, tokenizer = max(run.steps(), default=0), open_tokenizer(str(run.tokenizer))
        check_training_fits(experiment.replace(checkpoint=None))
        corpus = open_corpus(experiment.data, tokenizer, parse_special=experiment.tokenizer.parse_special)
        run_folder.check_same_data(run, corpus)
        with naming_damage(run, step):
            start = read_native(run.checkpoint(step)) if step else starting_point(experiment, tokenizer)
        if step >= _last_step(experiment):
            log.info("%s has reached step %d. Raise trainer.max_steps to train on.", run.folder, step)
            return _summary(run, began)
        run_folder.save_config(run, experiment)
        run_folder.rewind(run, step)
        return _go_on(run, experiment, start.with_settings(experiment.model), corpus, step, began)


def _go_on(run: Run, experiment: Experiment, start: Checkpoint, corpus: Corpus, step: int, began: float) -> Trained:
    from longctx.training.fit import fit  # Lightning takes seconds to import, and a mistake should not wait for it

    model = build(start.with_settings({"dtype": "fp32"}), pick_device(experiment.trainer.accelerator))
    try:
        received = fit(run, experiment, model, corpus, range(step, _last_step(experiment)), start.generation)
    finally:
        plot_losses(run_folder.read_metrics(run), run.loss_plot)
    if run.steps()[-1] < experiment.trainer.max_steps:
        log.info("Paused. Go on with: longctx train --resume %s", run.folder)
    return _summary(run, began, received)


def _summary(run: Run, began: float, received: int | None = None) -> Trained:
    latest = {name: value for record in run_folder.read_metrics(run) for name, value in record.items()}
    losses = latest.get("train_loss"), latest.get("val_loss")
    return Trained(run.folder, run.newest_checkpoint(), run.steps()[-1], *losses, time.monotonic() - began, received)


def _last_step(experiment: Experiment) -> int:
    return min(experiment.trainer.max_steps, experiment.trainer.stop_at or experiment.trainer.max_steps)


def _check_trainable(config: ModelConfig, experiment: Experiment) -> None:
    seq_len, limit = experiment.data.seq_len, config.position_limit
    if limit is not None and seq_len > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} exceeds the model's table of {limit} positions. Use at most {limit}."
        )
    for name in ("dtype", "compute_dtype"):
        if getattr(config, name) not in ("auto", "fp32"):
            raise ConfigError(
                f"model.{name}={getattr(config, name)} cannot train: small updates would round away. "
                "Use trainer.precision=bf16, which keeps fp32 weights."
            )


def _length_after(config: ModelConfig, experiment: Experiment) -> int | None:
    """Training on longer samples raises the length that a model counts as trained for."""
    seq_len = experiment.data.seq_len
    return seq_len if seq_len > (config.trained_length or seq_len) else config.max_position_embeddings


def _resolved(experiment: Experiment, config: ModelConfig, run: Run) -> Experiment:
    """Spell out what was left open, and make paths absolute, so that the run resumes from any directory."""

    def absolute(paths: list[str] | None) -> list[str] | None:
        return paths and [str(Path(path).expanduser().absolute()) for path in paths]

    data, checkpoint = experiment.data, experiment.checkpoint
    return experiment.replace(
        model=config.to_dict(),
        run_dir=str(run.folder),
        checkpoint=checkpoint
        if checkpoint is None or is_remote(checkpoint)
        else str(Path(checkpoint).expanduser().absolute()),
        data=data.replace(path=absolute(data.path), val_path=absolute(data.val_path)),
    )

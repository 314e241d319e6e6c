"""Starting a run and resuming one."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import REPORT_FILE, Run, run_of
from longctx.config.compose import recompose
from longctx.config.overrides import only_in, parse_overrides
from longctx.config.schema import Experiment
from longctx.config.stages import stages_of
from longctx.data.chat_labels import ChatLabeller
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus, corpus_for
from longctx.data.tokenizers import Tokenizer, open_tokenizer
from longctx.display.console import is_first_rank
from longctx.display.plots import plot_losses
from longctx.errors import CheckpointError, ConfigError
from longctx.evaluation.exam import Exam
from longctx.files import read_json_object
from longctx.hardware import training_dtype
from longctx.loading import starting_point
from longctx.models.config import ModelConfig
from longctx.models.lora import trained_in_full
from longctx.models.registry import parse_model_config, skeleton
from longctx.opening import lasting_name, open_checkpoint
from longctx.planning.memory import check_training_fits
from longctx.planning.sizes import planned_config
from longctx.sharding import ranks
from longctx.sharding.cuts import check_divides
from longctx.sharding.ranks import on_first_rank
from longctx.training import run_folder
from longctx.training.beacons import check_beacons, shortest_useful
from longctx.training.tasks import check_task, exam_for, fit_for_task, stored_for_training

log = logging.getLogger(__name__)

# What a resumed run may change: none of it alters the samples or the model.
_RESUMABLE = (
    "trainer",
    "strategy",
    "logger",
    "eval",
    "data.micro_batch_size",
    "model.activation_checkpointing",
    "model.backend",
    "model.autotune",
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
    validation: dict[str, float] | None = None  # the scores of held-out records
    layers: list[dict[str, Any]] | None = None  # how well the routers choose
    batches: list[dict[str, Any]] | None = None


def train(experiment: Experiment, *, force: bool = False) -> Trained:
    began = time.monotonic()
    if experiment.task.tunes and experiment.checkpoint is None:
        raise ConfigError(f"task={experiment.task.name} needs a trained model. Name it with checkpoint=MODEL.")
    for stage in stages_of(experiment):
        _check_trainable(planned_config(stage.experiment), stage.experiment)
    device = _launch(experiment)
    with ExitStack() as stack:
        run = on_first_rank(lambda: run_folder.choose_folder(experiment, force=force))
        start, corpus = _first_rank_first(lambda: _open_inputs(experiment))
        resolved = _resolved(experiment, start.config, run)
        on_first_rank(lambda: check_task(resolved, start, corpus))
        exam = ranks.on_every_rank(lambda: exam_for(resolved, start, corpus))
        on_first_rank(lambda: run_folder.create(run, resolved, corpus, force=force))
        on_first_rank(lambda: stack.enter_context(run_folder.claim(run)))
        return _go_on(run, resolved, start, corpus, exam, 0, device, began)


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
    # A pause applies to the command that asked for it, and the number of ranks to the strategy.
    resets = ["trainer.stop_at=null", "trainer.max_minutes=null"]
    if any(override.key == "strategy" for override in parsed):
        resets += ["trainer.devices=null", "trainer.num_nodes=1"]
    experiment = recompose(stored, [*parse_overrides(resets), *parsed])
    if experiment.trainer.max_steps != stored.trainer.max_steps and stored.optim.decay_steps is None:
        log.warning(
            "The learning rate now decays until step %d, not %d.",
            experiment.trainer.max_steps,
            stored.trainer.max_steps,
        )

    if experiment.trainer.max_steps != stored.trainer.max_steps and _moves_a_stage(run, stored, experiment):
        raise ConfigError(
            f"{run.folder} has stages, which trainer.max_steps would move from under it. Drop that override, "
            f"or start a new run from these weights with checkpoint={run.folder}."
        )
    _check_trainable(parse_model_config(experiment.model), experiment)
    device = _launch(experiment.replace(checkpoint=None))
    with ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(run_folder.claim(run)))
        step = max(run.steps(), default=0)
        start, corpus = _first_rank_first(lambda: _reopen_inputs(run, experiment, step))
        if step >= _last_step(experiment):
            log.info("%s has reached step %d. Raise trainer.max_steps to train on.", run.folder, step)
            return _summary(run, began)
        exam = ranks.on_every_rank(lambda: exam_for(experiment, start, corpus))
        on_first_rank(lambda: run_folder.rewind(run, experiment, step))
        return _go_on(run, experiment, start, corpus, exam, step, device, began)


def _moves_a_stage(run: Run, before: Experiment, after: Experiment) -> bool:
    """Whether the steps that are done would fall into other stages."""
    done = max(run.steps(), default=0)
    starts = [[stage.steps.start for stage in stages_of(each) if stage.steps.start < done] for each in (before, after)]
    return starts[0] != starts[1]


def _launch(experiment: Experiment) -> torch.device:
    if is_first_rank():
        for stage in stages_of(experiment):
            check_training_fits(stage.experiment)
    return ranks.launch(experiment.trainer.accelerator, experiment.devices, experiment.trainer.num_nodes)


def _first_rank_first(open_inputs: Callable[[], tuple[Checkpoint, Corpus]]) -> tuple[Checkpoint, Corpus]:
    """The first rank fills the caches and meets any mistake. The others then only have to open them."""
    opened: list[tuple[Checkpoint, Corpus]] = []
    on_first_rank(lambda: opened.append(open_inputs()))
    start, corpus = ranks.on_every_rank(lambda: opened[0] if opened else open_inputs())
    ranks.check_same_model(start.name)
    return start, corpus


def _corpus(experiment: Experiment, config: ModelConfig, tokenizer: Tokenizer) -> Corpus:
    return corpus_for(experiment, tokenizer, shortest=shortest_useful(config, experiment))


def _open_inputs(experiment: Experiment) -> tuple[Checkpoint, Corpus]:
    start = starting_point(experiment)
    corpus, stops = _corpus(experiment, start.config, start.tokenizer()), start.config.eos_token_ids
    chats = experiment.data.chat_template != "hf" or (isinstance(corpus, RecordCorpus) and corpus.has_conversations)
    if chats and (end := ChatLabeller(corpus.tokenizer).end_id) not in (None, *stops):
        start = start.with_settings({"eos_token_ids": [*stops, end]})  # so that an export stops where replies end
    return start, corpus


def _reopen_inputs(run: Run, experiment: Experiment, step: int) -> tuple[Checkpoint, Corpus]:
    from longctx.training.checkpointing import naming_damage

    tokenizer = open_tokenizer(str(run.tokenizer))
    corpus = _corpus(experiment, parse_model_config(experiment.model), tokenizer)
    run_folder.check_same_data(run, corpus)
    with naming_damage(run, step):
        return _saved(run, step, experiment) if step else starting_point(experiment, tokenizer), corpus


def _saved(run: Run, step: int, experiment: Experiment) -> Checkpoint:
    saved = open_checkpoint(run.checkpoint(step))
    return saved.with_settings(
        {name: experiment.model[name] for name in saved.config.RUNTIME_KEYS & {*experiment.model}}
    )


def _go_on(
    run: Run,
    experiment: Experiment,
    start: Checkpoint,
    corpus: Corpus,
    exam: Exam | None,
    step: int,
    device: torch.device,
    began: float,
) -> Trained:
    from longctx.training.fit import fit  # Lightning takes seconds to import, and a mistake should not wait for it

    received, deadline = None, time.monotonic() + 60 * (experiment.trainer.max_minutes or math.inf)
    try:
        for stage in stages_of(experiment):
            if not (steps := range(step, min(stage.steps.stop, _last_step(experiment)))):
                continue
            if experiment.stages:
                corpus = _corpus(stage.experiment, start.config, corpus.tokenizer)
            if step == stage.steps.start:
                start = fit_for_task(_saved(run, step, experiment) if step else start, stage.experiment, corpus)
            stored = stored_for_training(start, training_dtype(stage.experiment.trainer.precision, device))
            received = fit(run, stage, stored, corpus, exam, steps, deadline, device)
            step, late = on_first_rank(lambda: (run.steps()[-1], time.monotonic() > deadline))
            if received or late or step < stage.steps.stop:
                break
    finally:
        if ranks.rank() == 0:
            plot_losses(run_folder.read_metrics(run), run.loss_plot)
    result = on_first_rank(lambda: _summary(run, began, received))
    if result.step < stages_of(experiment)[-1].steps.stop:
        log.info("Paused. Go on with: longctx train --resume %s", run.folder)
    return result


def _summary(run: Run, began: float, received: int | None = None) -> Trained:
    latest = {name: value for record in run_folder.read_metrics(run) for name, value in record.items()}
    losses = latest.get("train_loss"), latest.get("val_loss")
    checkpoint = run.newest_checkpoint()
    report = read_json_object(checkpoint / REPORT_FILE) if (checkpoint / REPORT_FILE).is_file() else {}
    scores = {name[4:]: value for name, value in latest.items() if name.startswith("val_") and name != "val_loss"}
    seconds = time.monotonic() - began
    return Trained(run.folder, checkpoint, run.steps()[-1], *losses, seconds, received, scores or None, **report)


def _last_step(experiment: Experiment) -> int:
    last = stages_of(experiment)[-1].steps.stop
    return min(last, experiment.trainer.stop_at or last)


def _check_trainable(config: ModelConfig, experiment: Experiment) -> None:
    seq_len, limit = experiment.data.seq_len, config.position_limit
    if limit is not None and seq_len > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} exceeds the model's table of {limit} positions. Use at most {limit}."
        )
    check_divides(skeleton(config), experiment.mesh.tensor, "Use one as strategy.tensor_parallel, or strategy=fsdp.")
    if limit is not None and seq_len + -seq_len % (slices := experiment.mesh.context) > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} does not split over {slices} ranks within the model's {limit} positions. "
            f"Try {seq_len - seq_len % slices}."
        )
    if experiment.mesh.context > 1 and config.depends_on_call_length:
        raise ConfigError("Dynamic RoPE would differ between the slices of a sequence. Use another model.rope_method.")
    check_beacons(config, experiment)
    if config.device_map != "none":
        raise ConfigError("model.device_map is for generating and scoring. To spread training, use strategy=fsdp.")
    if config.load_in_4_bit and experiment.task.adapter is None:
        raise ConfigError("Weights in four bits cannot learn. Use task=lora, or drop model.load_in_4_bit.")
    trained_in_full(skeleton(config), experiment.task)
    for name in ("compute_dtype",) if experiment.task.adapter else ("dtype", "compute_dtype"):
        if getattr(config, name) not in ("auto", "fp32"):
            raise ConfigError(
                f"model.{name}={getattr(config, name)} cannot train: small updates would round away. "
                "Use trainer.precision=bf16, which keeps fp32 weights."
            )


def _resolved(experiment: Experiment, config: ModelConfig, run: Run) -> Experiment:
    """Spell out what was left open, and make paths absolute, so that the run resumes from any directory."""

    def absolute(paths: list[str] | None) -> list[str] | None:
        return paths and [str(Path(path).expanduser().absolute()) for path in paths]

    data, checkpoint, log_path = experiment.data, experiment.checkpoint, experiment.eval.log_path
    return experiment.replace(
        model=config.to_dict(),
        run_dir=str(run.folder),
        checkpoint=checkpoint and lasting_name(checkpoint),
        eval=experiment.eval.replace(log_path=log_path and str(Path(log_path).expanduser().absolute())),
        data=data.replace(path=absolute(data.path), val_path=absolute(data.val_path)),
    )

"""Starting a run and resuming one."""

import gc
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import REPORT_FILE, Run
from longctx.config.overrides import Override
from longctx.config.schema import Experiment
from longctx.data.chat_labels import ChatLabeller
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus
from longctx.data.source_files import known_digests
from longctx.display.console import is_rank_zero
from longctx.display.plots import plot_losses
from longctx.errors import NoRoomError, ResourceError
from longctx.evaluation.metrics_log import check_log
from longctx.evaluation.qa import QADataset
from longctx.files import read_json_object, read_lines, remove_abandoned
from longctx.loading.sources import lasting_name, open_checkpoint
from longctx.models.config import ModelConfig
from longctx.models.registry import parse_model_config
from longctx.planning.disk import check_disk
from longctx.planning.fitting import check_training_fits
from longctx.sharding import ranks
from longctx.sharding.ranks import on_rank_zero
from longctx.system.allocator import returning_freed_memory
from longctx.system.hardware import DTYPE_NAMES, training_dtype
from longctx.tasks import task_for
from longctx.tokenizers import Tokenizer, open_tokenizer
from longctx.training import run_folder
from longctx.training.advice import warn_of_likely_mistakes
from longctx.training.manifest import RunManifest
from longctx.training.own_classes import note_own_classes
from longctx.training.resuming import resumed_experiment, run_to_resume, step_to_resume
from longctx.training.validation_questions import qa_dataset_for

log = logging.getLogger(__name__)

_Inputs = TypeVar("_Inputs")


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
    val_loss_at_start: float | None = None  # of a fine-tune


def train(experiment: Experiment, *, force: bool = False, before_folder: Callable[[], None] = lambda: None) -> Trained:
    """Start a run. Rank 0 calls `before_folder` once every check has passed."""
    began = time.monotonic()
    task_for(experiment).check_new_run()
    warn_of_likely_mistakes(task_for(experiment))
    device = _launch(experiment)
    experiment = _with_precision(experiment, device)
    with ExitStack() as stack:
        on_rank_zero(lambda: run_folder.check_new(experiment, force=force))
        start, corpus = _rank_zero_first(lambda: _open_inputs(experiment))
        ranks.check_same_model(start.name)
        # A run that is named as the start stands for its newest checkpoint, which may be another by tomorrow.
        pinned = experiment.checkpoint and lasting_name(start.name)
        resolved = experiment.anchored().replace(model=start.config.to_dict(), checkpoint=pinned)
        on_rank_zero(lambda: task_for(resolved).check_data(start, corpus))
        on_rank_zero(lambda: _check_components(resolved))
        on_rank_zero(lambda: check_disk(task_for(resolved.replace(checkpoint=None))))
        qa = ranks.on_every_rank(lambda: qa_dataset_for(resolved, start, corpus))
        on_rank_zero(before_folder)
        note_own_classes(resolved)
        run = on_rank_zero(lambda: run_folder.create(resolved, corpus, device.type, force=force))
        on_rank_zero(lambda: stack.enter_context(run_folder.claim(run)))
        return _run_stages(run, resolved.replace(run_dir=str(run.folder)), start, corpus, qa, 0, device, began)


def resume(folder: Path, overrides: Sequence[Override] = ()) -> Trained:
    began, run = time.monotonic(), run_to_resume(folder)
    manifest = RunManifest.read(run)
    experiment = resumed_experiment(run, manifest, overrides)
    task = task_for(experiment)
    task.check_model(parse_model_config(experiment.model))
    device = _launch(experiment.replace(checkpoint=None))
    experiment = _with_precision(experiment, device)
    with ExitStack() as stack:
        on_rank_zero(lambda: stack.enter_context(run_folder.claim(run)))
        step = on_rank_zero(lambda: step_to_resume(run, folder))
        start, corpus = _rank_zero_first(lambda: _reopen_inputs(run, manifest, experiment, step))
        ranks.check_same_model(start.name)
        on_rank_zero(lambda: manifest.check_base(run, experiment))
        if step >= task.last_step:
            log.info("%s has reached step %d. Raise trainer.max_steps to train on.", run.folder, step)
            return _summary(run, began)
        qa = ranks.on_every_rank(lambda: qa_dataset_for(experiment, start, corpus))
        on_rank_zero(lambda: _check_components(experiment))
        on_rank_zero(lambda: remove_abandoned(run.checkpoint(step).parent, only_writer=True))
        on_rank_zero(lambda: check_disk(task_for(experiment.replace(checkpoint=None)), run))
        if experiment.trainer.accelerator == "auto" and manifest.accelerator not in (None, device.type):
            log.warning("%s has trained on %s, and goes on on %s.", run.folder, manifest.accelerator, device.type)
        on_rank_zero(lambda: run_folder.rewind(run, manifest.replace(accelerator=device.type), experiment, step))
        return _run_stages(run, experiment, start, corpus, qa, step, device, began)


def _check_components(experiment: Experiment) -> None:
    check_log(experiment.eval.log_path)
    if experiment.logger.name != "none" or experiment.callbacks:
        from longctx.training.components import check_logger, new_callbacks  # it imports Lightning

        new_callbacks(experiment.callbacks)
        check_logger(experiment.logger)


def _with_precision(experiment: Experiment, device: torch.device) -> Experiment:
    """The run stores what `auto` became, since another machine would choose otherwise."""
    precision = DTYPE_NAMES[training_dtype(experiment.trainer.precision, device)]
    return experiment.replace(trainer=experiment.trainer.replace(precision=ranks.all_gather_object(precision)[0]))


def _launch(experiment: Experiment) -> torch.device:
    if is_rank_zero():
        for stage in task_for(experiment).stages():
            check_training_fits(stage.experiment)
    settings = experiment.trainer
    return ranks.launch(settings.accelerator, experiment.devices, settings.num_nodes, settings.timeout_minutes)


def _rank_zero_first(open_inputs: Callable[[], _Inputs]) -> _Inputs:
    """Rank 0 hashes the data, fills the caches and meets any mistake. The others then only have to open them."""
    opened: list[_Inputs] = []
    with known_digests(digests := dict[Path, str]()):
        on_rank_zero(lambda: opened.append(open_inputs()))
        digests.update(on_rank_zero(lambda: digests))
        return ranks.on_every_rank(lambda: opened[0] if opened else open_inputs())


def _stage_corpus(run: Run, experiment: Experiment, config: ModelConfig, tokenizer: Tokenizer) -> Corpus:
    """Open the data for a stage and check it again, since days may have passed."""
    corpus = _rank_zero_first(lambda: task_for(experiment).open_corpus(config, tokenizer))
    on_rank_zero(lambda: RunManifest.read(run).check_data(run, experiment, corpus, of_stage=True))
    return corpus


def _open_inputs(experiment: Experiment) -> tuple[Checkpoint, Corpus]:
    task = task_for(experiment)
    start = task.starting_point()
    corpus, stops = task.open_corpus(start.config, start.tokenizer()), start.config.eos_token_ids
    chats = experiment.data.chat_template != "hf" or (isinstance(corpus, RecordCorpus) and corpus.has_conversations)
    if chats and (end := ChatLabeller(corpus.tokenizer).end_id) not in (None, *stops):
        start = start.with_settings({"eos_token_ids": [*stops, end]})  # so that an export stops where replies end
    return start, corpus


def _reopen_inputs(run: Run, manifest: RunManifest, experiment: Experiment, step: int) -> tuple[Checkpoint, Corpus]:
    tokenizer = open_tokenizer(str(run.tokenizer))
    manifest.check_tokenizer(run, tokenizer)
    task = task_for(experiment)
    corpus = task.open_corpus(parse_model_config(experiment.model), tokenizer)
    manifest.check_data(run, experiment, corpus)
    return _saved(run, step, experiment) if step else task.starting_point(tokenizer), corpus


def _saved(run: Run, step: int, experiment: Experiment) -> Checkpoint:
    saved = open_checkpoint(run.checkpoint(step))
    return saved.with_settings(
        {name: experiment.model[name] for name in saved.config.RUNTIME_KEYS & {*experiment.model}}
    )


def _run_stages(
    run: Run,
    experiment: Experiment,
    start: Checkpoint,
    corpus: Corpus,
    qa: QADataset | None,
    step: int,
    device: torch.device,
    began: float,
) -> Trained:
    from longctx.training.fit import fit  # Lightning takes seconds to import, and a mistake should not wait for it

    task = task_for(experiment)
    received, deadline = None, time.monotonic() + 60 * (experiment.trainer.max_minutes or math.inf)
    try:
        for stage in task.stages():
            if not (steps := range(step, min(stage.steps.stop, task.last_step))):
                continue
            if experiment.stages:
                corpus = _stage_corpus(run, stage.experiment, start.config, corpus.tokenizer)
            if step == stage.steps.start:
                start = stage.task.begin_stage(_saved(run, step, experiment) if step else start, corpus)
            saves_memory = start.config.activation_checkpointing and device.type == "cpu"
            with returning_freed_memory() if saves_memory else nullcontext():
                received = fit(run, stage, start, corpus, qa, steps, deadline, device)
            step, late = on_rank_zero(lambda: (run.steps()[-1], time.monotonic() > deadline))
            if received or late or step < stage.steps.stop:
                break
            if step < task.last_step:  # the next stage needs the room, and the Trainer and its model form a cycle
                gc.collect()
    except NoRoomError as error:
        raise ResourceError(f"{error} Then go on with `{run.resume_command()}`.") from error
    finally:
        if ranks.rank() == 0:
            _plot(run)
    result = on_rank_zero(lambda: _summary(run, began, received))
    if result.step < task.stages()[-1].steps.stop:
        log.info("Paused. Go on with: %s", run.resume_command())
    return result


def _plot(run: Run) -> None:
    try:
        plot_losses(read_lines(run.metrics), run.loss_plot)
    except NoRoomError:  # it would hide the error that ended the run
        log.warning("There is no room for %s.", run.loss_plot)


def _summary(run: Run, began: float, received: int | None = None) -> Trained:
    checkpoint, step = run.newest_checkpoint(), run.steps()[-1]
    records = read_lines(run.metrics)
    first, latest = (
        dict(chain.from_iterable(each.items() for each in records if each["step"] == at)) for at in (0, step)
    )
    losses = latest.get("train_loss"), latest.get("val_loss")
    report = read_json_object(checkpoint / REPORT_FILE) if (checkpoint / REPORT_FILE).is_file() else {}
    scores = {name[4:]: value for name, value in latest.items() if name.startswith("val_") and name != "val_loss"}
    seconds = time.monotonic() - began
    return Trained(
        run.folder,
        checkpoint,
        step,
        *losses,
        seconds,
        received,
        scores or None,
        **report,
        val_loss_at_start=first.get("val_loss"),
    )

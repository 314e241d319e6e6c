"""Driving Lightning through some steps of a run."""

import logging
import math
import warnings
from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import Run
from longctx.config.schema import Experiment
from longctx.config.stages import Stage
from longctx.data.batches import Batch, TrainingSteps, ValidationBatches
from longctx.data.corpus import Corpus
from longctx.hardware import DTYPE_NAMES, describe, training_dtype
from longctx.lit_modules import LanguageModelModule, RoutersModule
from longctx.sharding import ranks
from longctx.sharding.strategy import new_strategy
from longctx.training.callbacks import Report, Schedule
from longctx.training.checkpointing import Checkpoints

log = logging.getLogger(__name__)


def fit(run: Run, stage: Stage, start: Checkpoint, corpus: Corpus, steps: range, device: torch.device) -> int | None:
    """Train, and return the signal that ended training early, if one did."""
    experiment = stage.experiment
    dtype, mesh = DTYPE_NAMES[training_dtype(experiment.trainer.precision, device)], experiment.mesh
    trained = sum(math.prod(lazy.shape) for name, lazy in start.weights.items() if experiment.task.trains(name))
    log.info(
        "Training %s (%s parameters) on %s tokens, in %s on %s%s. Run folder: %s",
        *(f"{start.config.family}, task={experiment.task.name}", f"{trained:,}", f"{sum(map(len, corpus.train)):,}"),
        *(dtype, describe(device), f", as {mesh} ranks" if mesh.ranks > 1 else "", run.folder),
    )
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    share, first = (mesh.data_rank(ranks.rank()), mesh.data), ranks.rank() == 0
    schedule, validation = Schedule(steps.stop), ValidationBatches(corpus, *share)
    if not validation:
        log.warning("No text is held out, so the run is not validated. See data.val_fraction and data.val_path.")
    with warnings.catch_warnings():
        # Advice on loader workers, which slices of a memory map do not need, and Lightning's own deprecations.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning", category=FutureWarning)
        trainer = Trainer(
            accelerator=device.type,
            devices=experiment.devices,
            num_nodes=experiment.trainer.num_nodes,
            strategy=new_strategy(mesh),
            use_distributed_sampler=False,
            plugins=[*ranks.cluster_plugins(mesh.ranks), *_precision_plugins(dtype, device)],
            precision="bf16-mixed" if dtype == "bf16" else None,
            max_epochs=1,
            limit_val_batches=len(validation),
            num_sanity_val_steps=0,
            logger=_loggers(run, experiment) or False,
            callbacks=[schedule, *([Report(run)] if first else []), Checkpoints(run, corpus.tokenizer)],
            default_root_dir=run.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        held_out = DataLoader(validation, batch_size=None)
        trainer.fit(
            _module(start, stage, steps.start, held_out),
            DataLoader(TrainingSteps(corpus, experiment.seed, steps, *share), batch_size=None),
            held_out,
        )
    return schedule.received


def _module(start: Checkpoint, stage: Stage, step: int, held_out: Iterable[Batch]) -> LanguageModelModule:
    if stage.experiment.task.name == "routers":
        return RoutersModule(start, stage, step, held_out)
    return LanguageModelModule(start, stage, step)


def _precision_plugins(dtype: str, device: torch.device) -> list[MixedPrecision]:
    """Asked for fp16 by name, Lightning would give a CPU bf16."""
    return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))] if dtype == "fp16" else []


def _loggers(run: Run, experiment: Experiment) -> list[Logger]:
    if experiment.logger.name == "tensorboard":
        return [TensorBoardLogger(run.folder, name="tensorboard", version="", default_hp_metric=False)]
    return []

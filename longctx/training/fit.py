"""Driving Lightning through some steps of a run."""

import logging
import warnings

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import Run
from longctx.config.schema import Experiment
from longctx.data.batches import TrainingSteps, ValidationBatches
from longctx.data.corpus import Corpus
from longctx.hardware import DTYPE_NAMES, describe, training_dtype
from longctx.lit_modules import LanguageModelModule
from longctx.models.registry import skeleton
from longctx.planning.work import count_parameters
from longctx.sharding import ranks
from longctx.sharding.strategy import new_strategy
from longctx.training.callbacks import Report, Schedule
from longctx.training.checkpointing import Checkpoints

log = logging.getLogger(__name__)


def fit(
    run: Run, experiment: Experiment, start: Checkpoint, corpus: Corpus, steps: range, device: torch.device
) -> int | None:
    """Train, and return the signal that ended training early, if one did."""
    dtype, mesh = DTYPE_NAMES[training_dtype(experiment.trainer.precision, device)], experiment.mesh
    log.info(
        "Training %s (%s parameters) on %s tokens, in %s on %s%s. Run folder: %s",
        *(start.config.family, f"{count_parameters(skeleton(start.config)):,}", f"{sum(map(len, corpus.train)):,}"),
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
            plugins=ranks.cluster_plugins(mesh.ranks),
            precision="bf16-mixed" if dtype == "bf16" else "32-true",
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
        trainer.fit(
            LanguageModelModule(start, experiment, steps.start),
            DataLoader(TrainingSteps(corpus, experiment.seed, steps, *share), batch_size=None),
            DataLoader(validation, batch_size=None),
        )
    return schedule.received


def _loggers(run: Run, experiment: Experiment) -> list[Logger]:
    if experiment.logger.name == "tensorboard":
        return [TensorBoardLogger(run.folder, name="tensorboard", version="", default_hp_metric=False)]
    return []

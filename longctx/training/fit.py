"""Driving Lightning through some steps of a run."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from longctx.checkpoints.runs import Run
from longctx.config.schema import Experiment
from longctx.data.batches import TrainingSteps, ValidationBatches
from longctx.data.corpus import Corpus
from longctx.hardware import DTYPE_NAMES, describe, training_dtype
from longctx.lit_modules import LanguageModelModule
from longctx.models.base import LanguageModel
from longctx.planning import count_parameters
from longctx.training.callbacks import Report, Schedule
from longctx.training.checkpointing import Checkpoints

log = logging.getLogger(__name__)


def fit(
    run: Run, experiment: Experiment, model: LanguageModel, corpus: Corpus, steps: range, generation: Mapping[str, Any]
) -> int | None:
    """Train, and return the signal that ended training early, if one did."""
    dtype = DTYPE_NAMES[training_dtype(experiment.trainer.precision, model.device)]
    log.info(
        "Training %s (%s parameters) on %s tokens, in %s on %s. Run folder: %s",
        *(model.config.family, f"{count_parameters(model):,}", f"{sum(map(len, corpus.train)):,}"),
        *(dtype, describe(model.device), run.folder),
    )
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    schedule, validation = Schedule(steps.stop), ValidationBatches(corpus)
    if not validation:
        log.warning("No text is held out, so the run is not validated. See data.val_fraction and data.val_path.")
    with warnings.catch_warnings():
        # Advice on loader workers, which slices of a memory map do not need, and Lightning's own deprecations.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning", category=FutureWarning)
        trainer = Trainer(
            accelerator=model.device.type,
            devices=1,
            plugins=[LightningEnvironment()],  # one process, even inside a SLURM job of several tasks
            precision="bf16-mixed" if dtype == "bf16" else "32-true",
            max_epochs=1,
            limit_val_batches=len(validation),
            num_sanity_val_steps=0,
            logger=_loggers(run, experiment) or False,
            callbacks=[schedule, Report(run), Checkpoints(run, corpus.tokenizer, generation)],
            default_root_dir=run.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        trainer.fit(
            LanguageModelModule(model, experiment, steps.start),
            DataLoader(TrainingSteps(corpus, experiment.seed, steps), batch_size=None),
            DataLoader(validation, batch_size=None),
        )
    return schedule.received


def _loggers(run: Run, experiment: Experiment) -> list[Logger]:
    if experiment.logger.name == "tensorboard":
        return [TensorBoardLogger(run.folder, name="tensorboard", version="", default_hp_metric=False)]
    return []

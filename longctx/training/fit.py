"""Driving Lightning through some steps of a run."""

import logging
import warnings
from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import Run
from longctx.config.stages import Stage
from longctx.data.batches import Batch, TrainingSteps, ValidationBatches
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus
from longctx.evaluation.qa import QADataset
from longctx.lit_modules import BeaconModule, LanguageModelModule, RoutersModule
from longctx.models.llama.beacon_config import beacon_of
from longctx.models.registry import meta_model
from longctx.planning.work import count_trained
from longctx.sharding import ranks
from longctx.sharding.strategy import new_strategy
from longctx.system.hardware import DTYPE_NAMES, describe, training_dtype
from longctx.training.beacons import order_for
from longctx.training.callbacks import Report, Schedule
from longctx.training.checkpointing import Checkpoints
from longctx.training.generation_eval import GenerationEvalCallback
from longctx.training.loggers import new_loggers

log = logging.getLogger(__name__)


def fit(
    run: Run,
    stage: Stage,
    start: Checkpoint,
    corpus: Corpus,
    qa: QADataset | None,
    steps: range,
    deadline: float,
    device: torch.device,
) -> int | None:
    """Train, and return the signal that ended training early, if one did."""
    experiment = stage.experiment
    dtype, mesh = DTYPE_NAMES[training_dtype(experiment.trainer.precision, device)], experiment.mesh
    trained = count_trained(meta_model(start.config), experiment.task)
    log.info(
        "Training %s (%s parameters) on %s tokens, in %s on %s%s. Run folder: %s",
        *(f"{start.config.family}, task={experiment.task.name}", f"{trained:,}", f"{corpus.train_tokens:,}"),
        *(dtype, describe(device), f", as {mesh} ranks" if mesh.ranks > 1 else "", run.folder),
    )
    ranks.quiet_lightning()
    share = mesh.data_rank(ranks.rank()), mesh.dp_size
    schedule, validation = Schedule(steps.stop, deadline), ValidationBatches(corpus, experiment.eval_batch_size, *share)
    order = order_for(experiment, start.config, corpus)
    if not validation and qa is None:
        log.warning("No text is held out, so the run is not validated. See data.val_fraction and data.val_path.")
    callbacks = [schedule, Report(run), Checkpoints(run, corpus.tokenizer)]
    with warnings.catch_warnings():
        # Advice on loader workers, which slices of a memory map do not need, and Lightning's own deprecations.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning", category=FutureWarning)
        # Our complex numbers are only views.
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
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
            logger=new_loggers(experiment.logger, run.folder) or False,
            callbacks=[*callbacks, *([GenerationEvalCallback(run, qa, schedule)] if qa else [])],
            default_root_dir=run.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        held_out = DataLoader(validation, batch_size=None)
        trainer.fit(
            _module(start, stage, steps.start, corpus, held_out),
            DataLoader(TrainingSteps(corpus.config, order, steps, *share), batch_size=None),
            held_out,
        )
    return schedule.received


def _module(
    start: Checkpoint, stage: Stage, step: int, corpus: Corpus, held_out: Iterable[Batch]
) -> LanguageModelModule:
    if stage.experiment.task.name == "routers":
        return RoutersModule(start, stage, step, held_out)
    kind = BeaconModule if beacon_of(start.config) else LanguageModelModule
    return kind(start, stage, step, by_record=isinstance(corpus, RecordCorpus))


def _precision_plugins(dtype: str, device: torch.device) -> list[MixedPrecision]:
    """Asked for fp16 by name, Lightning would give a CPU bf16."""
    return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))] if dtype == "fp16" else []

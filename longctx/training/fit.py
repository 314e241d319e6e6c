"""Driving Lightning through some steps of a run."""

import logging
import warnings
from dataclasses import replace

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import Run
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus
from longctx.errors import abridge
from longctx.evaluation.qa import QADataset
from longctx.lit_modules import TextDataModule, module_class
from longctx.models.registry import meta_model
from longctx.planning.work import count_trained
from longctx.sharding import ranks
from longctx.sharding.strategy import new_strategy
from longctx.system.hardware import DTYPE_NAMES, describe, training_dtype
from longctx.tasks import Stage
from longctx.training.callbacks import Report, Schedule, StopOnDivergence
from longctx.training.checkpointing import Checkpoints
from longctx.training.components import new_callbacks, new_loggers
from longctx.training.generation_eval import GenerationEvalCallback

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
    trained = count_trained(meta_model(start.config), stage.task)
    log.info(
        "Training %s (%s parameters) on %s tokens of %s, in %s on %s%s. Run folder: %s",
        *(f"{start.config.family}, task={stage.task.name}", f"{trained:,}", f"{corpus.train_tokens:,}"),
        abridge(source.name for source in corpus.sources),
        *(dtype, describe(device), f", as {mesh} ranks" if mesh.ranks > 1 else "", run.folder),
    )
    ranks.quiet_lightning()
    data = TextDataModule.for_steps(
        corpus, stage.task.sample_order(start.config, corpus), steps, experiment.eval_batch_size
    )
    validates = len(data.val_dataloader()) > 0
    if not validates and qa is None:
        log.warning("No text is held out, so the run is not validated. See data.val_fraction and data.val_path.")
    validates_first = stage.task.tunes and steps.start == 0  # to show what the tuning gains
    schedule, own = Schedule(run, experiment, steps.stop, deadline), new_callbacks(experiment.callbacks)
    callbacks: list[Callback] = [StopOnDivergence(run, experiment), schedule, Report(run, experiment)]
    callbacks.append(Checkpoints(run, stage, replace(start, open_tokenizer=lambda: corpus.tokenizer)))
    if qa is not None:
        callbacks.append(GenerationEvalCallback(run, experiment, qa, schedule, at_start=validates_first))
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
            strategy=new_strategy(mesh, device),
            use_distributed_sampler=False,
            plugins=[*ranks.cluster_plugins(mesh.ranks), *_precision_plugins(dtype, device)],
            precision="bf16-mixed" if dtype == "bf16" else None,
            max_epochs=1,
            accumulate_grad_batches=experiment.data.micro_batches_per_step(mesh.dp_size),
            limit_val_batches=None if validates else 0,
            val_check_interval=1,  # `Schedule` decides
            check_val_every_n_epoch=None,
            num_sanity_val_steps=-1 if validates and validates_first else 0,
            logger=new_loggers(experiment.logger, run.folder) or False,
            callbacks=[*callbacks, *own],
            default_root_dir=run.folder,
            enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in own),
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        per_record = isinstance(corpus, RecordCorpus)
        trainer.fit(module_class(start.config).for_stage(stage, start, steps.start, per_record=per_record), data)
    return schedule.received


def _precision_plugins(dtype: str, device: torch.device) -> list[MixedPrecision]:
    """Asked for fp16 by name, Lightning would give a CPU bf16."""
    return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))] if dtype == "fp16" else []

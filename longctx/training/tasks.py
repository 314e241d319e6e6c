"""What each task needs, and what it makes of the model that it starts from."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import keep
from longctx.config.schema import Experiment
from longctx.config.stages import stages_of
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus, validation_limits
from longctx.data.retrieval import check_room
from longctx.errors import ConfigError, DataError
from longctx.evaluation.metrics_log import check_log
from longctx.evaluation.qa import QADataset, qa_dataset
from longctx.loading.sources import with_new_adapter
from longctx.models.config import ModelConfig
from longctx.models.lora import trained_in_full
from longctx.models.registry import meta_model
from longctx.sharding.state_dict import check_divides
from longctx.system.extras import import_extra
from longctx.system.hardware import DTYPES
from longctx.training.beacons import check_beacons, check_documents, order_for
from longctx.training.routers import check_routers, with_routers_for

log = logging.getLogger(__name__)


def check_trainable(config: ModelConfig, experiment: Experiment) -> None:
    seq_len, limit = experiment.data.seq_len, config.position_limit
    if limit is not None and seq_len > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} exceeds the model's table of {limit} positions. Use at most {limit}."
        )
    check_divides(meta_model(config), experiment.mesh.tp_size, "Use one as strategy.tensor_parallel, or strategy=fsdp.")
    if limit is not None and seq_len + -seq_len % (slices := experiment.mesh.cp_size) > limit:
        raise ConfigError(
            f"data.seq_len={seq_len} does not split over {slices} ranks within the model's {limit} positions. "
            f"Try {seq_len - seq_len % slices}."
        )
    if experiment.mesh.cp_size > 1 and config.depends_on_call_length:
        raise ConfigError("Dynamic RoPE would differ between the slices of a sequence. Use another model.rope_method.")
    check_beacons(config, experiment)
    if config.device_map != "none":
        raise ConfigError("model.device_map is for generating and scoring. To spread training, use strategy=fsdp.")
    if config.load_in_4_bit and experiment.task.adapter is None:
        raise ConfigError("Weights in four bits cannot learn. Use task=lora, or drop model.load_in_4_bit.")
    trained_in_full(meta_model(config), experiment.task)
    for name in ("compute_dtype",) if experiment.task.adapter else ("dtype", "compute_dtype"):
        if getattr(config, name) not in ("auto", "fp32"):
            raise ConfigError(
                f"model.{name}={getattr(config, name)} cannot train: small updates would round away. "
                "Use trainer.precision=bf16, which keeps fp32 weights."
            )


def check_task(experiment: Experiment, start: Checkpoint, corpus: Corpus) -> None:
    """Whatever is wrong should show before the run has a folder."""
    check_routers(experiment, corpus)
    check_logging(experiment)
    check_documents(experiment, start.config, corpus)
    order_for(experiment, start.config, corpus)
    for stage in stages_of(experiment) if experiment.data.retrieval.share else ():
        check_room(stage.experiment.data, corpus.tokenizer)
    lengths = {stage.experiment.data.seq_len for stage in stages_of(experiment)}
    if missed := [stage.seq_len for stage in experiment.stages if stage.seq_len not in lengths]:
        log.warning(
            "trainer.max_steps=%d leaves no step for the stages of %s tokens.", experiment.trainer.max_steps, missed
        )
    if experiment.stages and (experiment.task.adapter or experiment.task.name == "routers"):
        raise ConfigError(
            "Each stage would start the adapter or the routers anew. Drop `stages`, or use task=finetune."
        )
    if (limit := start.config.position_limit) is not None and corpus.longest > limit:
        raise DataError(
            f"A sample has {corpus.longest:,} tokens, and the model a table of {limit:,} positions. "
            "Cut ready input_ids to that, and lower eval.max_length."
        )
    if experiment.task.adapter is not None:
        with_new_adapter(start, experiment.task, experiment.seed)
        import_extra("peft", "finetune", "An adapter")


def check_logging(experiment: Experiment) -> None:
    check_log(experiment.eval.log_path)
    if experiment.logger.name not in ("none", "tensorboard"):
        from longctx.training.loggers import logger_class  # it imports Lightning

        logger_class(experiment.logger.name)


def fit_for_task(start: Checkpoint, experiment: Experiment, corpus: Corpus) -> Checkpoint:
    """The model at the first step of a stage."""
    start = with_routers_for(experiment, start)
    if experiment.task.name == "routers":
        return start
    if experiment.stages and "rope_theta" in experiment.model:
        start = start.with_settings({"rope_theta": experiment.model["rope_theta"]})
    start = start.with_settings(start.config.after_training_at(min(experiment.data.seq_len, corpus.longest + 1)))
    if experiment.task.adapter is None:
        return start
    keep(Path(start.name))
    return with_new_adapter(start, experiment.task, experiment.seed)


def stored_for_training(start: Checkpoint, arithmetic: torch.dtype) -> Checkpoint:
    """What learns is fp32. An adapter's base has `model.dtype`, or else the dtype that it would be cast to anyway."""
    if start.adapter is None:
        return start.with_settings({"dtype": "fp32"})
    frozen = DTYPES.get(start.config.dtype, arithmetic)
    wide = {*start.adapter.trained, *start.four_bit_weights()}  # the latter only on their way to four bits
    weights = {
        name: lazy.to(frozen if len(lazy.shape) > 1 and name not in wide else torch.float32)
        for name, lazy in start.weights.items()
    }
    config = start.config.replace(compute_dtype="fp32")  # of the residual stream; autocast narrows the products
    return replace(start, config=config, weights=weights, adapter=replace(start.adapter, merge=False))


def qa_dataset_for(experiment: Experiment, start: Checkpoint, corpus: Corpus) -> QADataset | None:
    if experiment.eval.method != "generation":
        return None
    assert isinstance(corpus, RecordCorpus)
    if not corpus.held_out:
        raise DataError(
            "eval.method=generation has no held-out records to ask. Set data.val_path or data.val_fraction."
        )
    name = ", ".join(part.source.name for part in corpus.held_out)
    limits = validation_limits(experiment.data, experiment.eval)
    return qa_dataset(
        name,
        corpus.held_out_records(),
        start,
        corpus.tokenizer,
        experiment.eval,
        limits,
        experiment.seed,
        experiment.tokenizer.parse_special,
    )

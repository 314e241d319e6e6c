"""`longctx plan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from longctx.checkpoints.runs import newest_run, run_of
from longctx.config.compose import compose, recompose
from longctx.config.overrides import Override, parse_overrides
from longctx.config.yaml_file import YamlFile
from longctx.display.units import parse_bytes
from longctx.loading.sources import peek_dtype
from longctx.models.registry import meta_model
from longctx.planning.compression import CompressionEffort, compression_memory
from longctx.planning.disk import checkpoint_bytes
from longctx.planning.fitting import smallest_layout
from longctx.planning.inference import serving_memory
from longctx.planning.memory import memory_of
from longctx.planning.work import (
    bytes_sent,
    cache_bytes,
    count_parameters,
    count_trained,
    prefill_flops,
    training_flops_per_token,
    weight_bytes,
)
from longctx.sharding.state_dict import check_divides
from longctx.system.hardware import DTYPE_NAMES, DTYPES, pick_device, training_dtype
from longctx.tasks import task_for


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    non_embedding_parameters: int
    trained_parameters: int
    weight_bytes: int  # as loaded for inference
    dtype: str
    context: int
    cache_dtype: str
    cache_bytes_per_token: int
    cache_bytes_fixed: int
    cache_bytes_at_context: int
    prefill_flops: float
    train_flops_per_token: float
    train_seq_len: int
    train_micro_batch: int
    train_memory_bytes: int
    train_memory_bytes_for: dict[str, int]
    checkpoint_bytes: int  # with the optimizer's state
    ranks: str
    bytes_sent_per_step: int
    smallest_layout: str | None
    serve_requests: int  # at once, each of `context` tokens
    serve_memory_bytes: int
    serve_memory_bytes_for: dict[str, int]
    compress_memory_bytes: int | None
    compress_memory_bytes_for: dict[str, int] | None


def plan(
    overrides: Sequence[str],
    checkpoint: str | None = None,
    context: int | None = None,
    file: YamlFile | None = None,
    device_memory: str | None = None,
    requests: int = 1,
) -> Plan:
    effort, others = CompressionEffort.split_off(overrides)
    parsed = parse_overrides(others)
    chosen = {key: value for key, value in parsed if key in ("model", "experiment", "checkpoint")}
    run = run_of(Path(checkpoint)) if checkpoint else newest_run()
    # A run's vocabulary is settled, so another tokenizer describes a new model.
    if run and not chosen and file is None and all(override.section != "tokenizer" for override in parsed):
        name, experiment = str(run.folder), recompose(run.experiment().replace(checkpoint=None), parsed)
        precision_is_chosen = "trainer.precision" in dict(parsed)  # a run stores what auto became
    else:
        name = checkpoint or ", ".join(map(str, chosen.values())) or str(file.path if file else "yoco_tiny")
        experiment = compose([*parsed, *([Override("checkpoint", checkpoint)] if checkpoint else [])], file)
        precision_is_chosen = experiment.trainer.precision != "auto"

    accelerator = experiment.trainer.accelerator
    device = torch.device("cuda") if accelerator == "cuda" else pick_device(accelerator)
    if experiment.stages:
        stages = [stage.experiment for stage in task_for(experiment).stages() if not stage.has_own_recipe]
        experiment = max(stages, key=lambda stage: sum(memory_of(stage, device).values()))
    task = task_for(experiment)
    config, data = task.planned_config(), experiment.data
    model, context = meta_model(config), context or data.seq_len
    dtype = DTYPES.get(config.compute_dtype) or training_dtype(experiment.trainer.precision, device)
    # Training's choice of bf16 on a CPU does not carry over to inference, which computes in fp32 there.
    inferred = config.compute_dtype == "auto" and not precision_is_chosen and device.type == "cpu"
    cache_dtype = torch.float32 if inferred else dtype
    per_token, held = model.cache_size(context, cache_dtype).per_token, cache_bytes(model, context, cache_dtype)
    mesh = experiment.mesh
    check_divides(model, mesh.tp_size, "Use one as strategy.tensor_parallel, or strategy=fsdp.")
    memory = memory_of(experiment, device)
    parameters = count_parameters(model)
    weights = DTYPES.get(config.dtype) or (
        peek_dtype(experiment.checkpoint) if experiment.checkpoint else torch.float32
    )
    serving, compression = (
        serving_memory(model, weights, context, requests, device),
        compression_memory(model, weights, effort, device),
    )
    return Plan(
        model=name,
        parameters=parameters,
        non_embedding_parameters=parameters - sum(p.numel() for p in {model.embedding.weight, model.head.weight}),
        trained_parameters=count_trained(model, task),
        weight_bytes=weight_bytes(model, weights),
        dtype=DTYPE_NAMES[dtype],
        context=context,
        cache_dtype=DTYPE_NAMES[cache_dtype] if config.resolved_cache_dtype == "auto" else config.resolved_cache_dtype,
        cache_bytes_per_token=per_token,
        cache_bytes_fixed=held - per_token * context,
        cache_bytes_at_context=held,
        prefill_flops=prefill_flops(model, context),
        train_flops_per_token=training_flops_per_token(model, data.seq_len, task),
        train_seq_len=data.seq_len,
        train_micro_batch=data.micro_batch(mesh.dp_size),
        train_memory_bytes=sum(memory.values()),
        train_memory_bytes_for=memory,
        checkpoint_bytes=checkpoint_bytes(model, task),
        ranks=str(mesh),
        bytes_sent_per_step=sum(bytes_sent(model, data, mesh, dtype, task).values()),
        smallest_layout=smallest_layout(experiment, parse_bytes(device_memory), device) if device_memory else None,
        serve_requests=requests,
        serve_memory_bytes=sum(serving.values()),
        serve_memory_bytes_for=serving,
        compress_memory_bytes=sum(compression.values()) if compression else None,
        compress_memory_bytes_for=compression,
    )

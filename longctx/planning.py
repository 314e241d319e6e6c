"""Parameters, FLOPs, memory and cache size from a config alone. Nothing is allocated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longctx.checkpoints.opening import peek_config
from longctx.checkpoints.runs import newest_run
from longctx.config.compose import compose, recompose
from longctx.config.overrides import Override, apply_overrides, parse_overrides
from longctx.config.schema import Experiment
from longctx.data.corpus import DEFAULT_PIECES, tokenizer_for
from longctx.display.units import format_bytes
from longctx.errors import ResourceError
from longctx.hardware import DTYPE_NAMES, available_memory, pick_device, training_dtype
from longctx.kernels.cross_entropy import logit_rows
from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.registry import parse_model_config, skeleton

# Python, PyTorch and Lightning in a training process; on a GPU, CUDA's context and workspaces.
_RUNTIME_BYTES = 560 * 2**20
# Freed activations that the allocator cannot hand out again at once, as a share of those that are live.
_FRAGMENTATION = 0.25


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    non_embedding_parameters: int
    dtype: str
    context: int
    cache_bytes_per_token: int
    cache_bytes_fixed: int
    cache_bytes_at_context: int
    prefill_flops: float
    train_flops_per_token: float
    train_seq_len: int
    train_micro_batch: int
    train_memory_bytes: int
    train_memory_bytes_for: dict[str, int]


def plan(
    overrides: Sequence[str], checkpoint: str | None = None, context: int | None = None, file: Path | None = None
) -> Plan:
    parsed = parse_overrides(overrides)
    if checkpoint is not None:
        parsed.append(Override("checkpoint", checkpoint))
    chosen = {key: value for key, value in parsed if key in ("model", "experiment", "checkpoint")}
    if not chosen and file is None and (run := newest_run()) is not None:
        name, experiment = str(run.folder), recompose(run.experiment(), parsed)
    else:
        name, experiment = ", ".join(map(str, chosen.values())) or str(file or "yoco_tiny"), compose(parsed, file)

    config, data = planned_config(experiment), experiment.data
    model, context = skeleton(config), context or data.seq_len
    device = (
        torch.device("cuda")
        if experiment.trainer.accelerator == "cuda"
        else pick_device(experiment.trainer.accelerator)
    )
    dtype, costs = training_dtype(experiment.trainer.precision, device), model.costs(context)
    per_token = costs.cache_per_token * dtype.itemsize
    fixed = costs.cache_in_windows * dtype.itemsize + costs.cache_in_states * 4
    memory = training_memory(model, data.seq_len, data.micro_batch(), dtype, device)
    parameters = count_parameters(model)
    return Plan(
        model=name,
        parameters=parameters,
        non_embedding_parameters=parameters - sum(p.numel() for p in {model.embedding.weight, model.head.weight}),
        dtype=DTYPE_NAMES[dtype],
        context=context,
        cache_bytes_per_token=per_token,
        cache_bytes_fixed=fixed,
        cache_bytes_at_context=fixed + per_token * context,
        prefill_flops=prefill_flops(model, context),
        train_flops_per_token=training_flops_per_token(model, data.seq_len),
        train_seq_len=data.seq_len,
        train_micro_batch=data.micro_batch(),
        train_memory_bytes=sum(memory.values()),
        train_memory_bytes_for=memory,
    )


def planned_config(experiment: Experiment) -> ModelConfig:
    """The experiment's model with its sizes settled, if possible without opening the tokenizer."""
    stored = {} if experiment.checkpoint is None else peek_config(experiment.checkpoint).to_dict()
    config = parse_model_config(stored | experiment.model).with_defaults(
        max_position_embeddings=experiment.data.seq_len
    )
    size = config.vocab_size or experiment.tokenizer.vocab_size
    if size is None:
        trained_here = experiment.tokenizer.path is None
        size = DEFAULT_PIECES if trained_here else tokenizer_for(experiment.tokenizer, experiment.data).vocab_size
    return config.with_defaults(vocab_size=size)


def count_parameters(model: LanguageModel) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def training_flops_per_token(model: LanguageModel, seq_len: int) -> float:
    """Forward and backward, not counting what is recomputed."""
    return 3 * (_weight_flops(model) + model.costs(seq_len).mixing_flops)


def prefill_flops(model: LanguageModel, context: int) -> float:
    costs, head = model.costs(context), 2 * model.head.weight.numel()
    once = head + _weight_flops(model, only=costs.prefill_skips) + costs.prefill_skipped_flops
    return (_weight_flops(model) + costs.mixing_flops - once) * context + once


def decode_bytes(model: LanguageModel, context: int, batch: int, weights: torch.dtype, cache: torch.dtype) -> int:
    """The least that one decoding step reads: every matrix, and every row's cache, once."""
    costs = model.costs(context)
    held = (costs.cache_per_token * context + costs.cache_in_windows) * cache.itemsize + costs.cache_in_states * 4
    return _weight_flops(model) // 2 * weights.itemsize + batch * held


def training_memory(
    model: LanguageModel, seq_len: int, micro_batch: int, dtype: torch.dtype, device: torch.device
) -> dict[str, int]:
    """Peak bytes of one training process, by use. Weights, gradients and AdamW's two moments are fp32."""
    config, tokens, layers = model.config, micro_batch * seq_len, model.costs(seq_len).activations
    parameters, head = count_parameters(model), model.head.weight.numel()
    # The backward pass of one layer needs about as much again as that layer stored.
    stored = len(layers) * config.dim + max(layers) if config.activation_checkpointing else sum(layers)
    activations = tokens * (stored + max(layers) + 6 * config.dim) * dtype.itemsize
    # Mixed precision keeps a narrow copy of each weight, and the residual stream in fp32.
    copies = 0 if dtype == torch.float32 else parameters * dtype.itemsize + tokens * 2 * config.dim * len(layers)
    return {
        "weights": 4 * parameters,
        "gradients": 4 * parameters,
        "optimizer": 8 * parameters,
        "activations": int(activations * (1 + _FRAGMENTATION)) + copies,
        "loss": 4 * (min(tokens, logit_rows(config.vocab, device)) * config.vocab + head),
        "runtime": _RUNTIME_BYTES,
    }


def check_training_fits(experiment: Experiment) -> None:
    """Stop a run that would exhaust memory, and name settings that would not."""
    if not experiment.trainer.check_memory:
        return
    device = pick_device(experiment.trainer.accelerator)
    needed, available = _memory_of(experiment, device), available_memory(device)
    if needed <= available:
        return
    fitting = (
        (change, size) for change, smaller in _smaller(experiment) if (size := _memory_of(smaller, device)) <= available
    )
    change, size = next(fitting, (None, 0))
    advice = (
        f"This would fit, in {format_bytes(size)}: {change}" if change else "No smaller form of this model would fit."
    )
    raise ResourceError(
        f"Training needs about {format_bytes(needed)} of memory, and {format_bytes(available)} is available on the "
        f"{'GPU' if device.type == 'cuda' else 'CPU'}.\n{advice}\n"
        "`longctx plan` with the same overrides shows where the memory goes. trainer.check_memory=false starts anyway."
    )


def _weight_flops(model: LanguageModel, only: tuple[str, ...] = ("",)) -> int:
    modules = (module for name, module in model.named_modules() if name.startswith(only))
    return sum(2 * module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))


def _memory_of(experiment: Experiment, device: torch.device) -> int:
    data, dtype = experiment.data, training_dtype(experiment.trainer.precision, device)
    model = skeleton(planned_config(experiment))
    return sum(training_memory(model, data.seq_len, data.micro_batch(), dtype, device).values())


def _smaller(experiment: Experiment) -> Iterator[tuple[str, Experiment]]:
    """Overrides that save memory, from those that leave the result alone to those that change the model."""

    def attempt(changes: dict[str, Any]) -> tuple[str, Experiment]:
        smaller = Experiment.parse(apply_overrides(experiment.to_dict(), map(Override._make, changes.items())))
        return " ".join(f"{key}={value}" for key, value in changes.items()), smaller

    micro_batch, seq_len, config = experiment.data.micro_batch(), experiment.data.seq_len, planned_config(experiment)
    changes: dict[str, Any] = {}
    while micro_batch > 1:
        changes["data.micro_batch_size"] = micro_batch = micro_batch // 2
        yield attempt(changes)
    if not config.activation_checkpointing:
        changes["model.activation_checkpointing"] = "true"
        yield attempt(changes)
    while seq_len > 256:
        seq_len //= 2
        yield attempt(changes | {"data.seq_len": seq_len})
    if experiment.checkpoint is None:
        for layers in range((config.n_layers - 1) // 2 * 2, 0, -2):
            yield attempt(changes | {"model.n_layers": layers})
        for preset in ("yoco_base", "yoco_tiny"):
            yield f"model={preset}, with its own settings", compose([Override("model", preset)])

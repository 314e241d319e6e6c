"""From what a LightningModule is given to a model that is ready to train under the Trainer's strategy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.untrained import untrained
from longctx.config.compose import compose
from longctx.config.overrides import Override, apply_overrides, only_in, parse_overrides
from longctx.config.presets import presets
from longctx.errors import ConfigError
from longctx.lit_modules.data import TextDataModule
from longctx.loading import build
from longctx.loading.sources import ModelSource, open_with
from longctx.models.base import LanguageModel
from longctx.models.registry import meta_model, parse_model_config
from longctx.models.sparse.config import without_routers
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.sharding.parallelize import Meshes, for_training
from longctx.sharding.state_dict import check_divides
from longctx.system.hardware import DTYPES

# A module, a MODEL, the name of a preset, a new model's settings, or an opened checkpoint.
ModelArgument = LanguageModel | ModelSource | Mapping[str, Any] | Checkpoint


def is_preset(model: ModelArgument) -> bool:
    return isinstance(model, str) and model in presets("model") and not Path(model).exists()


def open_model(model: ModelSource | Mapping[str, Any], overrides: Sequence[str], seed: int, data: object) -> Checkpoint:
    """A new model takes its vocabulary and its length from `data`, if that is a `TextDataModule`."""
    if not isinstance(model, Mapping) and not is_preset(model):
        return open_with(model, overrides)
    parsed = parse_overrides(overrides)
    only_in(["model"], parsed, "the Trainer and the DataModule have the other settings")
    if isinstance(model, Mapping):
        config = parse_model_config(apply_overrides({"model": dict(model)}, parsed)["model"])
    else:
        config = without_routers(parse_model_config(compose([Override("model", model), *parsed]).model))
    if isinstance(data, TextDataModule):
        config = fit_to_tokenizer(config, data.tokenizer).with_defaults(max_position_embeddings=data.config.seq_len)
    return untrained(config, seed)


def build_for_training(start: Checkpoint, trainer: Trainer | None) -> LanguageModel:
    if trainer is None:
        return build(_in_training_dtypes(start, torch.float32), torch.device("cpu"))
    strategy = trainer.strategy
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(trainer.precision, torch.float32)
    start = _in_training_dtypes(start, dtype)
    if not isinstance(strategy, ModelParallelStrategy):
        return build(start, strategy.root_device)
    meshes = Meshes(strategy.device_mesh["data_parallel"], strategy.device_mesh["tensor_parallel"])
    check_divides(meta_model(start.config), meshes.tensor.size(), "Use one of them as tensor_parallel_size.")
    if meshes.tensor.size() > 1 and start.config.is_quantized:
        raise ConfigError("Quantized layers cannot be split. Use tensor_parallel_size=1.")
    return for_training(start, meshes, strategy.root_device, dtype)


def check_strategy(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        raise ConfigError(
            f"{type(trainer.strategy).__name__} is not supported. Use ModelParallelStrategy, which is FSDP2."
        )


def _in_training_dtypes(start: Checkpoint, arithmetic: torch.dtype) -> Checkpoint:
    """What learns is fp32. An adapter's base has `model.dtype`, or else the dtype that it would be cast to anyway."""
    if start.adapter is None:
        return start.with_settings({"dtype": "fp32"})
    frozen = DTYPES.get(start.config.dtype, arithmetic)
    wide = {*start.adapter.trained, *start.quantized_weights()}  # the latter only until they are quantized
    weights = {
        name: lazy.to(frozen if len(lazy.shape) > 1 and name not in wide else torch.float32)
        for name, lazy in start.weights.items()
    }
    config = start.config.replace(compute_dtype="fp32")  # of the residual stream; autocast narrows the matmuls
    return replace(start, config=config, weights=weights, adapter=replace(start.adapter, merge=False))

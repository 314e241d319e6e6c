"""Which modules a LoRA adapter covers, and putting peft's layers around them."""

import logging
import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from longctx.config.schema import LoraConfig
from longctx.errors import ConfigError, abridge, suggest
from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.matrices import projections
from longctx.system.extras import import_extra

ALL_LINEAR = "all-linear"
# Each family has some of these.
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "in_proj", "in_proj_qkv")


def lora_targets(model: LanguageModel, lora: LoraConfig) -> dict[str, nn.Linear]:
    """A target is the last parts of a name, whole: `q_proj` is not `beacon_q_proj`."""
    candidates = projections(model)
    if lora.targets == [ALL_LINEAR]:
        return candidates
    for target in lora.targets or ():
        if not any(_ends_in(name, target) for name in candidates):
            kinds = {name.rpartition(".")[2] for name in candidates} | {ALL_LINEAR}
            raise ConfigError(
                f"task.lora.targets names {target}, which is no projection of this model. {suggest(target, kinds)}"
            )
    targets = lora.targets or _ATTENTION
    return {name: module for name, module in candidates.items() if any(_ends_in(name, each) for each in targets)}


def import_peft(config: ModelConfig) -> Any:
    """peft imports bitsandbytes wherever that is installed, whose notices concern only a model in its format."""
    notices = logging.getLogger("bitsandbytes")
    level = notices.level
    notices.setLevel(level if config.quantization == "nf4" else logging.CRITICAL)
    try:
        peft = import_extra("peft", "finetune", "An adapter that is kept apart")
        if find_spec("bitsandbytes"):
            import_module("bitsandbytes")
    finally:
        notices.setLevel(level)
    return peft


def add_lora(model: LanguageModel, ranks_and_alphas: Mapping[str, tuple[int, float]], dropout: float) -> None:
    """Wrap modules of a meta model. Their weights move to `<module>.base_layer`, beside the two new factors."""
    peft = import_peft(model.config)
    usual = next(iter(ranks_and_alphas.values()))
    others = {re.escape(name): own for name, own in ranks_and_alphas.items() if own != usual}
    config = peft.LoraConfig(
        r=usual[0],
        lora_alpha=usual[1],
        lora_dropout=dropout,
        target_modules="|".join(map(re.escape, ranks_and_alphas)),
        rank_pattern={name: rank for name, (rank, _) in others.items()},
        alpha_pattern={name: alpha for name, (_, alpha) in others.items()},
        init_lora_weights=False,
    )
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)


def factor_names(module: str) -> tuple[str, str]:
    """The parameters A and B of a wrapped module."""
    return f"{module}.lora_A.default.weight", f"{module}.lora_B.default.weight"


def unwrapped_name(parameter: str) -> str:
    return parameter.replace(".base_layer.", ".")


def _ends_in(name: str, parts: str) -> bool:
    return f".{name}".endswith(f".{parts}")


def check_extra_params(model: LanguageModel, lora: LoraConfig, trained: Iterable[str]) -> None:
    """Each of `extra_params` must name a module, and no weight in `trained` may be adapted as well."""
    every_name = dict(model.named_parameters(remove_duplicate=False))
    for ending in lora.extra_params:
        if not any(map(lora.replace(extra_params=[ending]).trains_in_full, every_name)):
            kinds = {name.split(".")[-2] for name in every_name}
            raise ConfigError(f"task.lora.extra_params names {ending}, which ends no module. {suggest(ending, kinds)}")
    if both := lora_targets(model, lora).keys() & {name.rpartition(".")[0] for name in trained}:
        raise ConfigError(
            f"{abridge(both, 2)} would be both adapted and trained in full. "
            "Take them out of task.lora.targets or task.lora.extra_params."
        )


def lora_modules(model: nn.Module) -> dict[str, Any]:
    """peft's layers in `model`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}

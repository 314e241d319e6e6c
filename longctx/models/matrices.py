"""The matrices of a model that can be quantized or adapted."""

from torch import nn

from longctx.models.base import LanguageModel
from longctx.models.layers import ExpertLinear


def projections(model: LanguageModel) -> dict[str, nn.Linear]:
    """The model's own linear maps. Not the head, whose weight the loss reads, nor what a setting has added."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module is not model.head
        and not any(part in name for part in model.config.ADD_ONS)
    }


def experts(model: LanguageModel) -> dict[str, ExpertLinear]:
    """The model's stacks of experts' matrices. They are quantized as projections are, but take no adapter."""
    return {name: module for name, module in model.named_modules() if isinstance(module, ExpertLinear)}

"""The module that a checkpoint describes, with its adapter around the projections and those in four bits."""

from dataclasses import dataclass

import torch
from torch import nn

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import Weights
from longctx.models.base import LanguageModel
from longctx.models.four_bit import Linear4bit, four_bit_bytes
from longctx.models.lora import add_lora, factor_names, unwrapped_name
from longctx.models.registry import meta_model


@dataclass(frozen=True)
class Assembly:
    """A meta model, and what has to go into it under the meta model's own names."""

    model: LanguageModel
    parameters: Weights
    four_bit: Weights  # by module
    frozen: set[str]  # under an adapter, all that is not its own

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes that each will take."""
        packed = {name: four_bit_bytes(lazy.nbytes // lazy.dtype.itemsize) for name, lazy in self.four_bit.items()}
        return {name: lazy.nbytes for name, lazy in self.parameters.items()} | packed

    def freeze(self) -> None:
        """It also thaws what is trained in full, which peft has frozen."""
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in self.frozen)

    def quantize(self, name: str, device: torch.device) -> None:
        module = self.model.get_submodule(name)
        assert isinstance(module, Linear4bit)
        module.fill(self.four_bit[name].read().to(device))


def assemble(checkpoint: Checkpoint) -> Assembly:
    model, weights, adapter = meta_model(checkpoint.config), dict(checkpoint.weights), checkpoint.adapter
    if adapter is not None:
        add_lora(model, {name: (each.rank, each.alpha) for name, each in adapter.factors.items()}, adapter.dropout)
        for name, each in adapter.factors.items():
            weights |= dict(zip(factor_names(name), (each.a, each.b), strict=True))
    chosen, four_bit = set(checkpoint.four_bit_weights()), {}
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and (weight := unwrapped_name(f"{name}.weight")) in chosen:
            model.set_submodule(name, Linear4bit(module))
            four_bit[name] = weights[weight]
    parameters = {name: weights[unwrapped_name(name)] for name, _ in model.named_parameters()}
    of_base = checkpoint.weights.keys() - set(adapter.trained) if adapter else set()
    return Assembly(model, parameters, four_bit, {name for name in parameters if unwrapped_name(name) in of_base})

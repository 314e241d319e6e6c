"""The module that a checkpoint describes, with its adapter and its quantized modules in place."""

from dataclasses import dataclass

import torch
from torch import nn

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.quantized_cache import packed_once
from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.models.base import LanguageModel
from longctx.models.layers import ExpertLinear
from longctx.models.lora import add_lora, factor_names, unwrapped_name
from longctx.models.quantization import QuantizedModule, Quantizer
from longctx.models.registry import meta_model


@dataclass(frozen=True)
class Assembly:
    """A meta model, and what has to go into it under the meta model's own names."""

    model: LanguageModel
    parameters: Weights
    quantized: dict[str, tuple[Quantizer, LazyTensor]]  # by module
    ties: dict[str, list[str]]  # the modules that share the matrix of a quantized one
    frozen: set[str]  # under an adapter, all that is not its own

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each parameter and each quantized module."""
        packed = {name: quantizer.nbytes(lazy.shape) for name, (quantizer, lazy) in self.quantized.items()}
        return {name: lazy.nbytes for name, lazy in self.parameters.items()} | packed

    def freeze(self) -> None:
        """Freeze the base of an adapter, and unfreeze what is trained in full, which peft has frozen."""
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in self.frozen)

    def quantize(self, name: str, device: torch.device) -> None:
        model, (quantizer, lazy) = self.model, self.quantized[name]
        module: nn.Module = model.get_submodule(name)
        assert isinstance(module, QuantizedModule)
        if lazy.packed and lazy.packed.format == quantizer:
            module.load(lazy.packed.read(device))
        elif quantizer.storable and device.type == "cpu":
            module.load(packed_once(quantizer, lazy.read()))
        else:
            module.fill(lazy.read().to(device))
        for tied in self.ties.get(name, ()):
            for key, buffer in module.named_buffers():
                setattr(model.get_submodule(tied), key, buffer)


def assemble(checkpoint: Checkpoint) -> Assembly:
    model, weights, adapter = meta_model(checkpoint.config), dict(checkpoint.weights), checkpoint.adapter
    if adapter is not None:
        add_lora(model, {name: (each.rank, each.alpha) for name, each in adapter.factors.items()}, adapter.dropout)
        for name, each in adapter.factors.items():
            weights |= dict(zip(factor_names(name), (each.a, each.b), strict=True))
    formats, quantized, ties = checkpoint.quantized_weights(), {}, dict[str, list[str]]()
    owners = {id(parameter): name.removesuffix(".weight") for name, parameter in model.named_parameters()}
    for name, module in list(model.named_modules()):
        owner = owners[id(module.weight)] if isinstance(module, nn.Linear | nn.Embedding | ExpertLinear) else None
        if owner is not None and (weight := unwrapped_name(f"{owner}.weight")) in formats:
            model.set_submodule(name, formats[weight].replacement(module))
            if name == owner:
                quantized[name] = formats[weight], weights[weight]
            else:
                ties.setdefault(owner, []).append(name)
    parameters = {name: weights[unwrapped_name(name)] for name, _ in model.named_parameters()}
    of_base = checkpoint.weights.keys() - set(adapter.trained) if adapter else set()
    frozen = {name for name in parameters if unwrapped_name(name) in of_base}
    return Assembly(model, parameters, quantized, ties, frozen)

"""From a module back to a checkpoint."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longctx.checkpoints.adapter import Adapter, Factors
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import LazyTensor
from longctx.loading.alterations import check_unaltered
from longctx.models.base import LanguageModel
from longctx.models.lora import factor_names, lora_modules, unwrapped_name
from longctx.models.quantization import QuantizedModule
from longctx.sharding.collectives import full_tensor
from longctx.sharding.parallelize import reshard


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def checkpoint_of(model: LanguageModel) -> Checkpoint:
    """The model as it stands, with quantized weights dequantized. Every rank of a sharded model must call this."""
    check_unaltered(model, sharded=is_sharded(model))
    reshard(model)
    weights = {unwrapped_name(name): gathered(parameter) for name, parameter in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedModule) and not (name == model.head_name and model.config.tie_embeddings):
            weights[unwrapped_name(f"{name}.weight")] = LazyTensor(module.shape, torch.float32, module.dequantize)
    factors, dropout = {}, 0.0
    for name, module in lora_modules(model).items():
        a, b = map(weights.pop, factor_names(name))
        factors[name] = Factors(a, b, module.scaling["default"] * a.shape[0])
        dropout = getattr(module.lora_dropout["default"], "p", 0.0)
    adapter = None
    if factors:
        trained = tuple(name for name, each in model.named_parameters() if each.requires_grad and name in weights)
        adapter = Adapter("", factors, trained, dropout, merge=False)
    return Checkpoint("the model", model.config.replace(quantization="none"), weights, lambda: None, adapter=adapter)


def gathered(parameter: Tensor) -> LazyTensor:
    """The whole of a parameter. A sharded one is gathered now, to the host."""
    return LazyTensor.of(full_tensor(parameter.detach()).cpu() if isinstance(parameter, DTensor) else parameter)

"""One process, with the layers on several devices. They work in turn, so this adds memory and no speed."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from longctx.cache import SharedKV
from longctx.kernels.kv import PagedKVView
from longctx.models.base import LanguageModel

CPU = torch.device("cpu")
# The rest of a GPU is left to the cache and the activations.
_SHARE_FOR_WEIGHTS = 0.8


def spread(layer_bytes: Sequence[int], other_bytes: int, free: Mapping[torch.device, int]) -> list[torch.device]:
    """Each layer's device. The GPUs take runs of layers in proportion to their room, and the CPU what is left.

    All that is not in a layer stays on the first GPU.
    """
    rooms = [max(_SHARE_FOR_WEIGHTS * size - other_bytes * (index == 0), 0) for index, size in enumerate(free.values())]
    fill = min(sum(layer_bytes) / max(sum(rooms), 1), 1)
    devices: list[torch.device] = []
    for device, room, reach in zip(free, rooms, accumulate(rooms), strict=True):
        for size in layer_bytes[len(devices) :]:
            if size > room or sum(layer_bytes[: len(devices)]) + size / 2 > fill * reach:
                break
            devices.append(device)
            room -= size
    return devices + [CPU] * (len(layer_bytes) - len(devices))


def follow_layers(model: LanguageModel, devices: Sequence[torch.device], home: torch.device) -> None:
    """Have each layer's inputs brought to its device, and the output of each stack of layers back home."""
    if set(devices) == {home}:
        return
    for layer, device in zip(model.layers_in_order(), devices, strict=True):
        layer.register_forward_pre_hook(partial(_move_inputs, device))
    for stack in model.stacks().values():
        stack[-1].register_forward_hook(partial(_move_output, home))


def _move_inputs(device: torch.device, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_moved(value, device) for value in inputs)


def _move_output(device: torch.device, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    return _moved(output, device)


def _moved(value: Any, device: torch.device) -> Any:
    """Tensors, alone or in a record such as a layout. A cache is no record: it is made where its layer is."""
    if isinstance(value, Tensor | PagedKVView):
        return value.to(device)
    if isinstance(value, SharedKV) and value.view is not None:
        return SharedKV(value.cache, _moved(value.view, device))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _moved(getattr(value, field.name), device) for field in fields(value)})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_moved(item, device) for item in value))
    if isinstance(value, tuple | list):
        return type(value)(_moved(item, device) for item in value)
    return {key: _moved(item, device) for key, item in value.items()} if isinstance(value, dict) else value

"""The load-balancing loss of a mixture of experts (Fedus et al., 2022)."""

import torch
from torch import Tensor


class Routing:
    """What the routers of one call chose."""

    def __init__(self) -> None:
        self._layers: dict[object, Tensor] = {}

    def add(self, layer: object, probabilities: Tensor, chosen: Tensor, real: Tensor | None) -> None:
        """Note a layer's `probabilities` [B, T, E] and `chosen` experts [B, T, K], for its `real` tokens [B, T]."""
        both = torch.stack([probabilities, torch.zeros_like(probabilities).scatter(-1, chosen, 1)])
        sums = (both if real is None else both * real[..., None]).sum(2)
        self._layers.setdefault(layer, sums)  # under activation checkpointing, a layer runs a second time

    def losses(self) -> Tensor:
        """Return the loss [B] of each row, pooled over the layers as in transformers. An even load gives K."""
        probabilities, picks = torch.stack(list(self._layers.values())).sum(0)
        tokens = probabilities.detach().sum(-1).round().clamp(min=1)
        return picks.shape[-1] * (probabilities * picks).sum(-1) / tokens.square()

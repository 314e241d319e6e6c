"""A small MLP that predicts KVzip's scores, as in KVzap (Jégou and Jeblick, 2026).

Its inputs are a token's keys and values, which the cache has anyway, so no token is read twice.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.models.eviction.block import Layer
from longctx.models.eviction.method import Eviction

SCORER = "key_scorer"  # the name of the module in a model


class KeyScorer(nn.Module):
    """One MLP for each layer. A layer that evicts nothing has one too, which is never used."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, width: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.empty(layers, 2 * kv_heads * head_dim, width))
        self.up_bias = nn.Parameter(torch.empty(layers, 1, width))
        self.down = nn.Parameter(torch.empty(layers, width, kv_heads))
        self.down_bias = nn.Parameter(torch.empty(layers, 1, kv_heads))

    def forward(self, features: Tensor, layer: int | slice = slice(None)) -> Tensor:
        """From the features [T, inputs] of one layer, or those of all, to the scores [T, kv_heads]."""
        up, up_bias, down, down_bias = (each[layer].to(features) for each in self.parameters())
        return F.silu(features @ up + up_bias) @ down + down_bias


def features(layer: Layer) -> Tensor:
    """Return the scorer's inputs [T, inputs]."""
    return torch.cat([layer.unrotated_keys, layer.values]).transpose(0, 1).flatten(1)


class Learned(Eviction):
    budget = "model"

    def score(self, layer: Layer) -> Tensor:
        return getattr(layer.model, SCORER)(features(layer), layer.index).T

"""The interface of an eviction method, and the choice of tokens by its scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from longctx.cache import SequenceCache
from longctx.cache.eviction import EvictingCache
from longctx.errors import ConfigError
from longctx.models.eviction.block import Block, Layer
from longctx.models.eviction.config import EvictionConfig

Budget = Literal["head", "layer", "model"]


class Eviction(ABC):
    """A way to choose the tokens that a KV cache keeps. A subclass is constructed with no arguments.

    Attributes:
        budget: whose tokens compete with each other: those of a "head", of all heads of a "layer", or of the "model".
    """

    budget: Budget = "layer"

    @abstractmethod
    def score(self, layer: Layer) -> Tensor:
        """Return a score [kv_heads, T] for each of a block's tokens in this `layer`. The highest are kept."""


@torch.no_grad()
def evict(model: Any, method: Eviction, config: EvictionConfig, sequence: SequenceCache) -> None:
    """End the block that `sequence` has just read to its end."""
    layers = Block(model, sequence).layers()
    scores = [_checked_scores(method, layer) for layer in layers]
    for own in scores if layers[0].start == 0 else ():
        own[:, : config.sinks] = torch.inf
    for layer, chosen in zip(layers, choose(scores, config.schedule.keep, method.budget), strict=True):
        ranks = layer.attention.tp_group
        layer.cache.evict(chosen[ranks.rank * len(chosen) // ranks.size :][: len(layer.cache.pages)])
    assert sequence.block is not None
    # No built-in method reads a block again, so windows and recurrent states are not kept twice for them.
    others = [(n, each) for n, each in enumerate(sequence.layers) if not isinstance(each, EvictingCache)]
    before = {f"{n}.{name}": x for n, each in others if config.import_path for name, x in each.snapshot().items()}
    sequence.block.ids, sequence.block.before = (), before


def choose(scores: Sequence[Tensor], keep: float, budget: Budget) -> Sequence[Tensor]:
    """Return which tokens [heads, T] of each layer stay. Those with an infinite score always do."""
    joined = torch.stack(list(scores))
    contests = {"head": joined.flatten(0, 1), "layer": joined.flatten(1), "model": joined.view(1, -1)}
    if budget not in contests:
        raise ConfigError(f"An eviction method's budget is {budget!r}. Set it to one of {', '.join(contests)}.")
    rows, length = contests[budget], joined.shape[-1]
    best = rows.topk(int(keep * length) * (rows.shape[1] // length), sorted=False).indices
    return (rows == torch.inf).scatter(1, best, True).view(joined.shape).unbind()


def _checked_scores(method: Eviction, layer: Layer) -> Tensor:
    scores, shape = method.score(layer), (layer.attention.spec.n_kv_heads, len(layer.ids))
    name = f"{type(method).__name__}.score"
    if not isinstance(scores, Tensor) or scores.shape != shape:
        given = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ConfigError(f"{name} returned {given}. Return a tensor [kv_heads, T], here {list(shape)}.")
    if (scores := scores.to("cpu", torch.float32, copy=True)).isnan().any():
        raise ConfigError(f"{name} returned NaN in layer {layer.index}. Check it, and the model's weights.")
    return scores

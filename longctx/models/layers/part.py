"""What a part of a layer tells the rest of the program about itself."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from longctx.cache import CacheDtype, LayerCache
from longctx.models.splits import Splits


class PartCosts(NamedTuple):
    """For each token of a sequence. The fields are those of `Costs`."""

    activations: int = 0
    mixing_flops: float = 0
    dropout_scores: int = 0


class Part(nn.Module):
    """A mixer is called with `(x, layout, rotations, cache)`, and a feed-forward with `x` or with `(x, layout)`.

    A model finds its caches, splits and costs by asking its parts. To run in the fused CPU kernel, a part also
    defines `fused_form`; see `runtime/fusion.py`.
    """

    def new_cache(self, dtype: CacheDtype) -> LayerCache | None:
        """Return what it keeps of one sequence, empty. In a step, `cache` is the `batch` of those."""
        return None

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        """Return the untrained parameter of this `name` within it, or None to leave that to the model."""
        return None

    def splits(self) -> Splits:
        """Return how its modules divide under tensor parallelism, by their names within it."""
        return {}

    def costs(self, context: int) -> PartCosts:
        """Return its costs in a sequence of `context` tokens, without those of parts inside it."""
        return PartCosts()

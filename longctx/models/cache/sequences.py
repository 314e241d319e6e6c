"""The cache of a whole model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from longctx.errors import ConfigError
from longctx.models.cache.layer import LayerCache
from longctx.models.layout import SequenceState


class Cache(SequenceState):
    """The state of a batch of sequences. A model only reads and advances it, and keeps none of its own."""

    def __init__(self, layers: Sequence[LayerCache], capacity: int | None = None) -> None:
        if capacity is not None and capacity < 1:
            raise ConfigError(f"A cache's capacity is a number of tokens, at least 1, not {capacity}.")
        super().__init__(capacity)
        self.layers = list(layers)
        self.reserve(capacity or 0)

    def reserve(self, length: int) -> None:
        for layer in self.layers:
            layer.reserve(length)

    @property
    def nbytes(self) -> int:
        """Bytes allocated, which may be more than those in use."""
        return sum(layer.nbytes for layer in self.layers)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that hold the state, by name. They are views, not copies."""
        state = {name: torch.tensor(getattr(self, name)).long() for name in ("lengths", "positions", "documents")}
        for index, layer in enumerate(self.layers):
            state |= {f"layers.{index}.{name}": tensor for name, tensor in layer.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        """Fill an empty cache."""
        lengths = self.lengths_after(state["lengths"].tolist()) if len(state["lengths"]) else []
        self.lengths, self.positions, self.documents = lengths, state["positions"].tolist(), state["documents"].tolist()
        for index, layer in enumerate(self.layers):
            prefix = f"layers.{index}."
            if own := {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}:
                layer.load_state_dict(own, device)

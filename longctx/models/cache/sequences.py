"""The cache of a whole model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from longctx.errors import ConfigError, abridge
from longctx.models.cache.layer import LayerCache, RowState, below
from longctx.models.config import ModelConfig
from longctx.models.layout import SequenceState

# These say how to decode or where to stop, and any cache suits that.
_NOT_IN_A_CACHE = {"sparse", "bos_token_id", "eos_token_ids", "pad_token_id"}


class Cache(SequenceState):
    """The state of a batch of sequences. A model only reads and advances it, and keeps none of its own."""

    def __init__(
        self, layers: Sequence[LayerCache], capacity: int | None = None, config: ModelConfig | None = None
    ) -> None:
        if capacity is not None and capacity < 1:
            raise ConfigError(f"A cache's capacity is a number of tokens, at least 1, not {capacity}.")
        super().__init__(capacity)
        self.layers, self._config = list(layers), config
        self._writes, self._interrupted = 0, False
        self.reserve(capacity or 0)

    @contextmanager
    def used_by(self, config: ModelConfig) -> Iterator[None]:
        """Enclose a call of the model of this `config`. If that fails after `begin_write`, the cache is spoilt."""
        self._check_whole()
        if self._config is not None and self._config is not config:
            ours, theirs = self._config.stored(), config.stored()
            if differing := {name for name in ours | theirs if ours.get(name) != theirs.get(name)} - _NOT_IN_A_CACHE:
                raise ConfigError(
                    f"This cache is another model's: the two differ in {abridge(differing)}. Use its own new_cache()."
                )
            self._config = config
        before = self._writes
        try:
            yield
        except BaseException:
            self._interrupted |= self._writes != before
            raise

    def begin_write(self) -> None:
        """Note that the layers are about to change."""
        self._writes += 1

    def reserve(self, length: int) -> None:
        """Expect rows of this `length`, so that growing to it takes one allocation."""
        for layer in self.layers:
            layer.reserve(length)

    def reset(self, empty: "Cache") -> None:
        """Forget all that has been read, and go on with the layers of an `empty` cache of the same model."""
        self.layers, self.lengths, self.positions, self.documents = empty.layers, [], [], []

    def pad_with_noise(self, length: int) -> None:
        """Grow a cache that holds one token a row to `length`, which spares a benchmark its prefill."""
        for layer in self.layers:
            layer.pad_with_noise(length)
        self.lengths, self.positions = [length] * len(self.lengths), [length] * len(self.lengths)

    @property
    def nbytes(self) -> int:
        """Bytes allocated, which may be more than those in use."""
        return sum(layer.nbytes for layer in self.layers)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that hold the state, by name. They are views, not copies."""
        self._check_whole()
        state = {name: torch.tensor(getattr(self, name)).long() for name in ("lengths", "positions", "documents")}
        return state | _by_layer(layer.state_dict() for layer in self.layers)

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        """Fill an empty cache with copies, on `device`, of a `state` that `state_dict` gave."""
        lengths = self.lengths_after(state["lengths"].tolist()) if len(state["lengths"]) else []
        self.lengths, self.positions, self.documents = lengths, state["positions"].tolist(), state["documents"].tolist()
        for index, layer in enumerate(self.layers):
            if own := below(state, f"layers.{index}."):
                layer.load_state_dict(own, device)

    def row(self, index: int) -> RowState:
        """Views of row `index`, which has read at least one token. They hold until the cache advances.

        Its history may be sliced along the first axis. If its snapshot is empty, the first n tokens of the history
        are the whole state after n tokens. Otherwise they need the snapshot that was taken at n.
        """
        self._check_whole()
        history = _by_layer(layer.history(index) for layer in self.layers)
        snapshot = _by_layer(layer.snapshot(index) for layer in self.layers)
        if self.documents:
            snapshot["document"] = torch.tensor([self.positions[index], self.documents[index]])
        return RowState(self.lengths[index], [history], snapshot)

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        """Fill an empty cache with copies on `device` of `rows`, which may come from several caches of one model."""
        self.lengths = self.lengths_after([row.length for row in rows])
        self.positions = list(self.lengths)
        if any("document" in row.snapshot for row in rows):
            self.positions, self.documents = torch.stack([row.snapshot["document"] for row in rows]).T.tolist()
        for index, layer in enumerate(self.layers):
            layer.load_rows([row.below(f"layers.{index}.") for row in rows], device)

    def _check_whole(self) -> None:
        if self._interrupted:
            raise ConfigError(
                "A call with this cache was interrupted, so it holds only a part of that call's tokens. "
                "Read the text again into a new cache."
            )


def _by_layer(layers: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"layers.{index}.{name}": x for index, tensors in enumerate(layers) for name, x in tensors.items()}

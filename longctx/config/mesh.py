"""How the ranks of a run divide its work."""

from typing import NamedTuple


class Mesh(NamedTuple):
    """Ranks are numbered with `tensor` varying fastest, since it sends the most and should stay within a node."""

    data: int = 1  # groups that each take a share of the batch
    context: int = 1  # slices of each sequence
    tensor: int = 1  # parts of each layer
    replicated: bool = False  # whether every rank keeps all weights (DDP), rather than a share (FSDP)

    @property
    def ranks(self) -> int:
        return self.data * self.context * self.tensor

    @property
    def weight_shards(self) -> int:
        return 1 if self.replicated else self.data * self.context

    def data_rank(self, rank: int) -> int:
        return rank // (self.context * self.tensor)

    def __str__(self) -> str:
        return f"{self.data} data x {self.context} context x {self.tensor} tensor"

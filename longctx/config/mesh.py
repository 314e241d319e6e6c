"""How the ranks of a run divide its work."""

from typing import NamedTuple


class Mesh(NamedTuple):
    """The tensor-parallel rank varies fastest, since it sends the most and should stay within a node."""

    dp_size: int = 1  # groups that each take a share of the batch
    cp_size: int = 1  # slices of each sequence
    tp_size: int = 1  # parts of each layer
    replicated: bool = False  # whether every rank keeps all weights (DDP), rather than a share (FSDP)

    @property
    def ranks(self) -> int:
        return self.dp_size * self.cp_size * self.tp_size

    @property
    def weight_shards(self) -> int:
        return 1 if self.replicated else self.dp_size * self.cp_size

    def data_rank(self, rank: int) -> int:
        return rank // (self.cp_size * self.tp_size)

    def __str__(self) -> str:
        return f"{self.dp_size} data x {self.cp_size} context x {self.tp_size} tensor"

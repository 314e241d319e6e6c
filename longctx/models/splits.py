"""How a model's modules divide among ranks, as plain data for `sharding/` to interpret.

A module that no rule names is replicated.
"""

from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from longctx.config.arithmetic import ceil_div
from longctx.models.keys import KeyTable


class ParallelStyle(Enum):
    COLWISE = auto()  # each rank makes some of the outputs
    ROWWISE = auto()  # each rank takes some of the inputs, and the results are summed
    VOCAB = auto()  # each rank has some of the tokens, padded so that they divide
    HEADWISE = auto()  # each rank applies the whole module to its own heads, and the gradients are summed


@dataclass(frozen=True)
class Split:
    style: ParallelStyle
    units: int  # how many heads, neurons or tokens there are; none is ever cut in two
    of: str  # what they are, for messages
    shareable: bool = False  # with fewer units than ranks, several ranks hold the same one

    def divides(self, ranks: int) -> bool:
        if self.style is ParallelStyle.VOCAB:
            return (ranks - 1) * ceil_div(self.units, ranks) < self.units  # the last rank gets a token
        return self.units % ranks == 0 or (self.shareable and ranks % self.units == 0)


# By module name.
Splits = dict[str, Split]


def attention_splits(heads: int, kv_heads: int, out: str) -> Splits:
    return {
        "q_proj": Split(ParallelStyle.COLWISE, heads, "heads"),
        out: Split(ParallelStyle.ROWWISE, heads, "heads"),
        **dict.fromkeys(("q_norm", "k_norm"), Split(ParallelStyle.HEADWISE, heads, "heads")),
        **dict.fromkeys(
            ("k_proj", "v_proj"), Split(ParallelStyle.COLWISE, kv_heads, "key/value heads", shareable=True)
        ),
    }


def mlp_splits(neurons: int, *, into: tuple[str, ...], out: str) -> Splits:
    return dict.fromkeys(into, Split(ParallelStyle.COLWISE, neurons, "neurons")) | {
        out: Split(ParallelStyle.ROWWISE, neurons, "neurons")
    }


class TensorParallelGroup:
    """The ranks that share a layer. Sharding replaces a module's `tp_group`; unsharded, it is one rank."""

    rank, size = 0, 1

    def all_gather(self, x: Tensor) -> Tensor:
        """All ranks' parts, end to end along the last axis."""
        return x

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's part of the last axis of a tensor that all ranks hold."""
        return x


@dataclass(frozen=True)
class FlashAttnFormat:
    """What flash-attn's GPT classes need, beyond the family's own splits."""

    table: KeyTable
    positions: str  # the position table, which is split by columns
    unused_positions: int  # its first rows, which flash-attn's table lacks
    tied_head: dict[str, str]  # the head, stored though it is tied, and the embedding that it repeats
    splittable: bool

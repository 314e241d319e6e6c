"""The decoder layer of every family: a mixer and a feed-forward, each on a residual branch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.kernels.blocks import FusedBlock
from longctx.layout import Layout
from longctx.models.layers.part import Part, PartCosts
from longctx.models.layers.rope import Rotations
from longctx.runtime.fusion import NotFusable, fused_form

MIXER, FEED_FORWARD = range(2)


class Branch(NamedTuple):
    """The names of the attributes in norm_sum(x + norm_after(part(norm(x)))). None leaves a norm out."""

    norm: str | None
    part: str
    norm_after: str | None = None
    norm_sum: str | None = None
    takes_layout: bool = False  # whether a feed-forward is called with the layout too


class DecoderLayer(Part):
    """A family gives the modules, under the names that its checkpoints have.

    A branch's output is scaled by `multiplier`, and in training it is dropped out. With `has_scalar`, a parameter
    scales the layer's output.
    """

    def __init__(
        self,
        dim: int,
        modules: Mapping[str, nn.Module],
        mixer: Branch,
        *feed_forwards: Branch,
        multiplier: float = 1.0,
        dropout: float = 0.0,
        has_scalar: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.branches, self.multiplier, self.dropout = dim, (mixer, *feed_forwards), multiplier, dropout
        self.layer_scalar = nn.Parameter(torch.empty(1)) if has_scalar else None
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, cache: Any = None) -> Tensor:
        for index in range(len(self.branches)):
            x = self.run_branch(index, x, layout, rotations, cache)
        return x

    def run_branch(self, index: int, x: Tensor, layout: Layout, rotations: Rotations, cache: Any) -> Tensor:
        part, normed = getattr(self, self.branches[index].part), self.branch_input(index, x, layout)
        if index == MIXER:
            return self.add_branch(index, x, part(normed, layout, rotations, cache))
        return self.add_branch(index, x, part(normed, layout) if self.branches[index].takes_layout else part(normed))

    def branch_input(self, index: int, x: Tensor, layout: Layout) -> Tensor:
        normed = self._normed(self.branches[index].norm, x)
        return normed if layout.branch_dtype is None else normed.to(layout.branch_dtype)

    def add_branch(self, index: int, x: Tensor, output: Tensor) -> Tensor:
        output = self._normed(self.branches[index].norm_after, output)
        output = F.dropout(output, self.dropout, self.training) if self.dropout else output
        x = x + output if self.multiplier == 1 else x + output * self.multiplier
        x = self._normed(self.branches[index].norm_sum, x)
        return x if (scalar := self._scalar_after(index)) is None else x * scalar.to(x.dtype)

    def fused_form(self, index: int) -> FusedBlock:
        norm, part, norm_after, norm_sum, _ = self.branches[index]
        if norm_sum is not None or (self.dropout and self.training):
            raise NotFusable(self, "has dropout, or norms its residual stream")
        before, after = (None if name is None else fused_form(getattr(self, name)) for name in (norm, norm_after))
        return FusedBlock(before, fused_form(getattr(self, part)), after, self.multiplier, self._scalar_after(index))

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        return torch.ones(shape) if name == "layer_scalar" else None

    def costs(self, context: int) -> PartCosts:
        # A branch keeps its norm's input and output, a further norm its input, and dropout its mask.
        kept = sum(2 + (branch.norm_after is not None) + bool(self.dropout) for branch in self.branches)
        return PartCosts(kept * self.dim)

    def _scalar_after(self, index: int) -> Tensor | None:
        return self.layer_scalar if index == len(self.branches) - 1 else None

    def _normed(self, name: str | None, x: Tensor) -> Tensor:
        return x if name is None else getattr(self, name)(x)

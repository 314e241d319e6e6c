"""The columns of a head that are kept out of its rounding, as in LLM.int8() (Dettmers et al., 2022).

A few of GPT-2's final features are a thousand times the others, and so multiply the rounding error of their weights.
Training has made those weights nearly equal for all tokens, so the columns can be found without any data.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class OutlierColumns(NamedTuple):
    columns: Tensor  # int64 [n]
    values: Tensor  # fp32 [rows, n]

    @classmethod
    def of(cls, weight: Tensor, count: int) -> Self:
        """Return the `count` columns of `weight` [rows, width] that vary least."""
        spreads = torch.cat([part.float().std(0) for part in weight.detach().split(64, 1)])
        columns = spreads.topk(count, largest=False).indices
        return cls(columns, weight.detach()[:, columns].float().contiguous())

    def without(self, x: Tensor) -> Tensor:
        """Return x [..., width] with zeros for these features."""
        return x.index_fill(-1, self.columns, 0)

    def product(self, x: Tensor) -> Tensor:
        """Return what these features of x [..., width] add to the output [..., rows]."""
        return x[..., self.columns].float() @ self.values.T

    def restore(self, rounded: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Write the exact columns into these dequantized rows [..., width]."""
        return rounded.index_copy_(-1, self.columns, self.values[rows].to(rounded.dtype))

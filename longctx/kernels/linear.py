"""Linear maps whose weights may be stored in a narrower dtype than the arithmetic uses."""

import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """x @ weight.T + bias, computed in the dtype of `x`."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

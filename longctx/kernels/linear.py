"""Linear maps whose weights may be stored in a narrower dtype than the arithmetic uses."""

import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, decoding_kernels, use_reference


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """x @ weight.T + bias, computed in the dtype of `x`."""
    cpu = None if use_reference(backend, x) else decoding_kernels(x)
    if cpu and (out := cpu.linear(x, weight, bias)) is not None:
        return out
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

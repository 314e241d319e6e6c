"""Linear maps whose weights may be stored in a narrower dtype than the arithmetic uses."""

import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, decoding_kernels, use_reference
from longctx.kernels.dtypes import matmul_dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """x @ weight.T + bias, computed in the dtype of `x`."""
    cpu = None if use_reference(backend, x) else decoding_kernels(x)
    if cpu and (out := cpu.linear(x, weight, bias)) is not None:
        return out
    dtype = matmul_dtype(x)  # under autocast, a weight that is narrow already is not copied
    return F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))

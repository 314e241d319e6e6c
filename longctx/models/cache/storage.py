"""Keys and values in the dtype of a cache."""

import torch
from torch import Tensor

from longctx.kernels.quantized import entry_bytes, pack_entries
from longctx.models.config import CacheDtype
from longctx.system.hardware import DTYPES

_BITS = {"int8": 8, "int4": 4}


def pack(x: Tensor, dtype: CacheDtype) -> Tensor:
    """From [..., head_dim] to what the attention kernels read in place."""
    return pack_entries(x, _BITS[dtype]) if dtype in _BITS else x.to(DTYPES.get(dtype, x.dtype))


def packed_bytes(head_dim: int, dtype: CacheDtype, compute_dtype: torch.dtype) -> int:
    return (
        entry_bytes(head_dim, _BITS[dtype]) if dtype in _BITS else head_dim * DTYPES.get(dtype, compute_dtype).itemsize
    )

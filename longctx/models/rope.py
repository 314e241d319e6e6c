"""Rotary positions: from frequencies to the rotation of one call."""

from functools import partial

import torch
from torch import Tensor

from longctx import kernels
from longctx.kernels import Backend
from longctx.models.layers import Rotation


def rotation_at(
    positions: Tensor, frequencies: Tensor, like: Tensor, *, interleaved: bool, backend: Backend, magnitude: float = 1.0
) -> Rotation:
    """Return the function that rotates heads [B, T, H, D] which stand at `positions` [B or 1, T].

    Angles are formed in fp64 on every call: in fp32 they are off by 0.03 at position 1,000,000, and a table kept in
    the module would be rounded along with the weights.
    """
    angles = positions[..., None, None].double() * frequencies.to(positions.device)
    turns = torch.polar(torch.full_like(angles, magnitude), angles)
    turns = turns if like.dtype == torch.float64 else turns.to(torch.complex64)
    return partial(kernels.rotate, turns=turns, interleaved=interleaved, backend=backend)

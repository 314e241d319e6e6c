"""Rotary positions: from frequencies to the rotation of one call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.transfer import constant_on, to_device, to_fp64


@dataclass(frozen=True)
class Rotation:
    """Rotates the heads [B, T, H, D] of one call. With fewer than D / 2 frequencies, only the first features do."""

    freqs_cis: Tensor
    interleaved: bool
    backend: Backend

    def __call__(self, x: Tensor) -> Tensor:
        if (width := 2 * self.freqs_cis.shape[-1]) < x.shape[-1]:
            return torch.cat([self(x[..., :width].contiguous()), x[..., width:]], -1)
        return kernels.rotate(x, self.freqs_cis, interleaved=self.interleaved, backend=self.backend)


# The rotations of one call, by RoPE base and head width.
Rotations = dict[tuple[float, int], Rotation]


def rotation_at(
    positions: Tensor,
    frequencies: Tensor,
    like: Tensor,
    *,
    interleaved: bool,
    backend: Backend,
    magnitude: float = 1.0,
    constant: bool = True,
) -> Rotation:
    """The rotation of tokens that stand at `positions` [B or 1, T].

    Angles are formed in fp64 on every call: in fp32 they are off by 0.03 at position 1,000,000, and a table kept in
    the module would be rounded along with the weights. `constant` frequencies are copied to a GPU once, and kept.
    """
    exact = to_fp64(positions)
    frequencies = constant_on(exact.device, frequencies) if constant else to_device(frequencies, exact.device)
    angles = exact[..., None, None] * frequencies
    freqs_cis = torch.polar(torch.full_like(angles, magnitude), angles)
    freqs_cis = freqs_cis if like.dtype == torch.float64 else freqs_cis.to(torch.complex64)
    return Rotation(freqs_cis.to(positions.device), interleaved, backend)

"""How the parts of a decoder layer describe themselves to the fused CPU kernel."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from torch import Tensor

from longctx.kernels.quantized import QuantizedMatrix


class FusedLinear(NamedTuple):
    weight: Tensor | QuantizedMatrix
    bias: Tensor | None


class FusedNorm(NamedTuple):
    """An RMS norm whose gain is `offset + weight`."""

    weight: Tensor
    offset: float
    eps: float


class FusedAttention(NamedTuple):
    q: FusedLinear
    k: FusedLinear
    v: FusedLinear
    out: FusedLinear
    q_norm: FusedNorm | None
    k_norm: FusedNorm | None
    head_dim: int
    kv_heads: int
    rope: Hashable  # its key among a call's rotations; None is no RoPE
    scale: float


class FusedMlp(NamedTuple):
    gate: FusedLinear
    up: FusedLinear
    out: FusedLinear
    activation: Literal["silu", "gelu_tanh"]


class FusedBlock(NamedTuple):
    """x + multiplier * norm_after(part(norm(x)))."""

    norm: FusedNorm
    part: FusedAttention | FusedMlp
    norm_after: FusedNorm | None
    multiplier: float

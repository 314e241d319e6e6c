"""How the parts of a decoder layer describe themselves to the CPU kernels."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from torch import Tensor

from longctx.kernels.quantized import QuantizedMatrix, QuantizedStack

Activation = Literal["silu", "gelu_tanh"]
UNIT_LENGTH_EPS = 1e-6  # the delta rule adds this to the squared length of a query or a key


class FusedLinear(NamedTuple):
    weight: Tensor | QuantizedMatrix
    bias: Tensor | None


class FusedNorm(NamedTuple):
    """An RMS norm whose gain is `offset + weight`, or 1 without a weight."""

    weight: Tensor | None
    offset: float
    eps: float


class FusedAttention(NamedTuple):
    q: FusedLinear
    k: FusedLinear | None  # None reads the keys and values of an earlier layer
    v: FusedLinear | None  # None takes what `k` gives
    out: FusedLinear
    q_norm: FusedNorm | None
    k_norm: FusedNorm | None
    v_norm: FusedNorm | None
    head_dim: int
    kv_heads: int
    rope: Hashable  # its key among a call's rotations; None is no RoPE
    scale: float
    output_gate: bool  # each head's query is followed by the gate of its output


class FusedRecurrence(NamedTuple):
    """All that lies between a recurrent mixer's input projections and its output projection.

    A token's inputs are those of `models/layers/mamba2.py` or `delta_net.py`, side by side.
    """

    rule: Literal["mamba2", "gated_delta"]
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor
    convolution_bias: Tensor | None
    a_log: Tensor
    dt_bias: Tensor
    norm: FusedNorm
    skip: Tensor | None = None  # Mamba's D
    dt_limit: tuple[float, float] = (0.0, float("inf"))


class FusedRecurrentMixer(NamedTuple):
    inputs: tuple[FusedLinear, ...]
    recurrence: FusedRecurrence
    out: FusedLinear


class FusedMlp(NamedTuple):
    gate: FusedLinear
    up: FusedLinear
    out: FusedLinear
    activation: Activation


class FusedExperts(NamedTuple):
    gate_up: Tensor | QuantizedStack  # [experts, 2 * hidden, width]
    down: Tensor | QuantizedStack  # [experts, width, hidden]
    activation: Activation


class FusedMoe(NamedTuple):
    router: FusedLinear
    per_token: int
    normalize: bool
    experts: FusedExperts
    shared: FusedMlp | None
    shared_gate: FusedLinear | None


class FusedLayerInput(NamedTuple):
    """out(activation(gate(x)) * the input of this layer)."""

    gate: FusedLinear
    out: FusedLinear
    activation: Activation
    layer: int


class FusedBlock(NamedTuple):
    """(x + multiplier * norm_after(part(norm(x)))) * scalar."""

    norm: FusedNorm | None
    part: FusedAttention | FusedRecurrentMixer | FusedMlp | FusedMoe | FusedLayerInput
    norm_after: FusedNorm | None
    multiplier: float
    scalar: Tensor | None


class FusedEnds(NamedTuple):
    """What lies around a model's only stack of layers."""

    embedding: Tensor | QuantizedMatrix
    input_multiplier: float
    norm: FusedNorm
    output_multiplier: float

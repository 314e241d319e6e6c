"""The short causal convolution of each channel that precedes a recurrence."""

import torch
from torch import Tensor


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None = None, positions: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the outputs [B, T, C], and the `past` of the next call.

    Args:
        x: [B, T, C].
        weight, bias: [C, 1, K] and [C], as a depthwise `nn.Conv1d` has them.
        past: [B, K - 1, C], the inputs before `x`, or None for zeros.
        positions: [B, T], if a row holds several documents. No input reaches into the next one.
    """
    taps, length = weight[:, 0].T.to(x.dtype), x.shape[1]
    past = x.new_zeros(len(x), len(taps) - 1, x.shape[2]) if past is None else past.to(x.dtype)
    inputs, out = torch.cat([past, x], 1), x * taps[-1]
    for lag in range(1, len(taps)):
        earlier = inputs[:, -lag - length : -lag]
        out = out.addcmul(earlier if positions is None else earlier * (positions >= lag)[..., None], taps[-1 - lag])
    return out if bias is None else out + bias.to(x.dtype), inputs[:, length:]

"""One decoding step through chosen neurons or chosen heads. Among their indices, -1 stands for none.

Copying the chosen weights or keys would cost more than skipping the others saves, so the tuned paths read in place.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.attention import Row, attention
from longctx.kernels.backend import Backend, decoding_kernels, use_reference
from longctx.kernels.linear import linear


def as_mask(indices: Tensor, size: int) -> Tensor:
    """From indices [..., K] to booleans [..., size]."""
    mask = torch.zeros(*indices.shape[:-1], size + 1, dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices + 1, True)[..., 1:]


def selected_mlp(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    neurons: Tensor | None,
    backend: Backend = "auto",
) -> Tensor:
    """A ReLU MLP, without its second bias: [B, D].

    Args:
        x: [B, D].
        fc1_weight, fc1_bias: [F, D] and [F].
        fc2_weight: [D, F], best stored one neuron to a row, as the transposed view of [F, D].
        neurons: [K], distinct and the same for all rows. None is all of them.
    """
    reference = use_reference(backend, x)
    cpu = None if reference else decoding_kernels(x)
    if cpu and (out := cpu.selected_mlp(x, fc1_weight, fc1_bias, fc2_weight.T, neurons)) is not None:
        return out
    if reference or neurons is None:
        hidden = F.relu(linear(x, fc1_weight, fc1_bias, backend))
        kept = hidden if neurons is None else hidden * as_mask(neurons, len(fc1_weight))
        return linear(kept, fc2_weight, None, backend)
    # Many rows share the cost of the copy.
    hidden = F.relu(linear(x, fc1_weight[neurons], fc1_bias[neurons], backend)) * (neurons >= 0)
    return linear(hidden, fc2_weight.T[neurons].T, None, backend)


def selected_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, heads: Tensor, backend: Backend = "auto"
) -> Tensor:
    """`attention` for one query a row, [B, 1, H, D], with zeros for the heads that `heads` [B, K] does not list."""
    cpu = None if use_reference(backend, q) else decoding_kernels(q[:1])  # memory is the limit at any batch size
    if cpu:
        rows = rows or [Row((1,), 0, k.shape[1])] * len(q)
        spans = [(row.key_start, row.key_stop) if row.documents else (0, 0) for row in rows]
        if (out := cpu.selected_attention(q, k, v, spans, heads)) is not None:
            return out
    return attention(q, k, v, rows, backend=backend) * as_mask(heads, q.shape[2])[:, None, :, None]

"""One decoding step through chosen neurons or chosen heads. Among their indices, -1 stands for none.

Copying the chosen weights or keys would cost more than skipping the others saves, so the tuned paths read in place.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.attention import attention
from longctx.kernels.backend import Backend, choose, decoding_kernels, triton_choice
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.linear import linear
from longctx.kernels.ops import attention_op, mlp_op
from longctx.kernels.reference import mask_heads, reference_selected_mlp
from longctx.kernels.rows import Row, step_spans
from longctx.kernels.transfer import int32_like


def selected_mlp(
    x: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    neurons: Tensor | None,
    backend: Backend = "auto",
    autotune: bool = False,
) -> Tensor:
    """A ReLU MLP, without its second bias: [B, D].

    Args:
        x: [B, D].
        fc1_weight, fc1_bias: [F, D] and [F].
        fc2_weight: [D, F], best stored one neuron to a row, as the transposed view of [F, D].
        neurons: [K], distinct and the same for all rows. None is all of them.
    """
    chosen = choose("selected MLP", backend, x, matmul_dtype(x), x.shape[1:], autotune=autotune)
    if chosen == "triton" and neurons is not None and not _needs_gradient(x, fc1_weight, fc1_bias, fc2_weight):
        return mlp_op(x.to(matmul_dtype(x)), fc1_weight, fc1_bias, fc2_weight, neurons, triton_choice(autotune))
    cpu = None if chosen == "reference" else decoding_kernels(x)
    if cpu and (out := cpu.selected_mlp(x, fc1_weight, fc1_bias, fc2_weight.T, neurons)) is not None:
        return out
    if chosen == "reference" or neurons is None:
        return reference_selected_mlp(x, fc1_weight, fc1_bias, fc2_weight, neurons)
    # Many rows share the cost of the copy.
    hidden = F.relu(linear(x, fc1_weight[neurons], fc1_bias[neurons], backend)) * (neurons >= 0)
    return linear(hidden, fc2_weight.T[neurons].T, None, backend)


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Sequence[Row] | None,
    heads: Tensor,
    backend: Backend = "auto",
    autotune: bool = False,
) -> Tensor:
    """`attention` for one query a row, [B, 1, H, D], with zeros for the heads that `heads` [B, K] does not list."""
    chosen = choose("selected attention", backend, q, k.dtype, (q.shape[3], q.shape[3]), autotune=autotune)
    if chosen == "triton" and not _needs_gradient(q, k, v):
        spans = int32_like(q, step_spans(k, rows))
        return attention_op(q.to(k.dtype), k, v.to(k.dtype), spans, heads, triton_choice(autotune))
    cpu = None if chosen == "reference" else decoding_kernels(q[:1])  # memory is the limit at any batch size
    if cpu and rows is None and cpu.reads_in_place(k, v, q.shape[3]):
        out = cpu.selected_attention(q, cpu.as_pages(k, v, q.shape[3]), heads)
        if out is not None:
            return out
    return mask_heads(attention(q, k, v, rows, backend=backend), heads)


def _needs_gradient(*inputs: Tensor) -> bool:
    """The kernels are for decoding, and have no backward pass."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)

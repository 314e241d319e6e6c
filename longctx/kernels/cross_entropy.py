"""The output projection and its cross-entropy in one step, so that only a few rows of logits exist at a time.

Targets may be on the host, where finding the scored ones does not wait for a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, use_reference
from longctx.kernels.dtypes import accumulator_dtype, matmul_dtype
from longctx.kernels.transfer import to_device

IGNORE = -100


def logit_rows(vocab_size: int, device: torch.device) -> int:
    """Rows of logits in a block: enough that reading the weights is a small part of the product."""
    return 2048 if device.type == "cuda" else max(256, 2**20 // vocab_size)


def loss_bytes(rows: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, learns: bool) -> int:
    """The peak of `cross_entropy_sum` and its backward pass, for a weight [V, D] that `learns` or is frozen."""
    narrow, entries = dtype.itemsize if dtype.itemsize < 4 else 0, shape[0] * shape[1] * learns
    logits = min(rows, logit_rows(shape[0], device)) * shape[0]
    # A block's logits and the weight's gradient, in fp32 and as products; or that gradient before and after scaling.
    return max((4 + narrow) * (logits + entries), 8 * entries)


def token_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto") -> Tensor:
    """The loss [N] of logits `hidden @ weight.T`, for hidden [N, D] and weight [V, D]; 0 where a target is IGNORE."""
    return cross_entropy_and_log_sum(hidden, weight, targets, backend)[0]


def cross_entropy_sum(hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto") -> Tensor:
    """The sum of `token_cross_entropy`. Its backward pass is a quarter cheaper, as no logit is computed twice."""
    if use_reference(backend, hidden) or not torch.is_grad_enabled():
        return token_cross_entropy(hidden, weight, targets, backend).sum()
    return _LossSum.apply(*_scored_rows(hidden, weight, targets)[:3])


def cross_entropy_and_log_sum(hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto") -> Tensor:
    """[2, N]: `token_cross_entropy`, and the log of the softmax's denominator for the same rounded logits.

    A vocabulary split over ranks combines these. Both are 0 where a target is IGNORE.
    """
    if use_reference(backend, hidden):
        logits, targets = F.linear(hidden, weight.to(hidden.dtype)), to_device(targets, hidden.device)
        logits = logits.to(accumulator_dtype(logits))
        losses = F.cross_entropy(logits, targets, reduction="none")
        return torch.stack([losses, logits.logsumexp(-1) * (targets != IGNORE)])
    *inputs, rows = _scored_rows(hidden, weight, targets)
    results = _TokenLosses.apply(*inputs)
    return results if rows is None else results.new_zeros(2, len(targets)).index_copy(1, rows, results)


def _scored_rows(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The inputs in the matmul's dtype and without the skipped rows, and the rows that are left unless that is all."""
    scored, dtype, rows = (targets != IGNORE).nonzero()[:, 0], matmul_dtype(hidden), None
    if len(scored) < len(targets):
        rows = to_device(scored, hidden.device)
        hidden, targets = hidden.index_select(0, rows), targets[scored]
    return hidden.to(dtype), weight.to(dtype), to_device(targets, hidden.device), rows


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        return _sweep(hidden, weight, targets, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight, targets = ctx.saved_tensors
        _, grad_hidden, grad_weight = _sweep(hidden, weight, targets, ctx.needs_input_grad[:2], grad)
        return grad_hidden, grad_weight, None


class _LossSum(torch.autograd.Function):
    """A sum weighs all rows alike, so the forward pass can take both gradients while each block of logits is there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        results, *grads = _sweep(hidden, weight, targets, ctx.needs_input_grad[:2])
        ctx.save_for_backward(*grads)
        return results[0].sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if unit is None else unit * grad for unit in ctx.saved_tensors), None


def _sweep(
    hidden: Tensor, weight: Tensor, targets: Tensor, wanted: tuple[bool, bool], grad: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the losses and log-sums [2, N], and whichever are `wanted` of the gradients for `hidden` and `weight`.

    `grad` [2, N] is the gradient of those results. None stands for that of the losses' sum.
    """
    wide, block = accumulator_dtype(hidden), logit_rows(len(weight), hidden.device)
    results = hidden.new_empty(2, len(hidden), dtype=wide)
    grad_hidden = torch.empty_like(hidden) if wanted[0] else None
    grad_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
    # All blocks share two buffers, which in fp32 are one.
    narrow_buffer = hidden.new_empty(min(block, len(hidden)), len(weight))
    wide_buffer = narrow_buffer if hidden.dtype == wide else torch.empty_like(narrow_buffer, dtype=wide)
    for start in range(0, len(hidden), block):
        rows, left = slice(start, start + block), len(hidden) - start
        narrow, picked = torch.mm(hidden[rows], weight.T, out=narrow_buffer[:left]), targets[rows, None]
        logits = wide_buffer[:left].copy_(narrow)
        target_logits = logits.gather(1, picked)[:, 0]
        log_probs = torch.log_softmax(logits, -1, out=logits)
        results[0, rows] = losses = -log_probs.gather(1, picked)[:, 0]
        results[1, rows] = target_logits + losses
        if not any(wanted):
            continue
        grad_logits = log_probs.exp_()
        if grad is not None:
            grad_logits *= grad[:, rows, None].sum(0)
        grad_logits.scatter_add_(1, picked, logits.new_full(picked.shape, -1) if grad is None else -grad[0, rows, None])
        narrow.copy_(grad_logits)
        if grad_hidden is not None:
            torch.mm(narrow, weight, out=grad_hidden[rows])
        if grad_weight is not None and hidden.dtype == wide:
            grad_weight.addmm_(narrow.T, hidden[rows])
        elif grad_weight is not None:
            grad_weight += narrow.T @ hidden[rows]
    return results, grad_hidden, grad_weight

"""The output projection and its cross-entropy in one step, so that only a few rows of logits exist at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, use_reference
from longctx.kernels.dtypes import accumulator_dtype, matmul_dtype

IGNORE = -100


def logit_rows(vocab_size: int, device: torch.device) -> int:
    """Rows of logits in a block: enough that reading the weights is a small part of the product."""
    return 2048 if device.type == "cuda" else max(256, 2**20 // vocab_size)


def token_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto") -> Tensor:
    """The loss [N] of logits `hidden @ weight.T`, for hidden [N, D] and weight [V, D]; 0 where a target is IGNORE."""
    if use_reference(backend, hidden):
        logits = F.linear(hidden, weight.to(hidden.dtype))
        return F.cross_entropy(logits.to(accumulator_dtype(logits)), targets, reduction="none")
    hidden, weight, scored = _scored_rows(hidden, weight, targets)
    losses = _TokenLosses.apply(hidden, weight, targets[scored])
    return losses.new_zeros(targets.shape).masked_scatter(scored, losses)


def cross_entropy_sum(hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto") -> Tensor:
    """The sum of `token_cross_entropy`. Its backward pass is a quarter cheaper, as no logit is computed twice."""
    if use_reference(backend, hidden) or not torch.is_grad_enabled():
        return token_cross_entropy(hidden, weight, targets, backend).sum()
    hidden, weight, scored = _scored_rows(hidden, weight, targets)
    return _LossSum.apply(hidden, weight, targets[scored])


def log_sum_exp(hidden: Tensor, weight: Tensor, backend: Backend = "auto") -> Tensor:
    """The log of the softmax's denominator, [N]. A vocabulary split over ranks combines these."""
    if use_reference(backend, hidden):
        logits = F.linear(hidden, weight.to(hidden.dtype))
        return logits.to(accumulator_dtype(logits)).logsumexp(-1)
    dtype = matmul_dtype(hidden)
    return _TokenLosses.apply(hidden.to(dtype), weight.to(dtype), None)


def _scored_rows(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scored, dtype = targets != IGNORE, matmul_dtype(hidden)
    return (hidden if scored.all() else hidden[scored]).to(dtype), weight.to(dtype), scored


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor | None) -> Tensor:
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
        losses, *grads = _sweep(hidden, weight, targets, ctx.needs_input_grad[:2])
        ctx.save_for_backward(*grads)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if unit is None else unit * grad for unit in ctx.saved_tensors), None


def _sweep(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, wanted: tuple[bool, bool], row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the losses, and whichever are `wanted` of their weighted sum's gradients for `hidden` and `weight`.

    A loss is the log-sum-exp of a row's logits, less its target's logit if there are targets.
    """
    wide = accumulator_dtype(hidden)
    losses = hidden.new_empty(len(hidden), dtype=wide)
    grad_hidden = torch.empty_like(hidden) if wanted[0] else None
    grad_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
    for rows, log_probs, log_sums in _log_probabilities(hidden, weight):
        picked = None if targets is None else targets[rows, None]
        losses[rows] = log_sums if picked is None else -log_probs.gather(1, picked).squeeze(1)
        if not any(wanted):
            continue
        grad_logits = log_probs.exp_()
        if picked is not None:
            grad_logits.scatter_add_(1, picked, log_probs.new_full(picked.shape, -1))
        if row_weights is not None:
            grad_logits *= row_weights[rows, None]
        grad_logits = grad_logits.to(hidden.dtype)
        if grad_hidden is not None:
            torch.mm(grad_logits, weight, out=grad_hidden[rows])
        if grad_weight is not None and hidden.dtype == wide:
            grad_weight.addmm_(grad_logits.T, hidden[rows])
        elif grad_weight is not None:
            grad_weight += grad_logits.T @ hidden[rows]
    return losses, grad_hidden, grad_weight


def _log_probabilities(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield block after block, in one reused buffer, each with its rows' log-sum-exp."""
    block = logit_rows(len(weight), hidden.device)
    buffer = hidden.new_empty(min(block, len(hidden)), len(weight))
    for start in range(0, len(hidden), block):
        rows = slice(start, start + block)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden) - start]).to(accumulator_dtype(hidden))
        first = logits[:, 0].clone()
        torch.log_softmax(logits, -1, out=logits)
        yield rows, logits, first - logits[:, 0]

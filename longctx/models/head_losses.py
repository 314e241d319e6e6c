"""The losses of a head. None of them holds all logits."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longctx.kernels import IGNORE
from longctx.kernels.cross_entropy import logit_rows
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.transfer import to_device
from longctx.models.layers import LMHead
from longctx.runtime.fusion import why_altered


def loss_sum(head: LMHead, hidden: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """The summed cross-entropy of `targets` [N], from the head's input `hidden` [N, D]."""
    return by_calling(head, hidden, targets, vocab).sum() if _must_be_called(head) else head.loss_sum(hidden, targets)


def token_losses(head: LMHead, hidden: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """The terms [N] of `loss_sum`."""
    return by_calling(head, hidden, targets, vocab) if _must_be_called(head) else head.token_losses(hidden, targets)


def by_calling(head: LMHead, hidden: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """`token_losses` by calling the head. The kernels read its weight, and would skip a hook or a soft cap."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        return F.cross_entropy(logits.to(accumulator_dtype(logits)), targets, ignore_index=IGNORE, reduction="none")

    rows = logit_rows(vocab, hidden.device)
    blocks = zip(hidden.split(rows), to_device(targets, hidden.device).split(rows), strict=True)
    return torch.cat([checkpoint(losses, *block, use_reentrant=False) for block in blocks])


def _must_be_called(head: LMHead) -> bool:
    return head.softcap is not None or bool(why_altered(head))

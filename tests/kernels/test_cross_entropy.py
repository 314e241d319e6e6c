from functools import partial

import pytest
import torch
import torch.nn.functional as F

from longctx.kernels import IGNORE, cross_entropy, cross_entropy_and_log_sum, cross_entropy_sum, token_cross_entropy
from tests.helpers import with_gradients


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "logit_rows", lambda *_: 16)


@pytest.mark.parametrize(("ours", "reduction"), [(cross_entropy_sum, "sum"), (token_cross_entropy, "none")])
@pytest.mark.parametrize(("rows", "skipped"), [(1, 0), (16, 0), (17, 0), (50, 0.4), (5, 1)])
def test_blocks_match_whole_logits(ours, reduction, rows, skipped):
    x = torch.randn(rows, 8).double(), torch.randn(37, 8).double()
    targets = torch.randint(37, (rows,)).masked_fill(torch.rand(rows) < skipped, IGNORE)
    expected = with_gradients(lambda h, w: F.cross_entropy(h @ w.T, targets, reduction=reduction), *x)
    torch.testing.assert_close(with_gradients(partial(ours, targets=targets), *x), expected)


def test_under_autocast_the_loss_and_the_gradients_are_fp32():
    x, loss = (torch.randn(50, 8), torch.randn(37, 8)), partial(cross_entropy_sum, targets=torch.randint(37, (50,)))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = with_gradients(loss, *x)
    torch.testing.assert_close(mixed, with_gradients(loss, *x), atol=0.15, rtol=0.02)  # bf16 has 8 bits


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_losses_and_log_sums(backend):
    x, targets = (torch.randn(50, 8).double(), torch.randn(37, 8).double()), torch.randint(37, (50,))
    targets[::3] = IGNORE

    def plain(hidden, weight):
        logits = hidden @ weight.T
        return torch.stack([F.cross_entropy(logits, targets, reduction="none"), logits.logsumexp(-1) * (targets >= 0)])

    ours = partial(cross_entropy_and_log_sum, targets=targets, backend=backend)
    torch.testing.assert_close(with_gradients(ours, *x), with_gradients(plain, *x))

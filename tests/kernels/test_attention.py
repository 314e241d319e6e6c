from functools import partial
from importlib import import_module

import pytest
import torch

from longctx.kernels import Row, attention
from tests.helpers import with_gradients


def masked_softmax(visible, q, k, v):
    """Attention under an explicit mask [B, Tq, Tk]; zeros for a query that sees nothing."""
    k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum(
        "bhqk,bkhd->bqhd", scores.masked_fill(~visible[:, None], -1e9).softmax(-1) * visible[:, None], v
    )


def inputs(queries, keys):
    return torch.randn(2, queries, 4, 8).double(), *torch.randn(2, 2, keys, 2, 8).double()


@pytest.fixture(params=["auto", "reference", "the calls for CUDA"])
def backend(request, monkeypatch):
    if request.param == "the calls for CUDA":
        module = import_module("longctx.kernels.attention")
        monkeypatch.setattr(module, "_sdpa", module._gpu_sdpa)
    return "reference" if request.param == "reference" else "auto"


@pytest.mark.parametrize("window", [None, 1, 5, 300])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 9), (7, 7), (3, 20), (600, 600), (290, 700)])
def test_the_last_query_sits_on_the_last_key(queries, keys, window, backend):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = ((distance >= 0) & (distance < (window or keys)))[None]
    x = inputs(queries, keys)
    actual = with_gradients(partial(attention, window=window, backend=backend), *x)
    torch.testing.assert_close(actual, with_gradients(partial(masked_softmax, visible), *x))


@pytest.mark.parametrize(("length", "window"), [(70, None), (300, None), (300, 33)])
def test_autocast_gives_its_dtype_at_every_length(length, window):
    x = [each.float() for each in inputs(length, length)]
    under_autocast = torch.autocast("cpu", torch.bfloat16)(partial(attention, window=window))
    assert under_autocast(*x).dtype == torch.bfloat16
    actual = with_gradients(lambda *qkv: under_autocast(*qkv).float(), *x)
    torch.testing.assert_close(actual, with_gradients(partial(attention, window=window), *x), atol=0.05, rtol=0.05)


def test_rows_keep_documents_padding_and_stale_keys_apart(backend):
    rows = [Row((2, 3), 1, 8), Row((3,), 0, 3)]
    seen = [[(1, 4), (1, 5), (5, 6), (5, 7), (5, 8)], [(0, 1), (0, 2), (0, 3), (0, 0), (0, 0)]]
    visible = torch.tensor([[[start <= key < stop for key in range(9)] for start, stop in row] for row in seen])
    x = inputs(5, 9)
    actual = with_gradients(partial(attention, rows=rows, backend=backend), *x)
    torch.testing.assert_close(actual, with_gradients(partial(masked_softmax, visible), *x))

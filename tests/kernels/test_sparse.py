import pytest
import torch
import torch.nn.functional as F

from longctx.kernels import Row, attention
from longctx.kernels.sparse import selected_attention, selected_mlp
from tests.helpers import assert_close


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width", "count"), [(1, 64, 1), (3, 37, 6), (8, 80, 41), (2, 16, 0), (20, 24, 9)])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@torch.no_grad()
def test_the_mlp_uses_the_listed_neurons_only(rows, width, count, storage, backend):
    x, chosen = torch.randn(rows, width), torch.randperm(50)[:count]
    into, bias, back = (torch.randn(shape).to(storage) for shape in ((50, width), (50,), (50, width)))
    expected = F.relu(x @ into[chosen].float().T + bias[chosen]) @ back[chosen].float()
    assert_close(selected_mlp(x, into, bias, back.T, F.pad(chosen, (1, 1), value=-1), backend), expected)
    assert_close(selected_mlp(x, into, bias, back.T, None, backend), F.relu(x @ into.float().T + bias) @ back.float())


@pytest.mark.parametrize(("batch", "kv_heads", "width"), [(3, 6, 64), (3, 2, 20), (18, 6, 8)])
@torch.no_grad()
def test_attention_computes_the_listed_heads_only(batch, kv_heads, width):
    q, (k, v) = torch.randn(batch, 1, 6, width), torch.randn(2, batch, kv_heads, 300, width).transpose(2, 3)
    rows = [Row((1,), 0, 300), Row((1,), 4, 5), Row((), 0, 0)] * (batch // 3)
    heads = torch.tensor([[4, 0, -1], [-1, 5, 1], [2, 3, 0]] * (batch // 3))
    expected = attention(q, k, v, rows, backend="reference")
    expected[0::3, :, [1, 2, 3, 5]], expected[1::3, :, [0, 2, 3, 4]] = 0, 0
    assert_close(selected_attention(q, k, v, rows, heads), expected)
    assert_close(selected_attention(q, k, v, rows, heads, "reference"), expected)


@torch.no_grad()
def test_what_is_not_chosen_is_not_read():
    """NaN would spread through a mask."""
    x, (into, back), bias = torch.randn(2, 32), torch.randn(2, 10, 32), torch.zeros(10)
    into[1::2] = back[1::2] = bias[1::2] = torch.nan
    assert selected_mlp(x, into, bias, back.T, torch.arange(0, 10, 2)).isfinite().all()
    q, k = torch.randn(2, 1, 4, 16), torch.randn(2, 9, 4, 16)
    k[:, :, [0, 2]] = torch.nan
    assert selected_attention(q, k, k, None, torch.tensor([[1, 3], [3, -1]])).isfinite().all()

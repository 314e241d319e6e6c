import pytest
import torch

from longctx.kernels import gated_retention
from longctx.kernels.reference import recurrent_retention
from tests.helpers import with_gradients


def inputs(length, dtype=torch.float64):
    q, k = torch.randn(2, 2, length, 3, 8, dtype=dtype)
    v, state = torch.randn(2, length, 3, 6, dtype=dtype), torch.randn(2, 3, 8, 6, dtype=dtype)
    return [q, k, v, -torch.rand(2, length, 3, dtype=dtype), state]


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 130])
def test_chunks_match_the_recurrence_in_output_state_and_gradients(length):
    x = inputs(length)
    torch.testing.assert_close(with_gradients(gated_retention, *x), with_gradients(recurrent_retention, *x))


@pytest.mark.parametrize("log_gate", [-20.0, 0.0])
def test_extreme_gates_stay_finite_and_right_in_fp32(log_gate):
    x = inputs(256, torch.float32)
    x[3].fill_(log_gate)
    exact = with_gradients(recurrent_retention, *(each.double() for each in x))
    for actual, expected in zip(with_gradients(gated_retention, *x), exact, strict=True):
        # fp32 sums of up to 256 terms, judged against the largest entry.
        assert (actual - expected).abs().max() <= 3e-5 * max(expected.abs().max(), 1)


def test_a_gate_of_minus_infinity_forgets_everything():
    x = inputs(150)
    x[3][:, [0, 64, 70]] = -torch.inf
    torch.testing.assert_close(with_gradients(gated_retention, *x), with_gradients(recurrent_retention, *x))
    alone, _ = gated_retention(*(each[:, 70:] for each in x[:4]))
    torch.testing.assert_close(gated_retention(*x)[0][:, 70:], alone)


def test_the_state_stays_fp32_under_bf16():
    q, k, v, log_gate, _ = inputs(70, torch.bfloat16)
    out, state = gated_retention(q, k, v, log_gate)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)

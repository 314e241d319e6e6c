from functools import partial

import pytest
import torch

from longctx.kernels import rms_norm, rotate, swiglu
from tests.helpers import with_gradients


def assert_tuned_matches_reference(kernel, *shapes):
    x = [torch.randn(shape).double() for shape in shapes]
    torch.testing.assert_close(with_gradients(kernel, *x), with_gradients(partial(kernel, backend="reference"), *x))


def test_rms_norm():
    assert_tuned_matches_reference(partial(rms_norm, eps=1e-3), (2, 5, 7), (7,))
    assert_tuned_matches_reference(partial(rms_norm, weight=None, eps=1e-3), (2, 5, 3, 7))


def test_swiglu():
    assert_tuned_matches_reference(swiglu, (2, 5, 7), (2, 5, 7))


@pytest.mark.parametrize("interleaved", [True, False])
def test_rotate(interleaved):
    freqs_cis = torch.randn(1, 5, 1, 3, dtype=torch.complex128)
    assert_tuned_matches_reference(partial(rotate, freqs_cis=freqs_cis, interleaved=interleaved), (2, 5, 3, 6))

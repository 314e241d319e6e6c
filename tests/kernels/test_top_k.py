import pytest
import torch

from longctx.kernels import top_k
from longctx.kernels.quantized import pack_entries, unpack_entries
from tests.helpers import assert_close


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_keys_are_widened_in_parts_and_give_the_same_products(bits, monkeypatch):
    def watched(entries, *others):
        widened.append(entries.shape[1])
        return unpack_entries(entries, *others)

    q, k, widened = torch.randn(2, 3, 4, 32), pack_entries(torch.randn(2, 70, 2, 32), bits), []
    keys = unpack_entries(k, 32, torch.float32).repeat_interleave(2, 2)
    monkeypatch.setattr(top_k, "_KEYS_AT_ONCE", 32)
    monkeypatch.setattr(top_k, "unpack_entries", watched)
    assert_close(top_k.key_products(q, k), torch.einsum("bqhd,bkhd->bhqk", q, keys))
    assert widened == [32, 32, 6]

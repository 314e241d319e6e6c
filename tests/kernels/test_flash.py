from functools import partial

import pytest
import torch

from longctx.errors import ConfigError
from longctx.kernels import Row, attention
from longctx.kernels.checks import Inputs, attention_errors, error, excess
from tests.helpers import random_ids, tiny_model

CPU = torch.device("cpu")
# Queries and keys in a row, the rows, and the calls that they take with gradients and without.
LAYOUTS = {
    "whole": (7, 7, None, ["func", "func"]),
    "after a cache": (3, 20, None, ["func", "func"]),
    "one token": (1, 9, [Row((1,), 2, 8)] * 2, ["func", "func"]),
    "one token, unequal caches": (1, 9, [Row((1,), 2, 8), Row((1,), 0, 3)], ["func", "func", "kvcache"]),
    "a piece, unequal caches": (3, 12, [Row((3,), 0, 12), Row((3,), 1, 5)], ["func", "func", "kvcache"]),
    "packed": (9, 9, [Row((2, 7), 0, 9), Row((4, 1, 4), 0, 9)], ["varlen", "varlen"]),
    "packed, padded and cached": (5, 9, [Row((2, 3), 1, 8), Row((3,), 0, 3)], ["varlen", "varlen"]),
    "a row of padding": (4, 9, [Row((), 0, 5), Row((4,), 2, 9)], ["varlen", "varlen"]),
}


@pytest.mark.parametrize("window", [None, 2, 3, 50])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_the_reference(layout, window, flash_calls):
    queries, keys, rows, calls = LAYOUTS[layout]
    draw = Inputs(CPU, torch.float16, strided=window == 3)
    errors = attention_errors(draw, (2, queries, 6, 8), keys, 2, rows, window, partial(attention, backend="flash"))
    assert not excess(errors, torch.float16)
    assert flash_calls == calls


@pytest.mark.parametrize("window", [None, 2, 3, 50])
@pytest.mark.parametrize("layout", [name for name, (*_, calls) in LAYOUTS.items() if "varlen" in calls])
def test_without_it_all_documents_take_one_call_of_pytorchs_kernel(layout, window, pytorch_flash_calls):
    queries, keys, rows, _ = LAYOUTS[layout]
    draw = Inputs(CPU, torch.float16, strided=window == 3)
    errors = attention_errors(draw, (2, queries, 6, 8), keys, 2, rows, window, attention)
    assert not excess(errors, torch.float16)
    assert pytorch_flash_calls == ["varlen"] * 3  # forward, backward, and without gradients


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 8), (torch.float16, 12)])
def test_what_pytorchs_kernel_refuses_goes_through_sdpa(dtype, width, pytorch_flash_calls):
    queries, keys, rows, _ = LAYOUTS["packed"]
    assert not excess(
        attention_errors(Inputs(CPU, dtype), (2, queries, 6, width), keys, 2, rows, None, attention), dtype
    )
    assert not pytorch_flash_calls


def test_a_window_of_one_is_the_token_itself(flash_calls):
    q, k, v = torch.randn(3, 2, 5, 4, 8).bfloat16()
    assert attention(q, k, v, window=1, backend="flash").equal(v)


def test_nothing_but_padding_makes_no_call(flash_calls):
    x = torch.ones(1, 3, 2, 8).half()
    assert not attention(x, x, x, [Row((), 0, 0)], backend="flash").any()
    assert not flash_calls


def test_autocast_sets_the_dtype(flash_calls):
    q, k, v = torch.randn(3, 2, 5, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v.bfloat16(), backend="flash")
    assert out.dtype == torch.bfloat16
    assert error(out, attention(q, k, v)) < 1e-2


def test_dropout_acts_in_training_only(flash_calls):
    model = tiny_model("gpt2", backend="flash", compute_dtype="fp16", attention_dropout=0.5, dropout=0.0)
    ids = random_ids(2, 9)
    assert model(ids).equal(model(ids))
    assert not model.train()(ids).equal(model(ids))


@pytest.mark.parametrize("variant", ["yoco", "yoco_window", "gpt2", "mistral"])
def test_a_model_reads_padded_documents_in_pieces_and_decodes(variant, flash_calls):
    ids, documents = random_ids(2, 24), torch.arange(24).expand(2, 24) // 15
    mask = torch.arange(24) >= torch.tensor([[0], [6]])
    expected = tiny_model(variant)(ids, mask, documents)
    model = tiny_model(variant, backend="flash", compute_dtype="fp16")
    cache = model.new_cache()
    pieces = zip(*(x.split([13, 8, 1, 1, 1], 1) for x in (ids, mask, documents)), strict=True)
    logits = torch.cat([model(*piece, cache=cache) for piece in pieces], 1)
    assert error(logits[mask], expected[mask]) < 1e-2  # fp16 through a few layers
    assert "func" in flash_calls
    assert error(model(ids, mask, documents)[mask], expected[mask]) < 1e-2
    assert "varlen" in flash_calls


@pytest.mark.parametrize(
    ("dtype", "width", "dropout", "reason"),
    [
        (torch.float32, 8, 0.0, "bf16 or fp16, not fp32"),
        (torch.float16, 264, 0.0, "at most 256, not 264"),
        (torch.float16, 256, 0.1, "at most 192, not 256"),
    ],
)
def test_forcing_it_on_inputs_that_it_cannot_take_says_why(dtype, width, dropout, reason, flash_calls):
    x = torch.ones(1, 3, 2, width, dtype=dtype)
    with pytest.raises(ConfigError, match=f"model.backend=flash cannot run attention: .*{reason}"):
        attention(x, x, x, dropout=dropout, backend="flash")

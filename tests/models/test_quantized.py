"""Weights and KV caches in 8 and 4 bits."""

from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints.identity import identity
from longctx.checkpoints.peft_folder import write_adapter
from longctx.kernels.quantized import QuantizedMatrix, pack_entries, unpack_entries
from longctx.loading.sources import open_checkpoint
from longctx.models.gpt import Gpt
from longctx.models.registry import meta_model
from longctx.planning.work import cache_bytes, weight_bytes
from tests.helpers import VARIANTS, assert_close, random_ids, saved, tiny_model
from tests.models.test_adapted import adapted


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.09)])
def test_rounding_errors_are_those_of_the_bits_even_beside_an_outlier(bits, most):
    x = torch.randn(70, 100)
    x[:, 5] *= 30
    matrix, index = QuantizedMatrix.of(x, bits), torch.tensor([[69, 0], [33, 33]])
    assert error(matrix.dequantize(), x) < most
    assert error(unpack_entries(pack_entries(x, bits), 100, x.dtype), x) < most
    assert_close(matrix.rows(index), matrix.dequantize()[index])
    assert not QuantizedMatrix.of(0 * x, bits).dequantize().any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_quantized_model_is_its_dequantized_weights_with_rounded_activations(variant):
    source, ids = saved(tiny_model(variant), "plain"), random_ids(2, 20)
    model = longctx.load(source, ["model.quantization=int4"])
    longctx.save(model, "rounded")
    rounded, cache = longctx.load("rounded"), model.new_cache()
    assert_close(model(ids), rounded(ids))  # with gradients on, this is the path of a GPU
    assert_close(model.token_losses(ids, ids), rounded.token_losses(ids, ids))
    decoded = torch.cat([model(part, cache=cache) for part in ids.split([17, 1, 1, 1], 1)], 1)
    of_rounding = error(decoded, rounded(ids))
    if model.config.extra_parts:  # for a few tokens, rounding changes an expert, or the key that sharp attention picks
        of_rounding = sorted(map(error, decoded.flatten(0, 1), rounded(ids).flatten(0, 1)))[20]
    assert 0 < of_rounding < 0.04 < error(rounded(ids), longctx.load(source)(ids))
    held = {each.data_ptr(): each.nbytes for each in (*model.parameters(), *model.buffers())}
    assert sum(held.values()) == weight_bytes(meta_model(model.config), torch.float32)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "most"), [("bf16", 0.02), ("int8", 0.03), ("int4", 0.4)])
def test_a_quantized_cache_decodes_scores_and_is_saved_as_it_is(variant, name, most):
    model, ids = tiny_model(variant, cache_dtype=name), random_ids(1, 24)
    cache = model.new_cache(24)
    model.prefill(ids[:, :21], cache=cache)
    assert 0.7 < cache.nbytes / cache_bytes(model, 24, torch.float32) <= 1
    longctx.save_cache(model, cache, "cache")
    tokens, reopened = ids[:, 21:].split(1, 1), longctx.load_cache(model, "cache", 24)
    decoded, again = (torch.cat([model(token, cache=each) for token in tokens], 1) for each in (cache, reopened))
    assert_close(again, decoded)
    assert 0 < error(decoded, model(ids)[:, 21:]) < most
    assert not model.token_losses(ids, ids, as_decoded=True).equal(model.token_losses(ids, ids))
    with pytest.raises(longctx.LongctxError, match="differ in cache_dtype"):
        longctx.load_cache(tiny_model(variant), "cache")


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_convert_stores_the_integers_that_loading_would_make(cli, name):
    source = saved(tiny_model("llama", tie_embeddings=True), "plain")
    assert "int8 or int4" in cli("convert", "quantize", source, "out").error
    assert cli("convert", "quantize", source, "out", f"model.quantization={name}").status == 0
    stored, made = longctx.load("out"), longctx.load(source, [f"model.quantization={name}"])
    torch.testing.assert_close(stored.state_dict(), made.state_dict(), atol=0, rtol=0)
    ids = random_ids(1, 9)
    assert_close(longctx.load("out", ["model.quantization=none"])(ids), stored(ids))
    weights = Path("out/model.safetensors")
    assert weights.stat().st_size < 0.4 * (source / weights.name).stat().st_size
    weights.write_bytes(weights.read_bytes()[:-1] + bytes([weights.read_bytes()[-1] ^ 1]))
    with pytest.raises(longctx.LongctxError, match="fails its checksum"):
        longctx.load("out")


@pytest.mark.parametrize("setting", ["model.quantization=int4", "+model.quantization=int4"])
def test_an_adapter_is_merged_into_its_exact_base_before_the_sum_is_quantized(cli, setting):
    checkpoint = adapted(open_checkpoint(saved(tiny_model("llama"), "plain")))
    Path("adapter").mkdir()
    write_adapter(checkpoint, Path("adapter"))
    assert cli("convert", "quantize", "adapter", "out", setting).status == 0
    longctx.save(longctx.load("adapter"), "merged")
    expected = longctx.load("merged", [setting]).state_dict()
    torch.testing.assert_close(longctx.load("out").state_dict(), expected, atol=0, rtol=0)


def test_gradients_pass_through_the_integers():
    model, ids = tiny_model("llama", quantization="int8"), random_ids(1, 9)
    longctx.save(model, "rounded")
    norms = (
        torch.autograd.grad(each.loss(ids, ids)[0], each.model.layers[0].input_layernorm.weight)
        for each in (model, longctx.load("rounded"))
    )
    assert_close(*norms)


def test_a_wider_format_cannot_undo_the_stored_rounding_and_says_so(cli):
    assert (
        cli("convert", "quantize", saved(tiny_model("llama"), "plain"), "small", "model.quantization=int4").status == 0
    )
    assert (
        "stored in int4, and keeps that rounding" in cli("convert", "quantize", "small", "model.quantization=int8").err
    )


@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_an_outlier_in_the_heads_input_costs_little_and_a_model_stored_without_its_columns_opens(
    cli, monkeypatch, tied
):
    model, ids = tiny_model("gpt2", tie_embeddings=tied), random_ids(2, 20)
    model.final_layer_norm.bias[5] = 294  # as in GPT-2, whose weights for such a feature hardly vary
    model.head.weight[:, 5] = -0.2 + 1e-3 * torch.randn(len(model.head.weight))
    source, exact = saved(model, "plain"), model(ids).log_softmax(-1)

    def kl(quantized):
        return (exact.exp() * (exact - quantized(ids).log_softmax(-1))).sum(-1).mean()

    with monkeypatch.context() as patch:
        patch.setattr(Gpt, "head_has_outliers", False)
        assert cli("convert", "quantize", source, "older", "model.quantization=int8").status == 0
        before = longctx.load("older")
    assert cli("convert", "quantize", source, "newer", "model.quantization=int8").status == 0
    made = longctx.load(source, ["model.quantization=int8"])
    assert kl(made) < 0.004 < kl(before)
    assert longctx.load("newer")(ids).equal(made(ids))
    assert longctx.load("older")(ids).equal(before(ids))
    assert identity(made) == identity(before)  # so its saved caches still open

"""Under sparse attention a token's logits depend on the tokens before it, and on nothing else."""

import pytest
import torch

import longctx
from tests.helpers import VOCAB, assert_close, tiny_config, tiny_model
from tests.inference.scheduling import ask, scheduler_for

# The first sparse query stands at 4,096, and a further page is sketched at 4,224.
PROMPT, LENGTH = 4218, 4230
IDS = torch.randint(1, VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(0))
FAMILIES = ["llama", "gpt2", "yoco", "gemma3", "windowed_heads", "qwen3_5", "gemma4"]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def sparse(variant="llama", **settings):
    return tiny_model(variant, **{"max_position_embeddings": 8192, "sparse_attention": True} | settings).eval()


def logits(model, ids=IDS[:1], prompt=PROMPT, cache=None):
    """Those from position PROMPT - 1 on. The tokens after the first `prompt` are decoded one by one."""
    cache = model.new_cache() if cache is None else cache
    first = model.prefill(ids[:, :prompt], cache=cache)[:, None]
    steps = torch.cat([first, *(model(token, cache=cache) for token in ids[:, prompt:].split(1, 1))], 1)
    return steps[:, PROMPT - 1 - LENGTH :]


def error(actual, expected):
    """The median over tokens, since rounding moves a key past a threshold for a few of them."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_threshold_of_zero_is_dense_attention_and_the_default_is_not(variant):
    dense = logits(sparse(variant, sparse_attention=False))
    assert_close(logits(sparse(variant, attention_threshold=0)), dense)
    assert 1e-3 < error(logits(sparse(variant)), dense) < 1


def test_a_short_prompt_is_read_densely():
    models = sparse(), sparse(sparse_attention=False)
    assert torch.equal(*(model.prefill(IDS[:1, :4096], cache=model.new_cache()) for model in models))


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
def test_chunks_decoding_and_the_batch_change_nothing(cache_dtype):
    model = sparse(cache_dtype=cache_dtype)
    expected, tolerance = logits(model), 1e-4 if cache_dtype == "auto" else 5e-3  # decoding rounds its queries too
    assert "every layer in the fused kernel" in model.explain()
    assert error(logits(model, IDS)[:1], expected) < tolerance
    assert error(model(IDS[:1], cache=model.new_cache())[:, PROMPT - 1 :], expected) < tolerance
    model.prefill_chunk_size = 333
    assert error(logits(model, prompt=PROMPT - 20), expected) < tolerance


def test_the_kernels_equal_the_reference_backend():
    assert error(logits(sparse(n_layers=1)), logits(sparse(n_layers=1, backend="reference"))) < 1e-3


def test_a_saved_cache_goes_on_alike_and_dense_attention_refuses_it():
    model = sparse()
    model.prefill(IDS[:1, :PROMPT], cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "cache")
    loaded = longctx.load_cache(model, "cache")
    assert model(IDS[:1, PROMPT:], cache=loaded).equal(model(IDS[:1, PROMPT:], cache=cache))
    with pytest.raises(longctx.LongctxError, match="sparse_attention"):
        longctx.load_cache(sparse(sparse_attention=False), "cache")


@pytest.mark.parametrize("length", [4150, 4000])
def test_a_cache_that_was_cut_goes_on_as_a_fresh_one(length):
    model = sparse()
    model.prefill(IDS[1:], cache=(cache := model.new_cache()))
    cache.sequences[0].truncate(length)
    ids = torch.cat([IDS[1:, :length], IDS[:1, length:]], 1)
    assert error(model(ids[:, length:], cache=cache)[:, PROMPT - 1 - length :], logits(model, ids)) < 1e-4


def test_a_reply_does_not_depend_on_what_the_prefix_cache_held():
    model, first = sparse(), IDS[0].tolist()
    second = first[:4150] + IDS[1, :200].tolist()
    expected, warm = ask(scheduler_for(model, chunk_size=512), second), scheduler_for(model, chunk_size=512)
    ask(warm, first)
    actual = ask(warm, second)
    assert (actual.tokens, actual.cached) == (expected.tokens, 4150)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_scores_take_the_sparse_path():
    def losses(model):
        return model.token_losses(IDS[:1, :-1], IDS[:1, 1:], as_decoded=True)[0, PROMPT - 1 :]

    expected = torch.nn.functional.cross_entropy(logits(sparse())[0, :-1], IDS[0, PROMPT:], reduction="none")
    assert (losses(sparse()) - expected).abs().median() < 1e-3
    assert (losses(sparse(sparse_attention=False)) - expected).abs().median() > 1e-3


@pytest.mark.parametrize("variant", FAMILIES[:3])
def test_no_cuda_graph_replays_it(variant):
    assert tiny_config(variant).has_uniform_steps
    assert not tiny_config(variant, sparse_attention=True).has_uniform_steps


def test_beacon_refuses_it():
    with pytest.raises(ValueError, match="sparse_attention"):
        sparse("beacon")

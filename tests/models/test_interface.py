"""What must hold for every family."""

from functools import lru_cache
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.planning.work import cache_bytes
from tests.helpers import VARIANTS, assert_close, random_ids, tiny_model

pytestmark = pytest.mark.parametrize("variant", VARIANTS)


@lru_cache
def shared_model(variant):
    """For tests that draw many examples. Each sets the model's chunk size, and changes nothing else."""
    return tiny_model(variant)


def gradients(model, loss):
    """An indexer learns from a loss of its own, which test_indexer.py checks."""
    return torch.autograd.grad(loss, [each for name, each in model.named_parameters() if ".indexer." not in name])


def test_tuned_path_matches_the_reference(variant):
    ids, targets, results = random_ids(2, 70), random_ids(2, 70), []
    for backend in ("auto", "reference"):
        model = tiny_model(variant, backend=backend).double()
        results.append((model(ids), *gradients(model, model.loss(ids, targets)[0])))
    torch.testing.assert_close(*results)


def test_losses_are_the_cross_entropy_of_the_logits(variant):
    model, ids, targets = tiny_model(variant), random_ids(2, 20), random_ids(2, 20)
    targets[0, 3:9] = IGNORE
    expected = F.cross_entropy(model(ids).mT, targets, reduction="none")
    assert_close(model.token_losses(ids, targets), expected)
    assert_close(model.loss(ids, targets), (expected.sum(), torch.tensor(34)))


def test_activation_checkpointing_changes_no_gradient(variant):
    ids, results = random_ids(2, 20), []
    for recompute in (False, True):
        model = tiny_model(variant, activation_checkpointing=recompute).train()
        torch.manual_seed(0)
        results.append(gradients(model, model.loss(ids, ids)[0]))
    assert_close(*results)


@settings(max_examples=12)
@given(cuts=st.sets(st.integers(1, 79), max_size=6), capacity=st.sampled_from([None, 80]), shortcut=st.booleans())
def test_cached_equals_uncached_for_any_split(variant, cuts, capacity, shortcut):
    model, ids = shared_model(variant), random_ids(2, 80)
    expected, cache = model(ids), model.new_cache(capacity)
    model.prefill_chunk_size = 13
    for start, stop in pairwise([0, *sorted(cuts), 80]):
        if shortcut:
            assert_close(model.prefill(ids[:, start:stop], cache=cache), expected[:, stop - 1])
        else:
            assert_close(model(ids[:, start:stop], cache=cache), expected[:, start:stop])


@settings(max_examples=15)
@given(seed=st.integers(0, 999), cuts=st.sets(st.integers(1, 39), max_size=8), with_documents=st.booleans())
def test_padding_anywhere_and_packing_equal_each_document_alone(variant, seed, cuts, with_documents):
    torch.manual_seed(seed)
    model, ids, mask = shared_model(variant), random_ids(3, 40), torch.rand(3, 40) < torch.tensor([[0.3], [0.8], [1]])
    documents = (torch.rand(3, 40) < 0.1 * with_documents).cumsum(1)
    expected = torch.zeros(3, 40, model.config.vocab)
    for row in range(3):
        for name in documents[row][mask[row]].unique():
            own = mask[row] & (documents[row] == name)
            expected[row, own] = model(ids[row, own][None])[0]

    inputs, cache = [ids.masked_fill(~mask, -1), mask, *([documents] if with_documents else [])], model.new_cache()
    pieces = [model(*(x[:, a:b] for x in inputs), cache=cache) for a, b in pairwise([0, *sorted(cuts), 40])]
    for logits in (model(*inputs), torch.cat(pieces, 1)):
        assert logits.isfinite().all()
        assert_close(logits[mask], expected[mask])
    model.prefill_chunk_size = 9
    assert_close(model.prefill(*inputs), torch.stack([expected[row][mask[row]][-1] for row in range(3)]))


def test_a_document_does_not_move_the_next_one_at_all(variant):
    model, ids, documents = tiny_model(variant), random_ids(1, 100), (torch.arange(100) >= 37).long()[None]
    changed = ids.clone()
    changed[0, 36] = (ids[0, 36] + 1) % 96
    assert model(ids, None, documents)[:, 37:].equal(model(changed, None, documents)[:, 37:])
    assert not model(ids)[:, 37:].equal(model(changed)[:, 37:])


def test_packed_and_padded_gradients_equal_those_of_the_documents_alone(variant):
    model, ids = tiny_model(variant).double(), random_ids(1, 30)
    mask, documents = (torch.arange(30) >= 4)[None], (torch.arange(30) >= 11).long()[None]
    alone = sum(model.loss(part, part)[0] for part in (ids[:, 4:11], ids[:, 11:]))
    torch.testing.assert_close(gradients(model, model.loss(ids, ids, mask, documents)[0]), gradients(model, alone))


@pytest.mark.parametrize("side", ["left", "right"])
def test_prompts_of_3_and_40_tokens_continue_together_as_alone(variant, side):
    model, prompts = tiny_model(variant), [random_ids(1, 3)[0], random_ids(1, 40)[0]]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side=side)
    for prompt, new in zip(prompts, model.generate(ids, ids >= 0, max_new_tokens=20), strict=True):
        assert model.generate(prompt[None], max_new_tokens=20)[0].equal(new)
        assert model(torch.cat([prompt, new])[None])[0, len(prompt) - 1 : -1].argmax(-1).equal(new)


def test_a_capacity_allocates_once_and_is_what_the_plan_says(variant):
    model = tiny_model(variant)
    cache, planned = model.new_cache(50), cache_bytes(model, 50, torch.float32)
    model.prefill(random_ids(1, 30), cache=cache)
    allocated = cache.nbytes
    in_pages = variant in (
        "yoco_window",
        "yoco_recall",
        "mistral",
        "qwen2",
        "gemma3",
        "windowed_heads",
        "beacon",
        "beacon_append",
    )
    assert planned / 2 < allocated <= planned if in_pages else allocated == planned
    for _ in range(20):
        assert cache.nbytes == allocated
        model(random_ids(1, 1), cache=cache)
    before = {name: tensor.clone() for name, tensor in cache.state_dict().items()}
    with pytest.raises(ConfigError, match="51 tokens do not fit a cache of capacity 50"):
        model(random_ids(1, 1), cache=cache)
    torch.testing.assert_close(cache.state_dict(), before)


@pytest.mark.parametrize("storage", ["bf16", "fp16"])
def test_narrow_weights_compute_in_fp32(variant, storage):
    narrow, ids = tiny_model(variant, dtype=storage), random_ids(2, 30)
    wide = tiny_model(variant, dtype=storage).float()
    assert_close(narrow(ids), wide(ids))
    assert narrow.generate(ids).equal(wide.generate(ids))


def test_bf16_arithmetic_stays_near_fp32(variant):
    exact, narrow, ids = tiny_model(variant), tiny_model(variant, compute_dtype="bf16"), random_ids(2, 30)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = exact.loss(ids, ids)[0]
    assert all(gradient.isfinite().all() for gradient in gradients(exact, mixed))
    for loss in (mixed, narrow.loss(ids, ids)[0]):
        assert loss.item() == pytest.approx(exact.loss(ids, ids)[0].item(), rel=0.02)
    assert narrow.prefill(ids).dtype == torch.bfloat16


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.nbytes = max(self.nbytes, tensor.untyped_storage().nbytes())
        return result


def test_nothing_grows_with_length_squared_or_length_times_vocabulary(variant):
    length, settings = 3000, {}
    if beacon := VARIANTS[variant].get("beacon"):  # hundreds of tiny windows would only take long
        settings["beacon"] = beacon | {name: 8 * beacon[name] for name in beacon.keys() & {"window", "stride"}}
    model = tiny_model(variant, vocab_size=length, max_position_embeddings=length, **settings)
    ids = random_ids(1, length)
    mask, documents = torch.arange(length)[None] > 9, torch.arange(length)[None] // 2000
    model.prefill_chunk_size = 1500
    with LargestTensor() as largest:
        model.loss(ids, ids, mask, documents)[0].backward()
        model.token_losses(ids, ids).sum().backward()
        model.prefill(ids, mask)
    assert largest.nbytes < length * length // 2  # not even a mask of one byte an entry


def test_a_piece_of_a_padded_prompt_may_be_all_padding_in_a_row(variant):
    model, ids, mask = tiny_model(variant), random_ids(2, 40), torch.arange(40) >= torch.tensor([[37], [5]])
    cache = model.new_cache()
    for piece in (slice(0, 4), slice(4, 20), slice(20, 40)):
        last = model.prefill(ids[:, piece], mask[:, piece], cache=cache)
    assert_close(last, model(ids, mask)[:, -1])


def test_a_loss_on_the_last_tokens_alone_has_the_gradients_of_the_whole_pass(variant):
    model, ids, mask = tiny_model(variant).double(), random_ids(2, 40), torch.arange(40) >= torch.tensor([[0], [6]])
    targets = ids.masked_fill(torch.arange(40) < 33, IGNORE)
    losses = model.loss(ids, targets, mask)[0], F.cross_entropy(model(ids, mask).mT, targets, reduction="sum")
    torch.testing.assert_close(*((loss, *gradients(model, loss)) for loss in losses))

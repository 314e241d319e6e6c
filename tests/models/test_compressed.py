"""Windowed heads and filled layers, against a reference that masks all scores."""

from functools import lru_cache, partial
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longctx
from longctx import kernels
from longctx.layout import Layout
from tests.helpers import assert_close, random_ids, tiny_model

SETTINGS = {"full_heads": [[1], [], [0, 1], [0]], "window": 5, "sinks": 2, "split": 2, "tail": 3}


def compressed(variant="llama", **settings):
    return tiny_model(variant, n_layers=4, layer_types=None, compression=SETTINGS, **settings)


for_all_examples = lru_cache(compressed)


class Masked:
    """Stands in for a layer's cache, for one whole sequence."""

    def __init__(self, model, index, stream, exact):
        self.model, self.index, self.stream, self.exact = model, index, stream, exact

    def update(self, k, v, layout):
        self.given = k, v, layout
        return self

    def attend(self, q, *_):
        k, v, layout = self.given
        attention, places = self.model.model.layers[self.index].self_attn, torch.arange(q.shape[1])
        if self.index >= SETTINGS["split"]:
            normed = kernels.rms_norm(self.stream[0], None, self.model.config.norm_eps)
            keys, values = (each(normed).view(k.shape) for each in (attention.fill_k_proj, attention.fill_v_proj))
            keys = attention.encode_keys(keys, self.model.rotations(layout, q))
            k, v = k.where(self.exact[:, None, None], keys), v.where(self.exact[:, None, None], values)
        distance = places[:, None] - places
        near = (distance < SETTINGS["window"]) | (places < SETTINGS["sinks"])
        masks = [(distance >= 0) & (near | (head // 2 in SETTINGS["full_heads"][self.index])) for head in range(4)]
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, torch.stack(masks), enable_gqa=True).transpose(
            1, 2
        )


def reference(model, ids, calls):
    """The logits of one row that is read in calls of these sizes, each with its own tail."""
    exact, stream = torch.arange(ids.shape[1]) < SETTINGS["sinks"], []
    for start, stop in pairwise([0, *accumulate(calls)]):
        exact[max(start, stop - SETTINGS["tail"]) : stop] = True
    with model.model.layers[SETTINGS["split"]].register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0])):
        stand_ins = [Masked(model, index, stream, exact) for index in range(4)]
        return model.head(model.hidden_states(ids, Layout.of(ids), stand_ins))


@pytest.mark.parametrize("variant", ["llama", "qwen3", "smollm3"])
@given(calls=st.lists(st.integers(1, 25), min_size=1, max_size=3), chunk=st.integers(1, 30))
def test_any_calls_and_chunks_and_then_decoding_equal_the_reference(variant, calls, chunk):
    model, calls = for_all_examples(variant), [*calls, *[1] * 7]
    model.prefill_chunk_size, ids, cache = chunk, random_ids(1, sum(calls)), model.new_cache()
    actual = torch.stack([model.prefill(part, cache=cache) for part in ids.split(calls, 1)], 1)
    assert_close(actual, reference(model, ids, calls)[:, torch.tensor(calls).cumsum(0) - 1])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_padded_batch_through_a_saved_cache(backend):
    model, ids, lengths = compressed(backend=backend), random_ids(3, 24), [23, 9, 2]
    model.prefill_chunk_size, cache = 7, model.new_cache()
    model.prefill(ids[:, :23], torch.arange(23) < torch.tensor(lengths)[:, None], cache=cache)
    longctx.save_cache(model, cache, "cache")
    actual = model(ids[:, 23:], cache=longctx.load_cache(model, "cache", 24))
    for row, length in enumerate(lengths):
        own = torch.cat([ids[row, :length], ids[row, 23:]])[None]
        assert_close(actual[row, 0], reference(model, own, [length, 1])[0, -1])


def test_a_second_document_is_read_as_if_alone_and_a_plain_call_runs_all_layers():
    model, ids = compressed(), random_ids(1, 30)
    assert_close(model.prefill(ids, document_ids=(torch.arange(30) >= 11)[None].long()), model.prefill(ids[:, 11:]))
    assert_close(model(ids), reference(model, ids, [1] * 30))
    assert not model(ids)[:, -1].allclose(model.prefill(ids), atol=1e-2)


@pytest.mark.parametrize("cache_dtype", ["auto", "bf16"])
@pytest.mark.parametrize("first", [0, 11])
def test_each_block_of_targets_is_scored_as_generation_would_give_it(first, cache_dtype):
    model = tiny_model("llama", n_layers=4, compression=SETTINGS | {"tail": 6}, cache_dtype=cache_dtype)
    ids, targets = random_ids(2, 25)[:, None]
    expected, targets[:, :first] = torch.zeros(25), -100
    for start in range(first, 25, 3):
        cache = model.new_cache()
        logits = [model.prefill(ids[:, : start + 1], cache=cache)]
        logits += [model(ids[:, [place]], cache=cache)[0] for place in range(start + 1, min(start + 3, 25))]
        block = slice(start, start + 3)
        expected[block] = torch.nn.functional.cross_entropy(torch.cat(logits), targets[0, block], reduction="none")
    # A bf16 entry may round the other way after a difference in fp32's last bit.
    close = partial(torch.testing.assert_close, atol=1e-4 if cache_dtype == "auto" else 5e-3, rtol=0)
    close(model.token_losses(ids, targets, as_decoded=True)[0], expected)
    assert (model.token_losses(ids, targets)[0] - expected).abs().max() > 0.05

    # After padding, and after another document.
    longer, mask = (torch.cat([random_ids(1, 7), x], 1) for x in (ids, targets)), torch.arange(32)[None] >= 2
    close(model.token_losses(*longer, mask, (torch.arange(32)[None] >= 7).long(), as_decoded=True)[0, 7:], expected)

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import longctx
from longctx.checkpoints.untrained import untrained
from longctx.errors import ConfigError
from tests.helpers import REFERENCE, assert_close, random_ids, tiny_config, tiny_model

CASES = ["retention_gqa", "sliding_window", "theta_heads"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_authors_code(case, backend):
    model = longctx.load(REFERENCE / "yoco" / case, [f"model.backend={backend}"])
    expected = load_file(REFERENCE / "yoco" / case / "expected.safetensors")
    ids = expected["input_ids"]
    torch.testing.assert_close(model(ids), expected["logits"], atol=2e-4, rtol=0)

    total, count = model.loss(ids[:, :-1], ids[:, 1:])
    torch.testing.assert_close(total / count, expected["loss"], atol=1e-5, rtol=0)
    (total / count).backward()
    gradients = {name.removeprefix("grad."): value for name, value in expected.items() if name.startswith("grad.")}
    assert len(gradients) == 5
    for name, value in gradients.items():
        torch.testing.assert_close(model.get_parameter(name).grad, value, atol=5e-4 * value.abs().max(), rtol=0)

    assert model.generate(ids, max_new_tokens=16).equal(expected["greedy_ids"])
    cache = model.new_cache()
    steps = [model.prefill(ids, cache=cache)[:, None]]
    steps += [model(token, cache=cache) for token in expected["greedy_ids"][:, :-1].split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), expected["greedy_logits"], atol=2e-4, rtol=0)


def test_prefill_sends_one_token_through_the_cross_decoder_and_scoring_sends_all():
    model, ids, lengths = tiny_model("yoco"), random_ids(1, 200), []
    logits = model(ids)
    model.cross_decoder.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert_close(model.prefill(ids), logits[:, -1])
    assert_close(model.token_losses(ids, ids), -logits.log_softmax(-1).gather(2, ids[..., None])[..., 0])
    assert lengths == [1, 200]


@pytest.mark.parametrize(
    ("variant", "name", "bound"),
    [
        ("yoco", "self_decoder.layers.0.mixer.q_proj", 2**-2.5 * (6 / 512) ** 0.5),
        ("yoco", "self_decoder.layers.1.mixer.gt_proj", 2**-2.5 * (6 / 258) ** 0.5),
        ("yoco", "self_decoder.layers.0.mixer.out_proj", 0.5 * (6 / 512) ** 0.5),
        ("yoco", "self_decoder.layers.0.ffn.fc2", 48**-0.5),
        ("yoco", "cross_decoder.layers.0.mixer.out_proj", 1 / 16),
        ("yoco", "output_projection", 1 / 16),
        ("yoco_window", "self_decoder.layers.0.mixer.q_proj", 1 / 16),
    ],
)
def test_initialisation(variant, name, bound):
    weights = untrained(tiny_config(variant, dim=256), seed=0).weights
    assert 0.97 * bound < weights[f"{name}.weight"].read().abs().max() <= bound
    assert weights["embed_tokens.weight"].read().std() == pytest.approx(1 / 16, rel=0.03)


def inputs_and_output(model, module, ids):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.extend([inputs, output]))
    model(ids)
    return seen


def test_cross_scores_are_cosines_times_the_log_of_the_position_and_know_no_distance():
    model, ids = tiny_model("yoco", cross_rope=False, cross_qk_norm=True, scalable_softmax=True), random_ids(1, 30)
    mixer = model.cross_decoder.layers[0].mixer
    _, k = inputs_and_output(model, model.cross_decoder.k_proj, ids)
    (x, *_, shared), out = inputs_and_output(model, mixer, ids)
    q, k = mixer.q_proj(x).view(30, 4, 8), k.view(30, 2, 8).repeat_interleave(2, 1)
    cosines = torch.einsum("qhd,khd->hqk", F.normalize(q, dim=-1), F.normalize(k, dim=-1))
    scores = 8**0.5 * cosines * mixer.softmax_scale[:, None, None] * torch.arange(2, 32).log()[:, None]
    weights = scores.masked_fill(~torch.ones(30, 30).tril().bool(), -torch.inf).softmax(-1)
    heads = torch.einsum("hqk,khd->qhd", weights, shared.values[0].repeat_interleave(2, 1))
    assert_close(out[0], mixer.out_proj(heads.flatten(1)))


def decoded_logits(model, ids, mask, prompt):
    cache = model.new_cache()
    first = model.prefill(ids[:, :prompt], mask[:, :prompt], cache=cache)
    return torch.cat([first[:, None], *(model(token, cache=cache) for token in ids[:, prompt:].split(1, 1))], 1)


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
def test_top_k_decoding_with_room_for_every_key_is_dense_decoding(cache_dtype):
    ids, mask = random_ids(2, 30), torch.arange(30) >= torch.tensor([[0], [7]])
    dense, all_keys, few = (
        decoded_logits(tiny_model("yoco_recall", cache_dtype=cache_dtype, attend_top_k=k), ids, mask, 20)
        for k in (None, 30, 3)
    )
    assert_close(all_keys, dense)
    assert (few - dense).abs().amax(2).min() > 1e-3  # at every step, the prompt's last included


@pytest.mark.parametrize("variant", ["yoco", "yoco_recall"])
def test_top_k_scores_what_it_decodes_and_leaves_training_and_checkpoints_alone(variant):
    model, dense = tiny_model(variant, attend_top_k=3), tiny_model(variant)
    ids, mask = random_ids(2, 30), torch.arange(30) >= torch.tensor([[0], [7]])
    expected = F.cross_entropy(decoded_logits(model, ids, mask, 20).mT, ids[:, 19:], reduction="none")
    with torch.no_grad():
        assert_close(model.token_losses(ids, ids, mask, as_decoded=True)[:, 19:], expected)
    assert_close(model.loss(ids, ids), dense.loss(ids, ids))
    assert model.config.stored() == dense.config.stored()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"n_layers": 5}, "is odd"), ({"n_attn_kv_heads": 3}, r"in \[1, 2, 4\]"), ({"n_self_heads": 16}, "width 2")],
)
def test_impossible_shapes_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config("yoco", **settings)

import pytest
import torch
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"n_layers": 5}, "is odd"), ({"n_attn_kv_heads": 3}, r"in \[1, 2, 4\]"), ({"n_self_heads": 16}, "width 2")],
)
def test_impossible_shapes_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config("yoco", **settings)

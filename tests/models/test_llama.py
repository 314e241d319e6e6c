from dataclasses import replace

import pytest
import torch

from longctx.errors import ConfigError
from longctx.kernels.pages import PAGE
from longctx.layout import Layout
from longctx.models.base import LengthWarning
from longctx.models.llama import LlamaConfig
from longctx.models.llama.frequencies import rotary_frequencies
from tests.helpers import assert_close, random_ids, tiny_config, tiny_model


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 1e-6)])  # half a last bit
def test_angles_stay_accurate_far_out(dtype, tolerance):
    model, positions = tiny_model("llama").to(dtype), torch.tensor([[2_000, 131_071, 1_000_000]])
    unit = torch.tensor([1, 1, 1, 1, 0, 0, 0, 0], dtype=dtype).expand(1, 3, 1, 8)
    turned = model.rotations(Layout(positions, [(3,)], [0], [3]), unit)[10_000, 8](unit)
    angles = positions[..., None, None] * 10_000 ** -(torch.arange(4).double() / 4)
    assert (turned - torch.cat([angles.cos(), angles.sin()], -1)).abs().max() < tolerance


@pytest.mark.filterwarnings("error")
def test_a_prompt_beyond_the_trained_length_gets_a_warning_until_it_is_scaled():
    with pytest.warns(LengthWarning, match=r"20 tokens .* the 16 .*rope_method"):
        tiny_model("llama", max_position_embeddings=16).generate(random_ids(1, 20), max_new_tokens=2)
    scaled = tiny_model("llama", max_position_embeddings=16, rope_method="yarn", rope_factor=2)
    assert scaled.generate(random_ids(1, 20), max_new_tokens=2).shape == (1, 2)


def test_dynamic_scaling_carries_nothing_to_the_next_sequence():
    model, ids = (
        tiny_model("llama", max_position_embeddings=16, rope_method="dynamic", rope_factor=4),
        random_ids(1, 24),
    )
    before = model(ids)
    model(random_ids(1, 60))
    assert model(ids).equal(before)


def test_a_factor_without_a_method_is_refused():
    with pytest.raises(ConfigError, match="does nothing without a method"):
        tiny_config("llama", rope_factor=8)


@pytest.mark.parametrize("method", ["linear", "dynamic", "yarn", "llama3"])
def test_training_at_a_longer_length_leaves_the_frequencies_alone(method):
    config = tiny_config("llama", max_position_embeddings=32, rope_method=method, rope_factor=2)
    after = config.replace(**config.after_training_at(128))
    torch.testing.assert_close(rotary_frequencies(after, 128), rotary_frequencies(config, 128))
    assert after.trained_length == (64 if method == "dynamic" else 128)


def test_llama_3_states_its_final_length():
    rope = {"rope_method": "llama3", "rope_factor": 32, "rope_original_length": 8192}
    assert tiny_config("llama", max_position_embeddings=131_072, **rope).trained_length == 131_072


@pytest.mark.parametrize("changes", [{"qk_norm_eps": 1e-6}, {"scale": 0.9}, {"rope_theta": None}, {"rope_theta": 50.0}])
def test_the_fused_step_honours_the_attention_spec(changes, monkeypatch):
    ids, specs = random_ids(1, 9), tiny_config("llama").attention_specs
    plain = tiny_model("llama")(ids)
    monkeypatch.setattr(LlamaConfig, "attention_specs", [specs[0], replace(specs[1], **changes)])
    model = tiny_model("llama")
    cache = model.new_cache(9)
    assert_close(torch.cat([model(token, cache=cache) for token in ids.split(1, 1)], 1), model(ids))
    assert not torch.allclose(model(ids), plain, atol=1e-3)


def test_a_windowed_layers_cache_stops_growing_beside_a_full_ones():
    model = tiny_model("gemma3")
    cache, sizes = model.new_cache(), []
    for _ in range(2):
        model.generate(random_ids(1, 20), max_new_tokens=100, cache=cache)
        sizes.append([layer.nbytes for layer in cache.sequences[0].layers])
    spec = model.config.attention_specs[0]
    assert sizes[0][0] == sizes[1][0] <= 2 * PAGE * 2 * spec.kv_dim * 4  # a window may lie in two pages
    assert sizes[0][1] < sizes[1][1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"layers_without_rope": [2]}, "layers are 0 to 1"),
        ({"partial_rotary_factor": 0.4}, "rotates 3 features of 8"),
        *(({name: 10**9}, "over the limit of 65,536") for name in ("dim", "head_dim", "full_head_dim")),
        ({"rope_method": "longrope"}, "needs 4 numbers"),
        ({"sliding_window": 4, "window_rope_theta": 1e4, "rope_method": "linear"}, "must differ"),
    ],
)
def test_settings_that_disagree_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config("llama", **settings)

"""YOCO's self-decoders, each with and without loops. tests/sharding/test_yoco_variants.py has them on two ranks."""

import pytest
import torch

from longctx.checkpoints.untrained import untrained
from longctx.errors import ConfigError
from longctx.loading import build
from longctx.models.device_map import CPU
from longctx.planning.work import cache_bytes, training_flops_per_token
from longctx.system.imports import naming
from tests.helpers import assert_close, random_ids, tiny_config, tiny_model

OWN = "docs.examples.running_mean.RunningMean"
MIXERS = {name: {"self_mixer": name} for name in ("retention", "gated_delta_net", "mamba2")}
MIXERS |= {"window": {"sliding_window": 5}, "own": {"self_mixer": OWN}}
each_mixer, each_count = pytest.mark.parametrize("mixer", MIXERS), pytest.mark.parametrize("loops", [1, 2])


def yoco(mixer, loops=1, **settings):
    with naming([OWN]):
        return tiny_model("yoco", **MIXERS[mixer], self_loops=loops, **settings)


@each_count
@pytest.mark.parametrize("mixer", ["retention", "gated_delta_net", "mamba2"])
def test_chunked_equals_recurrent(mixer, loops):
    ids, results = random_ids(1, 70), []  # past the edge of a chunk
    for backend in ("auto", "reference"):
        model = yoco(mixer, loops, backend=backend).double()
        results.append((model(ids), torch.autograd.grad(model.loss(ids, ids)[0], list(model.parameters()))))
    torch.testing.assert_close(*results)


@each_count
@each_mixer
def test_cached_equals_uncached(mixer, loops):
    model, ids = yoco(mixer, loops), random_ids(2, 90)
    cache = model.new_cache()
    assert_close(torch.cat([model(part, cache=cache) for part in ids.split([1, 67, 1, 1, 3, 17], 1)], 1), model(ids))


@each_mixer
def test_two_loops_are_a_self_decoder_of_twice_the_depth(mixer):
    looped, deep, ids = yoco(mixer, 2, n_layers=4), yoco(mixer, n_layers=8), random_ids(2, 20)
    del deep.cross_decoder.layers[2:]
    weights = looped.state_dict()
    for name, weight in looped.self_decoder.layers.state_dict().items():
        weights[f"self_decoder.layers.{int(name[0]) + 2}{name[1:]}"] = weight
    deep.load_state_dict(weights)
    assert looped(ids).equal(deep(ids))
    assert training_flops_per_token(looped, 100) == training_flops_per_token(deep, 100)
    assert looped.costs(100).activations == deep.costs(100).activations
    assert cache_bytes(looped, 100, torch.float32) == cache_bytes(deep, 100, torch.float32)


@pytest.mark.parametrize("mixer", ["gated_delta_net", "mamba2", "window"])
def test_the_fused_step_runs_the_whole_self_decoder(mixer):
    assert "self_decoder" not in yoco(mixer, 2).explain()


def test_a_users_mixer_keeps_documents_apart():
    model, ids = yoco("own"), random_ids(1, 30)
    mask, documents = (torch.arange(30) >= 4)[None], (torch.arange(30) >= 11).long()[None]
    assert_close(model(ids, mask, documents)[:, 4:], torch.cat([model(ids[:, 4:11]), model(ids[:, 11:])], 1))


@pytest.mark.parametrize("setting", [{"dtype": "bf16"}, {"compute_dtype": "bf16"}, {"quantization": "int8"}])
def test_a_users_mixer_runs_in_any_precision(setting):
    ids = random_ids(1, 30)
    with naming([OWN]):
        exact, narrow = (
            build(untrained(tiny_config("yoco", self_mixer=OWN, **each), 0), CPU) for each in ({}, setting)
        )
    torch.testing.assert_close(narrow.prefill(ids).float(), exact.prefill(ids), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"self_mixer": "mamba"}, "Did you mean mamba2"),
        ({"self_mixer": "mamba2", "sliding_window": 4}, "Set model.sliding_window=null"),
        ({"self_loops": 10**6}, "Use at most 512"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config("yoco", **settings)

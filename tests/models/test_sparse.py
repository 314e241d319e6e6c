import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import longctx
from longctx.errors import ConfigError
from longctx.kernels.reference import as_mask
from longctx.models.sparse.activity import observe
from longctx.models.sparse.calibration import RouterStats, recall_by_rank
from longctx.models.sparse.config import SparseConfig
from longctx.models.sparse.objectives import head_loss, neuron_loss, precision_recall_f1, top_heads
from tests.helpers import assert_close, decoding_losses, random_ids, saved, tiny_config, tiny_model
from tests.sparse_cases import EXPECTED, FOLDER, assert_matches, decode_case, imported

SPARSE = {
    "top-k": ("opt", {"attn_topk": 0.5, "mlp_topk": {1: [120, 30], 4: [50, 60]}}),
    "threshold": ("opt", {"attn_topk": [1, 0.25], "mlp_rule": "threshold", "attn_recipe": "published"}),
    "post-norm": ("opt_350m", {"attn_rule": "fixed", "mlp_density": 0.3}),
    "gpt2": ("gpt2", {"attn_topk": 0.75}),
}


def sparse_model(name, **changes):
    variant, settings = SPARSE[name]
    return tiny_model(variant, sparse={"trained": True} | settings | changes)


def decoded(model, ids, prompt=1):
    cache = model.new_cache()
    return torch.cat([model(part, cache=cache) for part in ids.split([prompt] + [1] * (ids.shape[1] - prompt), 1)], 1)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("case", ["both", "mlp_only", "attn_only"])
def test_the_authors_selections_and_logits(cli, case, backend):
    model = longctx.load(imported(cli, case), [f"model.backend={backend}"])
    assert_matches(decode_case(model), case)
    assert_close(model(EXPECTED["input_ids"]), EXPECTED["dense_logits"])


@torch.no_grad()
def test_the_authors_training_quantities(cli):
    theirs, ids, folder = load_file(FOLDER / "training.safetensors"), EXPECTED["input_ids"], imported(cli, "both")
    model = longctx.load(folder)
    activity = observe(model, ids, torch.ones_like(ids).bool())[1]
    heads, neurons, firing = model.layers[1].mha_router, model.layers[1].mlp_router, activity.firing
    scores, labels, guessed = (
        neurons.scores(activity.inputs),
        top_heads(activity.norms, 0.6),
        heads.linear1(activity.inputs) >= 0,
    )
    assert firing.equal(theirs["mlp_activation"] > 0)
    assert labels.equal(theirs["head_label"].bool())

    def recall(batches):
        gains = recall_by_rank(batches(scores), batches(firing))
        return (gains.cumsum(0) / gains.sum())[theirs["recall_k"] - 1]

    ours = {
        "router_input": activity.inputs,
        "head_norm": activity.norms,
        "mlp_loss": neuron_loss(scores, firing),
        "head_loss": head_loss(heads, activity),
        "mlp_prf": precision_recall_f1((firing & (scores >= 0)).sum(), (scores >= 0).sum(), firing.sum()),
        "head_prf": precision_recall_f1((labels & guessed).sum(1), guessed.sum(1), labels.sum(1)).mean(1),
        "recall_single": recall(lambda x: x[:, None]),
        "recall_batched": recall(lambda x: x.unflatten(0, (3, -1)).transpose(0, 1)),
    }
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-4, rtol=0, check_dtype=False)

    router = longctx.load(folder, ["model.sparse.mlp_rule=threshold"]).layers[1].mlp_router
    expected = theirs["threshold_neurons"].bool()
    assert expected.float().mean() < 0.8
    assert as_mask(router(activity.inputs[1:4]), 160).equal(expected)


def test_full_density_is_the_dense_model(cli):
    model = longctx.load(imported(cli, "both"), ["model.sparse.attn_topk=1", "model.sparse.mlp_density=1"])
    assert_close(decoded(model, EXPECTED["input_ids"], prompt=4), EXPECTED["dense_logits"])
    dense = longctx.load("both", ["model.sparse=null"])
    assert dense.state_dict().keys() == longctx.load(FOLDER / "model").state_dict().keys()


@pytest.mark.parametrize("name", SPARSE)
def test_a_second_prompt_equals_the_first_and_only_decoding_is_sparse(name):
    model, ids = sparse_model(name), random_ids(3, 12)
    first, dense = decoded(model, ids, prompt=8), model(ids)
    assert decoded(model, ids, prompt=8).equal(first)
    assert_close(first[:, :8], dense[:, :8])
    assert not torch.allclose(first[:, 8:], dense[:, 8:], atol=1e-2)
    cache = model.new_cache()
    model.prefill(ids[:, :-1], cache=cache)
    assert_close(model.prefill(ids[:, -1:], cache=cache), dense[:, -1])


@pytest.mark.parametrize("name", SPARSE)
def test_scoring_equals_decoding_each_row_token_by_token(name):
    model, ids, targets = sparse_model(name), random_ids(2, 15), random_ids(2, 15)
    logits = torch.cat([decoded(model, row[None]) for row in ids])
    assert_close(
        model.token_losses(ids, targets, as_decoded=True), F.cross_entropy(logits.mT, targets, reduction="none")
    )


def test_rows_are_independent_under_head_routing_and_padding_has_no_vote():
    model, ids, mask = sparse_model("gpt2"), random_ids(2, 9), torch.tensor([[1] * 9, [0] * 6 + [1] * 3])
    assert model.generate(ids, mask).tolist() == [
        *model.generate(ids[:1]).tolist(),
        *model.generate(ids[1:, 6:]).tolist(),
    ]

    model, cache = sparse_model("top-k"), sparse_model("top-k").new_cache()
    model.prefill(ids[:, :8], cache=cache)
    assert_close(model(ids[:, 8:], torch.tensor([[1], [0]]), cache=cache)[0], decoded(model, ids[:1], 8)[0, 8:])


def test_a_skipped_head_gives_its_mean():
    mean, zero, ids = sparse_model("gpt2"), sparse_model("gpt2", skipped_head="zero"), random_ids(1, 6)
    assert not torch.allclose(decoded(mean, ids), decoded(zero, ids), atol=1e-3)
    mean.layers[1].mha_router.mean_output.data.zero_()
    assert_close(decoded(mean, ids), decoded(zero, ids))


@torch.no_grad()
def test_a_heads_distance_is_what_replacing_it_changes():
    model, ids = sparse_model("gpt2"), random_ids(1, 5)
    activity, layer = observe(model, ids, torch.ones_like(ids).bool())[1], model.layers[1]
    outputs = [layer.mha_router.fill(activity.heads, torch.arange(4) != head).flatten(1) for head in range(4)]
    changes = (
        layer.self_attn.out_proj(torch.stack(outputs, 1)) - layer.self_attn.out_proj(activity.heads.flatten(1))[:, None]
    )
    assert_close(activity.squared_distances(layer.mha_router.mean_output), changes.square().sum(-1))


@torch.no_grad()
def test_calibration_finds_the_least_k_that_decoding_needs():
    model, ids = sparse_model("top-k"), random_ids(4, 20)
    activity, stats = observe(model, ids, torch.ones_like(ids).bool())[1], RouterStats(model.layers[1])
    stats.add(activity)

    def recall(k):
        chosen = sparse_model("top-k", mlp_topk={1: [k, k]}).layers[1].mlp_router(activity.inputs[:, None])
        return float((activity.firing.gather(1, chosen).sum(1) / activity.firing.sum(1)).mean())

    k = stats.min_k(1, 0.6)
    assert recall(k - 1) < 0.6 <= recall(k) == pytest.approx(stats.report(1, k).recall)


def test_k_comes_from_the_nearest_batch_size_and_crowded_layers_run_dense():
    config = SparseConfig(mlp_topk={1: (10,), 3: (30,), 16: (160,)})
    assert [config.neuron_count(0, 999, batch) for batch in (1, 2, 3, 9, 10, 99)] == [10, 30, 30, 30, 160, 160]
    layers = sparse_model("top-k", mlp_topk={1: [102, 103]}).layers  # 0.8 of 128 is 102.4
    assert [layer.mlp_router.count(1) for layer in layers] == [102, None]
    router = sparse_model("threshold", mlp_act_th=-1).layers[1].mlp_router
    u = torch.randn(1, 32)
    assert 0.8 < (router.scores(u) > -1).float().mean() < 1
    assert router(u).min() == 0


def test_decoding_without_trained_routers_is_refused(cli):
    model = longctx.load(saved(tiny_model("opt"), "dense"), ["model.sparse.attn_topk=0.5"])
    for decode in (model.generate, lambda ids: decoded(model, ids)):
        with pytest.raises(ConfigError, match="no trained routers"):
            decode(random_ids(1, 3))
    untrained = ["model=sparse_opt", "tokenizer=bytes", "model.sparse.trained=true"]
    assert "no trained routers" in cli("generate", "--prompt", "a", *untrained).error


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("opt", {"attn_topk": 0.2}, "no head of the 4 in layer 1. Set it to at least 0.25"),
        ("opt", {"attn_topk": [1, 0]}, "no head of the 4 in layer 1"),
        ("opt", {"attn_topk": [1]}, "1 values, for 2 layers"),
        ("opt", {"attn_topk": 30}, "not a share of the heads"),
        ("opt", {"attn_topk": 0.5, "attn_router": False}, "need a head router"),
        ("opt", {"skipped_head": "mean", "attn_recipe": "published"}, "need the heads' means"),
        ("opt", {"mlp_density": 0.001}, "none of 128 neurons"),
        ("opt", {"attn_low_rank_dim": 8}, "Unknown setting model.sparse.attn_low_rank_dim"),
        ("gpt2", {"mlp_router": True}, "needs ReLU"),
        ("gpt2", {"mlp_density": 0.5}, "needs ReLU"),
    ],
)
def test_settings_that_cannot_work(variant, settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(variant, sparse=settings)


def test_a_continuation_is_judged_after_a_dense_prompt():
    model, ids = sparse_model("top-k"), random_ids(2, 13)
    targets = ids[:, 1:].masked_fill(torch.arange(12) < torch.tensor([[7], [2]]), -100)
    logits = torch.cat([decoded(model, ids[:1, :-1], prompt=8), decoded(model, ids[1:, :-1], prompt=3)])
    assert_close(
        decoding_losses(model, ids[:, :-1], targets)[0],
        F.cross_entropy(logits.mT, targets, reduction="none").sum(1),
    )

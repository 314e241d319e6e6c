import shutil
from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints.runs import Run
from longctx.cli import app
from longctx.models.sparse.activity import observe
from tests.helpers import prose, read_metrics


@pytest.fixture(scope="module")
def dense_run(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("dense")
    app(["train", "model=opt_tiny", *quick, f"run_dir={folder}"], standalone_mode=False)
    return folder


@pytest.fixture
def on_dense(dense_run, quick):
    """Overrides for training routers on a model that is trained already."""
    shutil.copytree(dense_run, "dense")
    return [
        "task=routers",
        "checkpoint=dense",
        *(each for each in quick if not each.startswith(("model.", "tokenizer"))),
    ]


def test_routers_learn_and_the_model_stays_frozen(cli, on_dense):
    settings = ["trainer.max_steps=80", "optim.lr=0.03", "task.routers.target_recall=0.9", "run_dir=routed"]
    result = cli("train", *on_dense, *settings, "--json").json
    for layer in result["layers"]:
        assert layer["recall"] >= 0.9
        assert layer["density"] < layer["fixed_density"]
    assert result["layers"][1]["head_recall"] > 0.4  # chance is 0.25
    assert [row["batch_size"] for row in result["batches"]] == [1, 2, 4, 8, 16]

    dense, model = longctx.load("dense").state_dict(), longctx.load("routed")
    assert all(model.state_dict()[name].equal(weight) for name, weight in dense.items())
    assert model.config.sparse.mlp_topk[1] == tuple(layer["k"] for layer in result["layers"])
    ids = torch.tensor(longctx.load_tokenizer("routed").encode(prose(400, seed=99))[:1280]).view(-1, 32)
    mean = observe(model, ids, torch.ones_like(ids).bool())[1].heads.mean(0)
    assert (model.layers[1].mha_router.mean_output - mean).norm() < 0.2 * mean.norm()


def test_a_sparse_preset_trains_in_two_stages_and_resumes_in_either(cli, quick):
    train = ["train", "model=sparse_opt", *quick, "task.routers.steps=4"]
    assert cli(*train, "run_dir=whole", "--json").json["step"] == 10
    assert cli(*train, "run_dir=cut", "trainer.stop_at=3").status == 0
    assert "no trained routers" in cli("generate", "--checkpoint", "cut", "--prompt", "a").error
    for stop in (6, 8):
        assert "Paused" in cli("train", "--resume", "cut", f"trainer.stop_at={stop}").err
    assert "would move from under it" in cli("train", "--resume", "cut", "trainer.max_steps=20").error
    assert cli("train", "--resume", "cut").status == 0
    whole, cut = longctx.load("whole"), longctx.load("cut")
    torch.testing.assert_close(cut.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert cut.config == whole.config
    assert [record["step"] for record in read_metrics(Run(Path("cut"))) if "lr" in record] == list(range(1, 11))


def test_every_command_takes_the_result(cli, on_dense):
    assert cli("train", *on_dense, "model.sparse.attn_topk=0.5", "run_dir=runs/routed").status == 0
    sparse, dense = (cli("eval", "perplexity", *more, "--json").json for more in ([], ["model.sparse=null"]))
    assert (sparse["path"][:6], dense["path"]) == ("sparse", "dense")
    assert sparse["perplexity"] != dense["perplexity"]

    points = cli("eval", "sparsity", "--vary", "both", "--density", 1, "--density", 0.25, "--json").json["points"]
    expected = [dense["perplexity"], sparse["perplexity"], dense["perplexity"]]
    assert [point["perplexity"] for point in points[:3]] == pytest.approx(expected, rel=1e-5)
    assert (points[2]["neuron_recall"], points[3]["neuron_density"]) == (1, 0.25)
    assert Path("sparsity.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in cli("eval", "sparsity", "--plot", "sparsity.png").error
    assert "no routers" in cli("eval", "sparsity", "--checkpoint", "dense").error

    assert cli("plan", "--json").json["parameters"] > cli("plan", "--checkpoint", "dense", "--json").json["parameters"]
    assert cli("shard", "--world-size", 2).status == 0
    generate = ["generate", "--prompt", "the", "--max-new-tokens", 9, "--no-stop-at-eos", "--json", "--checkpoint"]
    assert cli(*generate, "shards-2").json["token_ids"] == cli(*generate, "runs/routed").json["token_ids"]


def test_gpt2_gets_head_routers_only(cli, quick):
    assert cli("train", "model=gpt2_tiny", *quick, "model.sparse.attn_recipe=published", "run_dir=run").status == 0
    assert {name.split(".", 2)[2] for name in longctx.load("run").state_dict() if "router" in name} == {
        "mha_router.linear1.weight",
        "mha_router.linear1.bias",
    }


def test_runs_that_cannot_train_routers(cli, quick, on_dense):
    assert "checkpoint=MODEL" in cli("train", "task=routers", "model=opt_tiny", *quick).error
    assert cli("init", "--out", "yoco", *quick).status == 0
    assert "for OPT and GPT-2" in cli("train", "task=routers", *on_dense, "checkpoint=yoco").error
    assert "held-out" in cli("train", *on_dense, "data.val_fraction=0").error
    assert "single or ddp" in cli("train", *on_dense, "strategy=fsdp").error
    assert "trains no routers" in cli("train", *quick, "task.routers.target_recall=0.5").error


def test_the_side_of_the_padding_changes_nothing(cli, on_dense):
    train = ["train", *on_dense, "data.packing=false", "--json"]
    right, left = (cli(*train, f"data.padding_side={side}").json for side in ("right", "left"))
    assert left["train_loss"] == pytest.approx(right["train_loss"], rel=1e-5)


def test_new_routers_do_not_inherit_the_old_ones_recipe_and_work_in_four_bits(cli, on_dense):
    old = ["model.sparse.attn_recipe=published", "model.sparse.mlp_router=false", "run_dir=old"]
    assert cli("train", *on_dense, *old).status == cli("train", *on_dense, "checkpoint=old", "run_dir=new").status == 0
    config = longctx.load("new").config
    assert (config.sparse.attn_recipe, config.routes_neurons) == ("farthest", True)
    assert cli("eval", "sparsity", "--checkpoint", "new", "--density", 1, "model.load_in_4_bit=true").status == 0
    assert "anew" in cli("train", *on_dense, "stages=[{seq_len: 8}]").error

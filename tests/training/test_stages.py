from pathlib import Path

import pytest
import torch

import longctx
from tests.helpers import prose
from tests.tuning import QUICK, base_model, chats, curve, write_records

STAGES = "stages=[{seq_len: 16}, {seq_len: 64, share: 2, global_batch_size: 2, rope_theta: 1e6, lr: 1e-4}]"


def test_stages_lengthen_one_run_that_resumes_in_any_of_them(cli, quick):
    assert cli("train", *quick, STAGES, "run_dir=whole").status == 0
    assert cli("train", *quick, STAGES, "run_dir=cut", "trainer.stop_at=1").status == 0
    for stop, theta in ((2, 1e4), (3, 1e6), (6, 1e6)):
        assert cli("train", "--resume", "cut", f"trainer.stop_at={stop}").status == 0
        assert longctx.load("cut").config.rope_theta == theta
    assert longctx.load("cut").config.max_position_embeddings == 64
    torch.testing.assert_close(longctx.load("cut").state_dict(), longctx.load("whole").state_dict(), atol=0, rtol=0)
    assert curve("cut", "tokens") == pytest.approx([64] * 2 + [128] * 4, abs=4)
    assert curve("cut", "lr")[:4] == pytest.approx([1.5e-3, 3e-3, 5e-5, 1e-4])
    assert "would move from under it" in cli("train", "--resume", "cut", "trainer.max_steps=12").error


def test_a_mistake_in_a_later_stage_shows_before_the_first(cli, quick):
    assert (
        "table of 32 positions"
        in cli(
            "train",
            "model=gpt2_tiny",
            "model.max_position_embeddings=32",
            *quick,
            "stages=[{seq_len: 8}, {seq_len: 64}]",
        ).error
    )
    assert (
        "leaves no room"
        in cli("train", *quick, "data.retrieval.share=0.1", "stages=[{seq_len: 200}, {seq_len: 99}]").error
    )
    assert "optim.lr would do nothing" in cli("train", "experiment=yoco_needle", "optim.lr=1").error
    assert "stages.0.length" in cli("train", *quick, "stages=[{length: 8}]").error


def test_the_needle_recipe_runs_at_any_number_of_steps(cli):
    small = ["model.dim=16", "model.hidden_dim=16", "model.n_layers=2", "trainer.max_steps=12", "trainer.log_every=1"]
    small += ["model.n_self_heads=1", "model.n_attn_heads=1", "model.n_attn_kv_heads=1"]
    assert cli("train", "experiment=yoco_needle", *small, "run_dir=run").status == 0
    assert longctx.load("run").config.max_position_embeddings == 32768
    assert curve("run", "tokens")[-1] <= len(" 50000.")


def test_the_plan_is_that_of_the_stage_that_needs_most_memory(cli):
    stages = "stages=[{seq_len: 16}, {seq_len: 4096, global_batch_size: 2}, {seq_len: 64}]"
    staged = cli("plan", "model=yoco_tiny", stages, "--json").json
    alone = cli("plan", "model=yoco_tiny", "data.seq_len=4096", "data.global_batch_size=2", "--json").json
    assert (staged["train_seq_len"], staged["train_memory_bytes"]) == (4096, alone["train_memory_bytes"])


@pytest.mark.parametrize(("recipe", "longest"), [("yoco_recall", 2048), ("yoco_indexed", 2048), ("books_recall", 4096)])
def test_the_recall_recipes_take_a_step_in_each_stage(cli, recipe, longest):
    Path("book.txt").write_text(prose(3000))
    small = ["model.dim=24", "model.hidden_dim=32", "model.n_layers=2", "trainer.max_steps=5", "trainer.log_every=1"]
    small += ["model.n_self_heads=1", "model.n_attn_heads=1", "model.n_attn_kv_heads=1", "data.path=book.txt"]
    assert cli("train", f"experiment={recipe}", *small, "run_dir=run").status == 0
    config = longctx.load("run").config
    assert (config.max_position_embeddings, config.cross_rope, config.scalable_softmax) == (longest, False, True)
    assert len(curve("run", "train_loss")) == 5
    assert 0 < curve("run", "tokens")[0] < 8 * 80  # the first stage scores the answers alone


def test_the_fast_books_recipe_trains_and_decays_its_rate(cli):
    Path("book.txt").write_text(prose(3000))
    small = ["model.n_layers=2", "tokenizer.vocab_size=320", "data.seq_len=32", "data.global_batch_size=2"]
    short = ["trainer.max_steps=10", "trainer.log_every=1", "optim.warmup_steps=1", "data.path=book.txt"]
    assert cli("train", "experiment=books_fast", *small, *short, "run_dir=run").status == 0
    losses, rates = curve("run", "train_loss"), curve("run", "lr")
    assert losses[-1] < losses[0]
    assert rates[-1] < max(rates) / 4


def test_a_pause_and_a_rope_theta_outlast_their_stage(cli, quick):
    stages = ["trainer.max_steps=2", "stages=[{seq_len: 8, rope_theta: 1e6}, {seq_len: 16}]"]
    assert cli("train", *quick, *stages, "run_dir=run", "trainer.max_minutes=1e-9", "--json").json["step"] == 1
    assert cli("train", "--resume", "run", "--json").json["step"] == 2
    assert longctx.load("run").config.rope_theta == 1e6


def test_an_adapter_goes_on_through_the_stages(cli):
    write_records("chats.jsonl", chats())
    lora = ["train", *QUICK, "task=lora", f"checkpoint={base_model()}", "data.path=chats.jsonl", "trainer.max_steps=4"]

    def stages(second_rate):
        return f"stages=[{{seq_len: 128}}, {{seq_len: 256, lr: {second_rate}, rope_theta: 1e6}}]"

    assert cli(*lora, stages(1e-12), "run_dir=still").status == 0
    assert cli(*lora, stages(1e-2), "run_dir=whole").status == 0
    assert cli(*lora, stages(1e-2), "run_dir=cut", "trainer.stop_at=2").status == 0
    first, base = longctx.load("cut").state_dict(), longctx.load("base").state_dict()
    assert any(not first[name].allclose(base[name], atol=1e-4) for name in first)
    torch.testing.assert_close(longctx.load("still").state_dict(), first)
    assert cli("train", "--resume", "cut").status == 0
    torch.testing.assert_close(longctx.load("cut").state_dict(), longctx.load("whole").state_dict(), atol=0, rtol=0)
    assert longctx.load("whole").config.rope_theta == 1e6

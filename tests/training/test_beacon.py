import numpy as np
import pytest
import torch

import longctx
from longctx.data.grouping import GroupedOrder
from longctx.errors import DataError
from tests.helpers import prose
from tests.tuning import BEACON, base_model, curve, logits_of, texts, write_records


@pytest.fixture
def train(cli):
    base_model("qwen2", sliding_window=None)
    write_records("texts.jsonl", texts())
    return lambda *more: cli("train", *BEACON, *more)


def changed(run):
    start, end = (longctx.load(each, ["model.beacon.window=8"]).state_dict() for each in ("base", run))
    return {name for name, tensor in start.items() if not tensor.equal(end[name])}


def test_only_the_beacons_learn_and_they_lower_the_loss(train):
    outcome = train("trainer.max_steps=30", "trainer.val_every=1", "run_dir=run")
    assert "dropped 3 shorter" in outcome.err
    assert curve("run", "val_loss")[-1] < curve("run", "val_loss")[0] - 0.1
    assert all("beacon" in name for name in changed("run"))
    assert len(changed("run")) == 1 + 2 * 6 - 2  # all but the last layer's queries, which nothing reads
    assert longctx.load("run").config.beacon.trained_ratios == (2, 4)


@pytest.mark.parametrize(("base", "also"), [("trained", "mlp.up_proj.weight"), ("lora", "self_attn.o_proj.weight")])
def test_the_base_can_learn_too(train, base, also):
    assert train(f"task.beacon.base={base}", "run_dir=run").status == 0
    assert {f"model.layers.0.{also}", "model.layers.0.self_attn.beacon_k_proj.weight"} <= changed("run")
    assert ("model.norm.weight" in changed("run")) == (base == "trained")
    assert longctx.load("run").config.beacon.trained_ratios == (2, 4)


@pytest.mark.parametrize(
    "settings", [["task.beacon.group_by_stride=strict"], ["task.beacon.base=lora", "model.beacon.pos=append"]]
)
def test_resuming_checkpointing_and_micro_batches_change_nothing(cli, train, settings):
    assert train(*settings, "run_dir=whole").status == 0
    assert train(*settings, "run_dir=cut", "trainer.stop_at=1", "data.micro_batch_size=4").status == 0
    assert cli("train", "--resume", "cut", "model.activation_checkpointing=true").status == 0
    for key in ("tokens", "train_loss", "grad_norm"):
        assert curve("cut", key) == pytest.approx(curve("whole", key), rel=1e-4)
    torch.testing.assert_close(logits_of(longctx.load("cut")), logits_of(longctx.load("whole")), atol=1e-3, rtol=0)


def test_appended_beacons_do_not_count_the_first_window(train):
    for pos in ("interleave", "append"):
        assert train(f"model.beacon.pos={pos}", f"run_dir={pos}").status == 0
    assert curve("append", "tokens") == [count - 4 * 8 for count in curve("interleave", "tokens")]


def test_validation_has_its_own_ratios(train):
    assert train("run_dir=same").status == train("task.beacon.eval_ratio=4", "run_dir=four").status == 0
    assert train("task.beacon.eval_ratio=[4,2]", "task.beacon.eval_ratio_mix=adapt-9999", "run_dir=adapt").status == 0
    assert curve("same", "train_loss") == curve("four", "train_loss")
    assert curve("same", "val_loss") != curve("four", "val_loss") == curve("adapt", "val_loss")
    alone = ["data.path=null", "data.val_path=texts.jsonl", "--json"]
    assert (
        train(*alone, "task.beacon.eval_ratio=4").json
        == train(*alone, "model.beacon.ratio=4").json
        != train(*alone).json
    )
    assert "not at ratio 8" in train("task.beacon.eval_ratio=8").err


def test_only_the_ratios_drawn_count_as_trained_and_only_in_that_form(train):
    assert train("model.beacon.ratio_mix=adapt-0", "run_dir=run").status == 0
    assert longctx.load("run").config.beacon.trained_ratios == (2,)
    assert longctx.load("run", ["model.beacon.pos=append"]).config.beacon.trained_ratios == ()


def test_every_command_takes_the_result(cli, train):
    assert train("run_dir=runs/beacon", "model.beacon.ratio=4").status == 0
    plan, dense = (cli("plan", *more, "--json").json for more in ([], ["--checkpoint", "base"]))
    assert plan["cache_bytes_per_token"] * 4 == dense["cache_bytes_per_token"]
    assert cli("shard", "--world-size", 2).status == 0
    generate = ["generate", "--prompt", prose(9), "--max-new-tokens", 20, "--no-stop-at-eos", "--json"]
    assert cli(*generate).json["token_ids"] == cli(*generate, "--checkpoint", "shards-2").json["token_ids"]
    trained, other = (
        cli("eval", "perplexity", "--window", 40, *more, "--json") for more in ([], ["model.beacon.ratio=2"])
    )
    assert trained.json["perplexity"] != other.json["perplexity"]
    assert ("were trained at [4]" in trained.err, "were trained at [4]" in other.err) == (False, True)
    passkey = ["eval", "needle", "--passkey", "--no-chat", "--length", 200, "--depth", 0.5, "--trials", 1, "--json"]
    trained, other = (cli(*passkey, *more) for more in ([], ["model.beacon.ratio=2"]))
    assert trained.json["out"] != other.json["out"]  # another ratio is another model, with trials of its own
    assert ("were trained at [4]" in trained.err, "were trained at [4]" in other.err) == (False, True)


def test_runs_that_cannot_teach_beacons(cli, train):
    assert "past one window of 8" in train("data.seq_len=8").error
    assert "kept 0 of" in train("model.beacon.window=400", "data.seq_len=500").error
    assert "makes no beacon" in train("model.beacon.ratio=0").error
    assert "task.beacon.eval_ratio has [3]" in train("task.beacon.eval_ratio=3").error
    apart = ["data.samples=stream", "data.packing=false", "model.beacon.window=400", "data.seq_len=500"]
    assert "teach beacons nothing" in train(*apart).error
    assert "cannot be grouped" in train("data.retrieval.share=1", "task.beacon.sort_by_stride=ascend").error
    assert "cannot be split" in train("strategy=cp").error
    assert "data.samples=records" in train("data.samples=stream", "task.beacon.sort_by_stride=ascend").error
    assert "Llama, Mistral and Qwen2" in cli("train", "task=beacon", f"checkpoint={base_model('gpt2', 'gpt2')}").error
    assert "trains no beacons" in cli("train", "task.beacon.base=lora").error


WINDOWS = np.array([2, 5, 2, 3, 3, 2, 5, 5, 2, 9, 2])


def epoch(index, steps, size=2, **settings):
    order = GroupedOrder(range(len(WINDOWS)), WINDOWS, size, 0, **settings)
    return [order(step)[1] for step in range(index * steps, (index + 1) * steps)]


def test_strict_groups_have_one_count_and_differ_by_epoch(logged):
    first, second = (epoch(index, 4, strict=True, sort=None) for index in range(2))
    assert sorted(WINDOWS[batch].tolist() for batch in first) == [[2, 2], [2, 2], [3, 3], [5, 5]]
    assert len({index for batch in first for index in batch}) == 8
    assert first != second
    assert "leaves 3 of 11" in logged.text
    with pytest.raises(DataError, match="leaves no batch"):
        epoch(0, 1, size=6, strict=True, sort=None)


@pytest.mark.parametrize(("sort", "direction"), [("ascend", 1), ("descend", -1)])
def test_relaxed_groups_keep_every_sample_and_can_be_sorted(sort, direction):
    batches = epoch(1, 6, strict=False, sort=sort)
    assert sorted(index for batch in batches for index in batch) == list(range(11))
    assert [WINDOWS[batch].tolist() for batch in batches[::direction]] == [[2, 2], [2, 2], [2, 3], [3, 5], [5, 5], [9]]

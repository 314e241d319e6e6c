"""Ranks whose samples have different numbers of windows give the numbers of one process."""

from contextlib import chdir

import pytest

import longctx
from longctx.cli import app
from tests.helpers import assert_close, prose
from tests.sharding.commands import quick_or_slow, run_on_ranks, selected
from tests.tuning import BEACON, base_model, curve, logits_of, texts, write_records

TASKS = {
    "beacons": ["model.activation_checkpointing=true", "model.beacon.ratio=[0,2,4]", "model.beacon.param=[q,k,v,o]"],
    # Of 13 samples in batches of 4, the first batch is then the short one.
    "all": [
        "task.beacon.base=trained",
        "model.beacon.pos=append",
        "model.beacon.stride=4",
        "task.beacon.sort_by_stride=descend",
    ],
    "lora": ["task.beacon.base=lora"],
}
CASES = [*((task, strategy) for task in TASKS for strategy in ("ddp", "fsdp")), ("beacons", "tp")]
GENERATE = ["generate", "--checkpoint", "beacons", "--prompt", prose(9), "--max-new-tokens", "20", "--no-stop-at-eos"]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    def train(task, name, *more):
        return ["train", *BEACON, *TASKS[task], "data.val_fraction=0.25", f"run_dir={name}", *more]

    commands = {f"{task}-{on}": train(task, f"{task}-{on}", f"strategy={on}") for task, on in selected(request, CASES)}
    with chdir(folder := tmp_path_factory.mktemp("beacon")):
        write_records("texts.jsonl", texts())
        base_model()
        for task in {"beacons", *(task for task, _ in selected(request, CASES))}:
            app(train(task, task), standalone_mode=False)
        return folder, run_on_ranks(2, commands | {"generate": [*GENERATE, "--world-size", "2"]})


@pytest.mark.parametrize(("task", "strategy"), quick_or_slow(CASES, [("beacons", "tp"), ("all", "fsdp")]))
def test_training(results, task, strategy):
    run, single = results[0] / f"{task}-{strategy}", results[0] / task
    for key in ("tokens", "train_loss", "grad_norm", "val_loss"):
        assert curve(run, key) == pytest.approx(curve(single, key), rel=1e-4)
    assert_close(logits_of(longctx.load(run)), logits_of(longctx.load(single)))


def test_a_last_batch_may_have_fewer_samples_than_ranks(results):
    assert curve(results[0] / "all-fsdp", "tokens")[0] < 64


def test_decoding(results, cli):
    with chdir(results[0]):
        assert results[1]["generate"]["token_ids"] == cli(*GENERATE, "--json").json["token_ids"]

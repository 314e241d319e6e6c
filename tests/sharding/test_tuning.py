"""Fine-tuning on several ranks gives the numbers of one process."""

from contextlib import chdir

import pytest

import longctx
from longctx.cli import app
from tests.helpers import assert_close
from tests.sharding.commands import quick_or_slow, run_on_ranks, selected
from tests.tuning import QUICK, base_model, chats, curve, logits_of, read_lines, write_records

LORA = ["task=lora", "task.lora.rank=3", "task.lora.extra_params=[embed_tokens,norm]"]
TASKS = {
    "finetune": ["task=finetune", "checkpoint=llama"],
    "lora": [*LORA, "checkpoint=gpt2", "model.activation_checkpointing=true"],
    "four_bit": ["task=lora", "checkpoint=yoco", "model.load_in_4_bit=true", "model.dtype=bf16"],
}
CASES = [*((task, strategy) for task in TASKS for strategy in ("ddp", "fsdp")), ("finetune", "tp"), ("four_bit", "cp")]
TASKS["all_linear"] = [*LORA, "checkpoint=shared_head", "task.lora.targets=[all-linear]"]
CASES += [("lora", "tp"), ("all_linear", "tp")]
# Five records are held out, which two ranks cannot share evenly.
SETTINGS = [
    *(
        "data.path=chats.jsonl",
        "data.val_fraction=0.25",
        "optim.eps=1e-5",
        "trainer.max_steps=2",
        "trainer.val_every=1",
    ),
    *("eval.method=generation", "eval.max_new_tokens=3", "eval.batch_size=2"),
]
ASK = ["eval", "generation", "--checkpoint", "lora", "--max-new-tokens", "3", "--result-dir"]


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    def train(task, name, *more):
        return ["train", *QUICK, *SETTINGS, *TASKS[task], f"run_dir={name}", *more]

    commands = {f"{task}-{on}": train(task, f"{task}-{on}", f"strategy={on}") for task, on in selected(request, CASES)}
    commands["relay"] = train("lora", "relay", "strategy=fsdp", "trainer.stop_at=1")
    commands["bf16"] = train("lora", "bf16", "strategy=fsdp", "trainer.precision=bf16")
    commands |= {flag: [*ASK, flag.strip("-"), flag, "2"] for flag in ("--world-size", "--devices")}
    folder = tmp_path_factory.mktemp("tuning")
    with chdir(folder):
        write_records("chats.jsonl", chats())
        base_model("llama", "llama")
        base_model("yoco", "yoco")
        base_model("qwen2", "shared_head", n_kv_heads=1)
        base_model("gpt2", "gpt2", dropout=0, attention_dropout=0)
        tasks = sorted({"lora", *(task for task, _ in selected(request, CASES))})
        for command in (*(train(task, task) for task in tasks), [*ASK, "alone"]):
            app(command, standalone_mode=False)
        run_on_ranks(2, commands)
        app(["train", "--resume", "relay", "strategy=single"], standalone_mode=False)
    return folder


@pytest.mark.parametrize(
    ("task", "strategy"),
    quick_or_slow(CASES, [("lora", "fsdp"), ("lora", "tp"), ("all_linear", "tp"), ("four_bit", "ddp")]),
)
def test_training(folder, task, strategy):
    assert_same_run(folder / f"{task}-{strategy}", folder / task)


def test_an_adapter_passes_from_fsdp_to_one_process(folder):
    assert_same_run(folder / "relay", folder / "lora")


def assert_same_run(run, single):
    for key in ("tokens", "train_loss", "grad_norm", "val_loss", "val_perplexity"):
        assert curve(run, key) == pytest.approx(curve(single, key), rel=1e-4)
    assert_close(logits_of(longctx.load(run)), logits_of(longctx.load(single)))
    replies = "results/step-0000002/eval.result.jsonl"
    assert read_lines(run / replies) == read_lines(single / replies)


def test_a_base_in_bf16_beside_an_adapter_in_fp32(folder):
    mixed, exact = (curve(folder / name, "train_loss") for name in ("bf16", "lora"))
    assert exact != mixed == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("name", ["world-size", "devices"])
def test_enable_tp_and_copies_give_the_replies_of_one_process(folder, name):
    replies, expected = (read_lines(folder / each / "validation_records.result.jsonl") for each in (name, "alone"))
    assert replies == expected
    assert len(replies) == 5

import json
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx.checkpoints.runs import Run
from longctx.config.schema import OptimConfig
from longctx.display.plots import plot_losses
from longctx.lit_modules.optimization import learning_rate
from tests.helpers import read_metrics
from tests.processes import Forked, run_command


def weights(run):
    return load_file(Run(Path(run)).newest_checkpoint() / "model.safetensors")


def history(run, keys=("train_loss", "lr", "grad_norm", "tokens")):
    return [[record[key] for key in ("step", *keys)] for record in read_metrics(Run(Path(run))) if keys[0] in record]


def assert_same_run(a, b):
    assert history(a) == history(b)
    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)


def test_a_run_learns_and_leaves_its_folder_in_order(cli, quick, monkeypatch):
    monkeypatch.setattr("longctx.training.train.plot_losses", plot_losses)
    settings = ["trainer.max_steps=30", "trainer.save_every=7", "trainer.keep_last=2", "trainer.val_every=20"]
    result = cli("train", *quick, *settings, "logger=tensorboard", "--json").json
    run = Run(Path(result["run_dir"]))
    assert (run.folder.parent, run.steps()) == (Path("runs"), [28, 30])
    assert result["train_loss"] < history(run.folder)[0][1] - 1
    assert [step for step, _ in history(run.folder, ["val_loss"])] == [20, 30]
    assert run.loss_plot.read_bytes().startswith(b"\x89PNG")
    assert b"train_loss" in next(run.folder.glob("tensorboard/events*")).read_bytes()

    scored = cli("eval", "perplexity", "--json")
    assert str(run.folder) in scored.err
    assert scored.json["loss"] == pytest.approx(result["val_loss"], abs=0.2)  # the same text, in other windows
    assert cli("plan", "--json").json["parameters"] == sum(p.numel() for p in longctx.load(run.folder).parameters())
    assert cli("train", "--config", run.config, "run_dir=again").status == 0
    assert_same_run(run.folder, "again")


@pytest.mark.parametrize(
    "settings",
    [["data.separate_documents=true"], ["model=gpt2_tiny", "data.packing=false", "data.micro_batch_size=3"]],
    ids=["yoco", "gpt2 with dropout"],
)
def test_stopped_at_every_step_and_resumed_equals_never_stopped(cli, quick, settings):
    assert cli("train", *quick, *settings, "run_dir=straight").status == 0
    assert cli("train", *quick, *settings, "run_dir=stopped", "trainer.stop_at=1", "--json").json["step"] == 1
    for step in range(2, 6):
        assert cli("train", "--resume", "stopped", f"trainer.stop_at={step}", "--json").json["step"] == step
    assert cli("train", "--resume", "stopped", *quick, *settings).status == 0  # the same overrides do no harm
    assert_same_run("straight", "stopped")
    assert "has reached step 6" in cli("train", "--resume", "stopped").err


def test_sigterm_saves_the_step_and_the_run_resumes_exactly(cli, quick):
    settings = [*quick, "trainer.max_steps=100000", "trainer.save_every=100000"]
    with Forked(run_command, "train", *settings, "run_dir=run") as process:
        while len(history("run")) < 3 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate()
    assert process.returncode == 143, errors
    stop = f"trainer.stop_at={Run(Path('run')).steps()[-1] + 3}"
    assert cli("train", "--resume", "run", stop).status == 0
    assert cli("train", *settings, stop, "run_dir=straight").status == 0
    assert_same_run("straight", "run")


def test_micro_batches_of_7_and_90_tokens_are_weighted_by_token(cli, quick):
    Path("two.jsonl").write_text("".join(json.dumps({"text": ("ab c" * 30)[:n]}) + "\n" for n in (6, 89)))
    data = [
        "data.path=two.jsonl",
        "data.packing=false",
        "data.seq_len=96",
        "data.global_batch_size=2",
        "data.val_fraction=0",
    ]
    for size in (1, 2):
        assert cli("train", *quick, *data, f"data.micro_batch_size={size}", f"run_dir=by{size}").status == 0
    assert history("by1", ["tokens"])[0] == [1, 97]
    torch.testing.assert_close(history("by1"), history("by2"), atol=0, rtol=1e-4)
    torch.testing.assert_close(weights("by1"), weights("by2"), atol=1e-4, rtol=0)


def test_steps_equal_a_plain_loop_with_clipping(cli, quick):
    Path("one.txt").write_text("the one sample")
    settings = [*quick, "data.path=one.txt", "data.val_fraction=0", "optim.clip_norm=0.1", "optim.eps=1e-3"]
    assert cli("init", "--out", "start", *settings).status == 0
    assert cli("train", *settings, "run_dir=run", "optim.schedule=constant", "optim.warmup_steps=0").status == 0

    model, ids = (
        longctx.load("start"),
        torch.tensor([[0, *longctx.load_tokenizer("start").encode("the one sample"), 2]]),
    )
    groups = [{"params": [parameter], "weight_decay": 0.1 * (parameter.ndim > 1)} for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-3)
    for _ in range(6):
        torch.nn.functional.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:]).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))


def test_bf16_follows_fp32(cli, quick):
    losses = [
        cli("train", *quick, f"trainer.precision={name}", "--json").json["train_loss"] for name in ("fp32", "bf16")
    ]
    assert losses[0] != losses[1] == pytest.approx(losses[0], abs=0.05)


def test_training_on_from_a_checkpoint_at_a_longer_length(cli, quick, corpus_file):
    first = cli("train", *quick, "run_dir=first", "--json").json
    settings = [f"data.path={corpus_file}", "data.seq_len=64", "model.rope_theta=1e5", "trainer.max_steps=1"]
    second = cli("train", "checkpoint=first", *settings, "run_dir=second", "--json").json
    assert second["train_loss"] < (first["train_loss"] + history("first")[0][1]) / 2
    config = longctx.load("second").config
    assert (config.dim, config.rope_theta, config.trained_length) == (32, 1e5, 64)


def test_prepare_fills_the_cache_that_train_reads(cli, quick, monkeypatch):
    prepared = cli("prepare", *quick, "data.cache_dir=cache", "--json").json
    assert (prepared["sources"][0]["documents"], prepared["vocab_size"]) == (40, 264)
    monkeypatch.delattr("longctx.data.token_cache._fill")
    assert cli("train", *quick, "data.cache_dir=cache").status == 0


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.8682, 0.55, 0.2318, 0.1, 0.1]),
        ({"schedule": "polynomial", "power": 2, "final_lr_ratio": 0}, [0.5, 1, 1, 0.5625, 0.25, 0.0625, 0, 0]),
        ({"schedule": "polynomial", "decay_steps": 4}, [0.5, 1, 1, 0.55, 0.1, 0.1, 0.1, 0.1]),
    ],
)
def test_learning_rates(settings, rates):
    config = OptimConfig(lr=1, warmup_steps=2, **settings)
    assert [learning_rate(config, step, max_steps=6) for step in range(8)] == pytest.approx(rates, abs=1e-4)


def test_force_replaces_a_run_but_not_its_inputs_or_a_folder_of_runs(cli, quick, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        assert cli("train", *quick, "run_dir=runs/a", "--force").status == 0
    Path("runs/a/text.txt").write_text("precious")
    assert "would be lost" in cli("train", *quick, "data.path=runs/a/*.txt", "run_dir=runs/a", "--force").error
    assert "would be lost" in cli("train", "checkpoint=~/runs/a", "data.seq_len=8", "run_dir=~/runs/a", "--force").error
    assert "holds other folders" in cli("train", *quick, "run_dir=runs", "--force").error
    assert Path("runs/a/text.txt").exists()


def test_fp16_skips_a_step_that_overflows_and_resumes_with_its_scale(cli, quick):
    half = [*quick, "trainer.precision=fp16", "data.seq_len=2", "data.global_batch_size=1", "data.val_fraction=0"]
    assert cli("train", *half, "run_dir=whole").status == 0
    assert cli("train", *half, "run_dir=cut", "trainer.stop_at=4").status == 0
    assert cli("train", "--resume", "cut").status == 0
    records = [json.loads(line) for line in Path("cut/metrics.jsonl").read_text().splitlines()]
    assert ("grad_norm" in records[0], "grad_norm" in records[-1]) == (False, True)
    assert records[1]["loss_scale"] == records[0]["loss_scale"] / 2
    torch.testing.assert_close(longctx.load("cut").state_dict(), longctx.load("whole").state_dict(), atol=0, rtol=0)
    assert "loss scaling" in cli("train", *half, "strategy=tp").error

"""Whole jobs, started as users start them."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from longctx.checkpoints.runs import Run
from tests.tuning import curve

LONGCTX = [Path(sys.executable).with_name("longctx")]  # as installed


def losses(run):
    return curve(run, "train_loss")


@contextmanager
def started(quick, *more):
    command = [*LONGCTX, "train", *quick, "strategy=fsdp", "trainer.max_steps=100000", *more]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            while not any(map(losses, Path("runs").glob("2*"))):
                assert job.poll() is None
                time.sleep(0.05)
            (other,) = psutil.Process(job.pid).children()
            yield job, other
        finally:
            job.kill()  # or a failed test would leave it training


def test_sigterm_to_the_second_rank_saves_and_ends_both(cli, quick, corpus_file):
    shutil.copy(corpus_file, "relative.jsonl")
    with started(quick, "data.path=relative.jsonl", "seed=7", "--json") as (job, other):
        other.send_signal(signal.SIGTERM)
        result = json.loads(job.communicate(timeout=60)[0])
    assert (job.returncode, psutil.wait_procs([other], timeout=30)[1]) == (143, [])
    (run,) = Path("runs").iterdir()
    assert (Run(run).steps(), Run(run).experiment().seed) == ([result["step"]], 7)
    assert (
        cli(
            "train", *quick, "seed=7", "trainer.max_steps=100000", f"trainer.stop_at={result['step']}", "run_dir=alone"
        ).status
        == 0
    )
    assert losses(run) == pytest.approx(losses("alone"), abs=1e-4)


@pytest.mark.slow
def test_a_slurm_job_of_one_task_starts_its_own_ranks_and_one_ranks_mistake_is_reported_once(cli, monkeypatch):
    assert cli("init", "--out", "model", "tokenizer=bytes", "model.dim=32").status == 0
    assert cli("shard", "--world-size", 2, "--checkpoint", "model").status == 0
    shard = Path("shards-2/rank1.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    for name, value in {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    command = [*LONGCTX, "generate", "--checkpoint", "shards-2", "--prompt", "a", "--world-size", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("rank1.safetensors is damaged"), "Traceback" in done.stderr) == (
        2,
        1,
        False,
    )


def two_nodes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [f"--master-port={port}", "-m", "longctx", "train", *arguments]
    return [psutil.Popen([*torchrun, f"--node-rank={node}", *command]) for node in range(2)]


@pytest.mark.slow
def test_two_nodes_train_are_killed_and_resume_to_the_losses_of_one_process(cli, quick):
    settings, run = [*quick, "trainer.max_steps=100000"], Run(Path("run"))
    layout = ["strategy=fsdp", "trainer.num_nodes=2", "trainer.devices=1"]
    nodes = two_nodes(*settings, *layout, "run_dir=run", "trainer.save_every=3")
    while not (run.steps() and len(losses("run")) > run.steps()[-1]):  # some steps are then lost
        assert [node.poll() for node in nodes] == [None, None]
        time.sleep(0.02)
    for process in [process for node in nodes for process in (*node.children(recursive=True), node)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert all(node.wait(timeout=60) for node in nodes)

    stop = f"trainer.stop_at={run.steps()[-1] + 5}"
    assert [node.wait(timeout=400) for node in two_nodes("--resume", "run", stop)] == [0, 0]
    assert cli("train", *settings, stop, "run_dir=alone").status == 0
    assert len(losses("run")) >= 8
    assert losses("run") == pytest.approx(losses("alone"), abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "strategy=tp trainer.devices=3",
            "4 heads and 4 key/value heads cannot be split among 3 ranks. Sizes that work: 1, 2, 4",
        ),
        ("strategy=ddp trainer.devices=3", "does not split over 3 data-parallel ranks. Try 9"),
        ("strategy=fsdp trainer.num_nodes=2", "Use torchrun or srun"),
        ("strategy=fsdp_tp trainer.devices=3", "a multiple of 2"),
        ("strategy=ddp strategy.context_parallel=2", "Choose tp, fsdp_tp or cp"),
    ],
)
def test_an_impossible_mesh_is_refused_before_any_rank_starts(cli, overrides, message):
    assert message in cli("train", *overrides.split()).error


@pytest.mark.slow
def test_real_gpt2_decodes_the_same_on_two_ranks(cli):
    command = [
        "generate",
        "--checkpoint",
        "openai-community/gpt2",
        "--prompt",
        "Call me Ishmael.",
        "--max-new-tokens",
        "40",
    ]
    assert subprocess.check_output([*LONGCTX, *command, "--world-size", "2"], text=True) == cli(*command).out

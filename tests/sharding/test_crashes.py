"""One rank's failure ends the job. No launcher helps here: the ranks are started one by one, as on several nodes."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch

from longctx.errors import DataError
from longctx.sharding import ranks, watchdog
from tests.processes import Forked, run_command
from tests.tuning import base_model

SCORE = ["eval", "perplexity", "--checkpoint", "base", "--data", "text.txt", "--window", "8"]
COMMANDS = {
    "eval": [*SCORE, "--devices", "2"],
    "split eval": [*SCORE, "--world-size", "2"],
    "generate": ["generate", "--checkpoint", "base", "--prompt", "a", "--no-stop-at-eos", "--world-size", "2"],
}
FAULTS = {
    "bug": (1, "Rank 1 failed with RuntimeError: the cable is loose"),
    "memory": (2, "Rank 1: The memory has run out. Tried to allocate 9 GiB"),
    "mistake": (2, "Rank 1: the file is damaged"),
    "kill": (1, "Rank 1 was killed"),
}


def with_fault(fault, stuck, *arguments):
    """Rank 1 fails in its first MLP. If `stuck`, rank 0 hangs there, as it would in a collective of NCCL's."""
    watchdog._PATIENCE_SECONDS = 1

    def strike(module, _):
        if type(module).__name__ != "GatedMlp":
            return
        if ranks.rank() == 0:
            time.sleep(600 * stuck)
            return
        Path("struck").touch()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise {
            "bug": RuntimeError("the cable is loose"),
            "memory": torch.OutOfMemoryError("Tried to allocate 9 GiB"),
            "mistake": DataError("the file is damaged"),
        }[fault]

    torch.nn.modules.module.register_module_forward_pre_hook(strike)
    run_command(*arguments)


def run_tasks(function, *arguments, environment=None, tasks=2):
    """The status and the stderr of each task of an `srun -n`, and the time at which the last had ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_PORT": free.getsockname()[1], "SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks}
    job |= {"SLURM_NODEID": 0, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_NAME": "job", **(environment or {})}
    with ExitStack() as stack:
        places = ({"SLURM_PROCID": task, "SLURM_LOCALID": task} for task in range(tasks))
        started = [
            stack.enter_context(Forked(function, *arguments, environment={k: str(v) for k, v in (job | own).items()}))
            for own in places
        ]
        errors = [each.communicate(timeout=400)[1] for each in started]
        return [each.returncode for each in started], errors, time.time()


@pytest.mark.parametrize(
    ("command", "fault", "stuck"),
    [
        ("train", "bug", True),
        ("train", "memory", False),
        ("eval", "mistake", True),
        ("split eval", "mistake", False),
        ("generate", "bug", False),
        ("generate", "kill", True),
        *(pytest.param(command, "bug", True, marks=pytest.mark.slow) for command in ("eval", "generate")),
    ],
)
def test_a_failure_on_rank_1_ends_both_with_its_message(quick, command, fault, stuck):
    base_model()
    Path("text.txt").write_text("the long dark sea " * 500)
    arguments = COMMANDS.get(command) or ["train", "model=llama_tiny", *quick, "strategy=fsdp"]
    statuses, errors, ended = run_tasks(with_fault, fault, stuck, *arguments)
    status, message = FAULTS[fault]
    assert statuses == [status, -signal.SIGKILL if fault == "kill" else status], errors
    assert "".join(errors).count("Error: Rank") == "".join(errors).count(message) == 1, errors
    assert ["Traceback" in each for each in errors] == [False, fault == "bug"], errors
    assert ended - Path("struck").stat().st_mtime < 60


def fail_after_rank_0_is_done():
    ranks.launch("cpu", 2)
    if ranks.rank() == 1:
        time.sleep(1)
        ranks.fail(RuntimeError("late"))


def test_rank_0_does_not_report_success_before_the_others_have():
    assert run_tasks(fail_after_rank_0_is_done)[0] == [1, 1]


def leave_at_three_speeds():
    ranks.launch("cpu", 3)
    if ranks.rank() == 2:
        poll = watchdog.Watchdog._poll
        watchdog.Watchdog._poll = lambda self: (time.sleep(2), poll(self))
    else:
        time.sleep(1)


def test_rank_0_keeps_the_store_until_the_slowest_rank_has_left():
    assert run_tasks(leave_at_three_speeds, tasks=3)[:2] == ([0, 0, 0], ["", "", ""])


def note_rank():
    ranks.launch("cpu", 2, timeout_minutes=90)
    timeout = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    Path(f"rank {ranks.rank()} of {ranks.world_size()} waits {timeout}").touch()


@pytest.mark.parametrize("name", ["interactive", "bash"])
def test_the_tasks_of_srun_are_ranks_whatever_the_job_is_named(name):
    assert run_tasks(note_rank, environment={"SLURM_JOB_NAME": name})[0] == [0, 0]
    assert sorted(map(str, Path().glob("rank*"))) == [f"rank {rank} of 2 waits 1:30:00" for rank in range(2)]


@pytest.mark.parametrize(
    ("overrides", "environment", "advice"),
    [
        ([], {}, "2 processes were started, but the command asks for 1"),
        (["strategy=ddp"], {"SLURM_STEP_NUM_NODES": 2}, "Use --nodes=1 --ntasks-per-node=2"),
    ],
)
def test_tasks_that_do_not_match_the_command_are_refused(quick, overrides, environment, advice):
    statuses, errors, _ = run_tasks(partial(run_command, "train"), *quick, *overrides, environment=environment)
    assert statuses == [2, 2]
    assert all(advice in each and "Traceback" not in each for each in errors)

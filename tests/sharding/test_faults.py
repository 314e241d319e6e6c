"""Real processes meet SIGKILL or a full disk at seeded moments, and `--resume` ends where an unharmed run does."""

import random
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from longctx.checkpoints.checksums import check_checksums
from longctx.checkpoints.runs import Run
from tests.helpers import read_metrics
from tests.processes import Forked, run_command
from tests.sharding.commands import run_on_ranks
from tests.training.test_train import assert_same_run

RUN = Run(Path("run"))
SLOW = pytest.mark.slow


def is_saving():
    return any(RUN.folder.glob("checkpoints/.*/new/*"))


def wait_for(condition, job):
    while not condition():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.002)


def wait_for_a_new_checkpoint(job):
    before = max(RUN.steps(), default=0)
    wait_for(lambda: max(RUN.steps(), default=0) > before, job)


def kill_while_starting(job, rng):
    time.sleep(rng.uniform(0, 8))
    strike(job, rng)


def kill_while_training(job, rng):
    wait_for_a_new_checkpoint(job)
    time.sleep(rng.uniform(0, 0.5))
    strike(job, rng)


def kill_while_saving(job, rng):
    """Rank 0 is held still while we look, so the save cannot finish before the kill."""
    wait_for_a_new_checkpoint(job)
    while True:
        wait_for(is_saving, job)
        time.sleep(rng.uniform(0, 0.02))
        job.suspend()
        wait_for(lambda: job.status() == psutil.STATUS_STOPPED, job)
        if is_saving():
            strike(job, rng)
            return
        job.resume()


def strike(job, rng):
    ranks = [job, *job.children()]
    for victim in rng.sample(ranks, rng.randint(1, len(ranks))):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    with suppress(psutil.NoSuchProcess):
        job.resume()
    job.communicate(timeout=120)  # the pipe closes once every rank has ended
    assert job.returncode != 0


def fill_the_disk(job, rng):
    """A limit on the size of files makes writes fail halfway, as a full disk does."""
    wait_for_a_new_checkpoint(job)
    victim = rng.choice([job, *job.children()])
    victim.rlimit(resource.RLIMIT_FSIZE, (rng.choice([rng.randrange(500), rng.randrange(300_000)]),) * 2)
    error = job.communicate(timeout=120)[1]
    assert (job.returncode, error.count("Error: Cannot write"), "Traceback" in error) == (2, 1, False), error
    assert "longctx train --resume run" in error
    assert not is_saving()


KILLS = [kill_while_saving, kill_while_training, kill_while_starting]


@pytest.mark.parametrize(
    ("ranks", "faults"),
    [
        pytest.param(1, [kill_while_saving, kill_while_training, fill_the_disk], id="a few on one rank"),
        pytest.param(2, [kill_while_saving], id="a kill on two ranks"),
        *(pytest.param(ranks, KILLS * 10, id=f"30 kills on {ranks}", marks=SLOW) for ranks in (1, 2)),
        *(pytest.param(ranks, [fill_the_disk] * 6, id=f"6 full disks on {ranks}", marks=SLOW) for ranks in (1, 2)),
    ],
)
def test_a_run_survives(cli, quick, ranks, faults):
    settings = [*quick, "model=gpt2_tiny", "model.dim=64", f"strategy={'fsdp' if ranks > 1 else 'single'}"]
    settings += ["trainer.max_steps=10000", "trainer.keep_last=1"]
    rng, reached = random.Random(len(faults) + ranks), 0
    for fault in faults:
        arguments = ["--resume", "run"] if RUN.manifest.exists() else [*settings, "run_dir=run", "trainer.save_every=2"]
        command = [sys.executable, "-m", "longctx", "train", *arguments]
        forked = ranks == 1 and fault is not kill_while_starting
        with (
            Forked(run_command, "train", *arguments)
            if forked
            else psutil.Popen(command, stderr=subprocess.PIPE, text=True) as job
        ):
            try:
                fault(job, rng)
            finally:
                with suppress(psutil.NoSuchProcess):
                    job.kill()
        for step in RUN.steps():
            check_checksums(RUN.checkpoint(step))
        assert RUN.steps()[-1] >= reached
        reached = RUN.steps()[-1]

    stop = f"trainer.stop_at={reached + 3}"
    last = {"resumed": ["train", "--resume", "run", stop], "straight": ["train", *settings, stop, "run_dir=straight"]}
    if ranks > 1:
        run_on_ranks(ranks, last)
    else:
        assert [cli(*command).status for command in last.values()] == [0, 0]
    assert_same_run("straight", "run")
    assert [record["step"] for record in read_metrics(RUN) if "lr" in record] == list(range(1, reached + 4))
    assert [path.name for path in RUN.checkpoint(0).parent.iterdir()] == [RUN.checkpoint(reached + 3).name]


def test_resuming_removes_what_a_kill_left_before_a_save_wrote_anything(cli, quick):
    assert cli("train", *quick, "run_dir=run", "trainer.max_steps=2", "trainer.stop_at=1").status == 0
    empty, locked = (RUN.folder / f"checkpoints/.step-0000002.{name}.longctx-partial" for name in ("a", "b"))
    empty.mkdir()
    locked.mkdir()
    (locked / ".lock").touch()
    assert cli("train", "--resume", "run").status == 0
    assert not list(RUN.folder.glob("checkpoints/.*"))

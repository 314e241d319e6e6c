import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from longctx.system import cgroups, threads
from longctx.system.hardware import available_memory
from tests.helpers import random_ids, tiny_model

VERSION_1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n1:name=systemd:/\n0::/\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host of 64 cores, whose control groups are the given files."""

    def make(own_groups, files):
        for name, text in {"own": own_groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(threads, "_added", set())
    monkeypatch.setattr(threads, "_load", None)
    before = torch.get_num_threads()
    yield make
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("own_groups", "files"),
    [
        ("0::/\n", {"memory.max": "5000\n"}),
        ("0::/job/step\n", {"job/memory.max": "5000\n", "job/step/memory.max": "max\n"}),
        ("0::/job/step\n", {"job/memory.max": "9000\n", "job/step/memory.max": "5000\n"}),
        (VERSION_1, {"memory/job/memory.limit_in_bytes": "5000\n", "memory/other/memory.limit_in_bytes": "10\n"}),
        (VERSION_1, {"memory/memory.limit_in_bytes": "5000\n"}),  # a container sees its own group as the root
    ],
)
def test_the_lowest_memory_limit_above_the_process_counts(machine, own_groups, files):
    machine(own_groups, files)
    assert available_memory(torch.device("cpu")) == 5000


@pytest.mark.parametrize(
    ("own_groups", "files", "count"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, "4"),
        ("0::/job/step\n", {"job/cpu.max": "250000 100000\n", "job/step/cpu.max": "max 100000\n"}, "2"),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, "1"),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/\n", {"cpu.max/unreadable": ""}, None),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, None),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, "3"),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_cpu_quota_limits_the_threads(machine, own_groups, files, count):
    machine(own_groups, files)
    threads.keep_to_cpu_quota()
    assert os.environ.get("OMP_NUM_THREADS") == count


def test_ranks_divide_a_quota_and_other_programs_see_none_of_it(machine):
    machine("0::/\n", {"cpu.max": "600000 100000\n"})
    threads.keep_to_cpu_quota()
    threads.divide_threads(2)
    assert (os.environ["OMP_NUM_THREADS"], torch.get_num_threads()) == ("3", 3)
    assert os.environ.keys() - threads.users_environment().keys() == {"OMP_NUM_THREADS"}


def test_the_users_own_settings_stay(machine):
    machine("0::/\n", {"cpu.max": "600000 100000\n"})
    os.environ["OMP_NUM_THREADS"] = "8"
    own = dict(os.environ)
    threads.keep_to_cpu_quota()
    threads.divide_threads(2)
    assert os.environ == threads.users_environment() == own


@pytest.fixture
def elapse(machine, monkeypatch):
    """Four cores, on which time passes when the test says so."""
    spent = SimpleNamespace(wall=0.0, own=0.0, all=0.0)

    def elapse(seconds, own, others):
        spent.wall, spent.own = spent.wall + seconds, spent.own + own * seconds
        spent.all += (own + others) * seconds

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: [SimpleNamespace(user=spent.all / 4, system=0, nice=0)] * 6)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: spent.wall, process_time=lambda: spent.own))
    return elapse


def test_the_threads_follow_the_cores_that_others_leave(elapse):
    threads.leave_busy_cores()
    working = [(1, 3.8, 0.2, 4), (1, 3.2, 0.8, 3), (1, 1, 0, 4), (1, 0.2, 3.8, 1)]
    waiting = [(1, 0, 0, 1), (60, 0, 4, 4), (1, 0, 4, 4)]
    on_a_full_host = [(1, 2, 2, 2), (9, 2, 2, 4)]
    for seconds, own, others, usable in working + waiting + on_a_full_host:
        elapse(seconds, own, others)
        assert (threads.usable_threads(4), threads.usable_threads(2)) == (usable, min(usable, 2))


@pytest.mark.parametrize(
    ("others", "own", "spins"), [(0.1, {}, None), (1, {}, "300"), (1, {"OMP_WAIT_POLICY": "active"}, None)]
)
def test_training_spins_briefly_on_a_busy_machine_alone(elapse, others, own, spins):
    threads.time.sleep = lambda seconds: elapse(seconds, 0, others)
    os.environ.update(own)
    threads.spin_briefly_if_busy()
    assert os.environ.get("GOMP_SPINCOUNT") == spins


def test_a_number_of_threads_that_the_user_set_stays_on_a_busy_machine(elapse):
    os.environ["OMP_NUM_THREADS"] = "4"
    threads.leave_busy_cores()
    elapse(1, 1, 3)
    assert threads.usable_threads(4) == 4


@torch.inference_mode()
def test_fewer_threads_decode_the_same_bits_and_the_others_come_back(elapse):
    model, ids, logits = tiny_model("llama"), random_ids(1, 301), []
    torch.set_num_threads(2)
    threads.leave_busy_cores()
    model.prefill(ids[:, :-1], cache=(cache := model.new_cache()))
    for others, count in ((0, 2), (3, 1), (0, 2)):
        elapse(1, 1, others)
        logits.append(model(ids[:, -1:], cache=cache.fork()))
        assert torch.get_num_threads() == count
    assert all(torch.equal(each, logits[0]) for each in logits)


def test_two_threads_can_call_the_kernels_without_openmp():
    script = """
import torch
from concurrent.futures import ThreadPoolExecutor
from longctx.kernels.cpu import launch
x, weight = torch.randn(2, 512), torch.randn(2048, 512)
expected = launch.linear(x, weight, None)
with ThreadPoolExecutor(2) as pool:
    assert all(pool.map(lambda _: launch.linear(x, weight, None).equal(expected), range(500)))
"""
    settings = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, "finds no OpenMP" in done.stderr) == (0, True), done.stderr

"""The CPU kernels stay inside their tensors and the parts of their scratch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
CHECKED = os.environ | {"LONGCTX_CHECK_BOUNDS": "1"}
OVERRUNS = """
import torch
from longctx.kernels.cpu import bounds
from longctx.kernels.cpu.jit import keep_alive, kernel
from longctx.kernels.cpu.records import address
from longctx.kernels.cpu.scratch import allocate, carve
from longctx.kernels.cpu.simd import FP32, load, pointer, total

@kernel()
def touch(x, read_at, write_at):
    buffer, start = allocate(256)
    first, start = carve(start, 16)
    carve(start, 16)
    pointer(first, FP32)[write_at] = total(load(pointer(x, FP32), read_at, 8))
    keep_alive(buffer)

x = torch.ones(20)
for places in (12, 15), (13, 15), (-1, 15), (12, 16):
    touch(address(x), *places)
    print(bounds.take_violations())
"""


def test_the_check_sees_a_read_past_a_tensor_and_a_write_into_the_next_part_of_the_scratch():
    Path("overruns.py").write_text(OVERRUNS)
    done = subprocess.run([sys.executable, "overruns.py"], env=CHECKED, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "1", "1", "1"], done.stderr


@pytest.mark.slow
def test_the_kernels_tests_pass_with_every_access_checked():
    files = [TESTS / name for name in ("kernels/test_cpu.py", "kernels/test_sparse.py", "models/test_sequences.py")]
    files += [TESTS / "models/test_parts.py", TESTS / "kernels/test_sparse_attention.py"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-qx", *files], env=CHECKED, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]

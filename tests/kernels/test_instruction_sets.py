"""The CPU kernels' tests again, compiled for each poorer instruction set that this machine can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from longctx.kernels.cpu.target import FEATURES

PORTABLE = {"ssse3", "sse4.2", "popcnt"}  # a virtual machine's baseline: no integer instruction of ours, and no fp16
AVX2 = PORTABLE | {"avx", "avx2", "fma", "f16c"}
SETS = {"portable": PORTABLE, "AVX2": AVX2, "AVX-512": AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_the_kernels(name):
    if not SETS[name] <= FEATURES:
        pytest.skip(f"this CPU cannot run {name}")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(f"+{each}" for each in sorted(SETS[name]))}
    files = ("kernels/test_cpu.py", "kernels/test_sparse_attention.py", "models/test_parts.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", *(Path(__file__).parents[1] / each for each in files)]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]

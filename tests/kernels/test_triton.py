"""Triton reads TRITON_INTERPRET as it is imported, so each suite in triton/ has a process. They run at once."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from torch.torch_version import TorchVersion

INTERPRETS = {"interpreted": "1", "on_ranks": "1", "compiled": "0"}


@pytest.fixture(scope="module")
def suites(tmp_path_factory, pytestconfig):
    pytest.importorskip("triton")
    folder, started = tmp_path_factory.mktemp("triton"), {}
    for name, interpret in INTERPRETS.items():
        file, log = Path(__file__).parent / "triton" / f"{name}.py", folder / f"{name}.log"
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={folder / name}", file]
        command += ["-m", pytestconfig.option.markexpr]
        environment = os.environ | {"TRITON_INTERPRET": interpret, "OMP_NUM_THREADS": "1"}
        with log.open("w") as output:
            started[name] = subprocess.Popen(command, env=environment, stdout=output, stderr=output), log
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", INTERPRETS)
def test_the_kernels(name, suites):
    if INTERPRETS[name] == "1" and TorchVersion(version("triton")) < "3.7" and TorchVersion(version("numpy")) >= "2.4":
        pytest.skip("Triton 3.6's interpreter needs NumPy older than 2.4")
    process, log = suites[name]
    assert process.wait() == 0, log.read_text()

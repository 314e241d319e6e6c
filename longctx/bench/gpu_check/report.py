"""One file with all that gpu-check has shown, for a user to send in."""

import io
import platform
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import distributions
from pathlib import Path
from typing import TextIO

import torch

from longctx import __version__
from longctx.display.units import format_bytes
from longctx.system.hardware import available_memory, describe

_PACKAGES = ("torch", "triton", "flash-attn", "fla-core", "lightning", "numpy")


def describe_machine(device: torch.device) -> str:
    versions = {package: each.version for package in _PACKAGES for each in distributions(name=package)}
    lines = [
        f"longctx {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{package} {versions.get(package, 'absent')}" for package in _PACKAGES),
        f"{describe(device)}, with {format_bytes(available_memory(device))} available",
    ]
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        lines.append(f"sm_{major}{minor}, {torch.cuda.device_count()} GPUs, CUDA {torch.version.cuda}")
    return "\n".join(lines)


@contextmanager
def reporting_to(path: Path) -> Iterator[None]:
    """Copy stdout and stderr to the file as they are written, so that a crash of the driver leaves a report too."""
    with (
        path.open("w", encoding="utf-8") as report,
        redirect_stdout(_Copied(sys.stdout, report)),
        redirect_stderr(_Copied(sys.stderr, report)),
    ):
        yield


class _Copied(io.TextIOBase):
    def __init__(self, stream: TextIO, report: TextIO) -> None:
        self._stream, self._report = stream, report

    def write(self, text: str) -> int:
        anonymous = text.replace(f"{Path.home()}/", "~/")
        self._report.write(re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", anonymous))
        self._report.flush()
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

"""A log that every evaluation can append a line of JSON to."""

import shlex
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from longctx.files import FileKind, append_line, check_kind

_LOG = FileKind("a log of evaluations", rb'\{"time": "[^"]*", "command": "longctx')


def check_log(path: str | None) -> None:
    """Fail before the work, not after it."""
    if path is not None:
        check_kind(Path(path).expanduser(), _LOG)
        Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
        Path(path).expanduser().open("a").close()


def append_metrics(path: Path, options: Mapping[str, Any], step: int | None, metrics: Mapping[str, Any]) -> None:
    """No command that evaluates takes a secret, so the command line and the options are safe to keep."""
    entry = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(["longctx", *sys.argv[1:]]),
        "options": options,
        "step": step,
        "metrics": metrics,
    }
    append_line(path.expanduser(), entry)

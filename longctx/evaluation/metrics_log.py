"""A log that every evaluation can append a line of JSON to."""

import json
import shlex
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO


def check_log(path: str | None) -> None:
    """Fail before the work, not after it."""
    if path is not None:
        _open(Path(path)).close()


def _open(path: Path) -> TextIO:
    path.expanduser().parent.mkdir(parents=True, exist_ok=True)
    return path.expanduser().open("a", encoding="utf-8")


def append_metrics(path: Path, options: Mapping[str, Any], step: int | None, metrics: Mapping[str, Any]) -> None:
    """No command that evaluates takes a secret, so the command line and the options are safe to keep."""
    entry = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(["longctx", *sys.argv[1:]]),
        "options": options,
        "step": step,
        "metrics": metrics,
    }
    with _open(path) as file:
        file.write(json.dumps(entry, default=str) + "\n")

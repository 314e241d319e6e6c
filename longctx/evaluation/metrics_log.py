"""A log that every evaluation can append a line of JSON to."""

import json
import shlex
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any


def append_metrics(path: Path, options: Mapping[str, Any], step: int | None, metrics: Mapping[str, Any]) -> None:
    """No command that evaluates takes a secret, so the command line and the options are safe to keep."""
    entry = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(["longctx", *sys.argv[1:]]),
        "options": options,
        "step": step,
        "metrics": metrics,
    }
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry, default=str) + "\n")

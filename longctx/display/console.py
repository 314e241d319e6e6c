"""The two consoles. Neither reads markup, so `[red]` in a path or a prompt is shown as typed."""

import logging
import os
import socket
import warnings
from typing import Any

from rich.console import Console


def is_rank_zero() -> bool:
    """Whether this process speaks for its job. Launchers say so before any library is loaded."""
    ranks = [os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")]
    return ranks[0] == "0" if "RANK" in os.environ else set(ranks) == {"0"}


stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            where = "" if is_rank_zero() else f" on {socket.gethostname()}"
            stderr.print(f"Warning{where}: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            stderr.print(record.getMessage(), soft_wrap=True)


def show_messages() -> None:
    """Send our log, and Python's warnings, to stderr as plain lines."""
    log = logging.getLogger("longctx")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO if is_rank_zero() else logging.ERROR)
    # A kernel may fail on one device or node alone, and that rank then slows all.
    logging.getLogger("longctx.kernels").setLevel(logging.NOTSET if is_rank_zero() else logging.WARNING)

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        log.warning("%s", message)

    warnings.showwarning = show_warning


def show_error(message: str) -> None:
    stderr.print(f"Error: {message}", style="red", soft_wrap=True)

"""What `chat` reads from the terminal or a pipe, and writes to it."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from longctx.display.console import stderr
from longctx.files import cache_root, make_private_folder

log = logging.getLogger(__name__)

# A document can make a model write the escape sequences that drive a terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def messages() -> Iterator[str]:
    """Yield each line of a pipe, or each message from the line editor, until the input ends."""
    read: Callable[[], str] = input
    if is_typed := sys.stdin.isatty():
        read = _line_editor()
        log.info("Type /help for the commands. Ctrl-C ends a reply, and Ctrl-D leaves.")
    elif isinstance(sys.stdin, io.TextIOWrapper):  # a strict decoder would lose all the lines in its buffer
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        try:
            yield read()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise


class ReplyPrinter:
    """The answer goes to stdout. Reasoning goes to stderr, dimmed, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def write_reasoning(self, text: str) -> None:
        self._is_reasoning |= bool(text)
        stderr.out(_CONTROLS.sub("", text), style="dim", end="")

    def write(self, text: str) -> None:
        if text and self._is_reasoning:
            stderr.out("\n")
            self._is_reasoning = False
        print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _line_editor() -> Callable[[], str]:
    """A terminal marks a paste, so the line ends in one send nothing."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(always_prefer_tty=True)  # stdout may go to a file
    return partial(PromptSession[str](history=_history(), key_bindings=keys, output=output).prompt, "> ")


class _FileHistory(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(string.encode(errors="replace").decode())  # the terminal may send what is not UTF-8


def _history() -> History:
    file = cache_root() / "chat" / "history"
    try:
        make_private_folder(file.parent)
        file.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return _FileHistory(file)

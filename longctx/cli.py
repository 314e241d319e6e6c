"""The `longctx` command. Each of its `commands` parses, composes, calls one function and shows the result."""

import io
import os
import sys
import warnings
from types import ModuleType
from typing import Annotated

import typer
from typer import Option

from longctx import __version__
from longctx.commands import bench, cache, chat, compress, convert, evaluate, generate, serve, shard, train
from longctx.commands.group import group
from longctx.display.console import show_error, show_messages
from longctx.errors import explain
from longctx.system.allocator import reuse_freed_memory
from longctx.system.threads import keep_to_cpu_quota, leave_busy_cores, spin_briefly_if_busy

app = group("Train, convert, evaluate and run long-context language models.")
app.add_typer(train.app)
app.add_typer(generate.app)
app.add_typer(chat.app)
app.add_typer(compress.app)
app.add_typer(serve.app)
app.add_typer(shard.app)
app.add_typer(evaluate.app, name="eval")
app.add_typer(convert.app, name="convert")
app.add_typer(bench.app, name="bench")
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"longctx {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    show_messages()
    reuse_freed_memory()
    keep_to_cpu_quota()
    if context.invoked_subcommand == "train":
        spin_briefly_if_busy()
    elif context.invoked_subcommand in ("generate", "chat", "serve", "eval"):
        leave_busy_cores()
    if sys.platform == "win32":
        warnings.warn("Windows refuses the calls that save a result safely. Run longctx in WSL 2.", stacklevel=1)


def main() -> None:
    try:
        _run()
    except SystemExit as stop:
        if ranks := _ranks():
            ranks.leave(stop.code or 0)
        raise


def _run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="longctx")
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if ranks := _ranks():
            ranks.fail(error)
        if (message := explain(error)) is None:
            raise
        show_error(message)
        sys.exit(2)


def _ranks() -> ModuleType | None:
    """The module, if a command has loaded it. Importing it here would import torch."""
    return sys.modules.get("longctx.sharding.ranks")

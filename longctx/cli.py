"""The `longctx` command. Each of its `commands` parses, composes, calls one function and shows the result."""

import io
import os
import sys
from typing import Annotated

import typer
from typer import Option

from longctx import __version__
from longctx.commands import bench, compress, convert, evaluate, generate, serve, shard, train
from longctx.commands.options import group
from longctx.display.console import show_error, show_messages
from longctx.errors import LongctxError
from longctx.system.allocator import reuse_freed_memory

app = group("Train, convert, evaluate and run long-context language models.")
app.add_typer(train.app)
app.add_typer(generate.app)
app.add_typer(compress.app)
app.add_typer(serve.app)
app.add_typer(shard.app)
app.add_typer(evaluate.app, name="eval")
app.add_typer(convert.app, name="convert")
app.add_typer(bench.app, name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"longctx {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    show_messages()
    reuse_freed_memory()


def main() -> None:
    try:
        _run()
    except SystemExit as stop:
        if ranks := sys.modules.get("longctx.sharding.ranks"):  # importing it here would import torch
            ranks.leave(stop.code or 0)
        raise


def _run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="longctx")
    except LongctxError as error:
        show_error(str(error))
        sys.exit(2)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno is None:
            raise
        show_error(f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Fix that, and run it again.")
        sys.exit(2)

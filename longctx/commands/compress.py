"""`longctx compress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longctx.commands.group import group
from longctx.commands.options import Device, Force, Overrides

app = group()


@app.command()
def compress(
    source: Annotated[str, Argument(help="A Llama-style model.")],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Text to calibrate on. Default: prose that the model writes.")
    ] = None,
    device: Device = "auto",
    force: Force = False,
) -> object:
    """Shrink a pretrained model's KV cache and prefill, within a budget for quality. Run again, it goes on.

    Example: longctx compress HuggingFaceTB/SmolLM2-135M-Instruct small compress.max_kl=0.03
    """
    from longctx.compression.compress import compress

    return compress(source, dest, data or [], overrides or [], device, force=force)

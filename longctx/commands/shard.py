"""`longctx shard` and `longctx merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longctx.commands.options import Force, Json, Model, Overrides, WorldSize, group
from longctx.display.results import show_result

app = group()


@app.command()
def shard(
    world_size: WorldSize,
    overrides: Overrides = None,
    checkpoint: Model = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to write. Default: shards-N.")] = None,
    layout: Annotated[str, Option(help="tensor (by heads and neurons), flat (any size) or flash-attn.")] = "tensor",
    force: Force = False,
    json: Json = False,
) -> None:
    """Write one file of weights for each rank.

    Example: longctx shard --world-size 4 --checkpoint openai-community/gpt2 --out gpt2-4
    """
    from longctx.conversion import shard

    show_result(shard(checkpoint, out, overrides or [], world_size, layout, force=force), as_json=json)


@app.command()
def merge(
    shards: Annotated[Path, Argument(help="A folder that `shard` wrote.")],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    force: Force = False,
    json: Json = False,
) -> None:
    """Join shards into a native checkpoint.

    Example: longctx merge gpt2-4 gpt2
    """
    from longctx.conversion import merge

    show_result(merge(shards, dest, force=force), as_json=json)

"""`longctx shard` and `longctx merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longctx.commands.group import group
from longctx.commands.options import Force, Model, Overrides, WorldSize

app = group()


@app.command()
def shard(
    world_size: WorldSize,
    overrides: Overrides = None,
    checkpoint: Model = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to write. Default: shards-N.")] = None,
    layout: Annotated[
        str | None,
        Option(
            help="tensor (by heads and neurons; the default, where the model allows it), flat (any size) or flash-attn."
        ),
    ] = None,
    force: Force = False,
) -> object:
    """Write one file of weights for each rank.

    Example: longctx shard --world-size 4 --checkpoint openai-community/gpt2 --out gpt2-4
    """
    from longctx.conversion import Target, shard

    return shard(checkpoint, Target(out or Path(f"shards-{world_size}"), overrides or [], force), world_size, layout)


@app.command()
def merge(
    shards: Annotated[Path, Argument(help="A folder that `shard` wrote.")],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    force: Force = False,
) -> object:
    """Join shards into a native checkpoint.

    Example: longctx merge gpt2-4 gpt2
    """
    from longctx.conversion import Target, merge

    return merge(shards, Target(dest, [], force))

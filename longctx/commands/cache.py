"""`longctx cache`."""

from typing import Annotated

from typer import Argument

from longctx.commands.group import group

app = group("See and delete what longctx keeps on disk.")


@app.command("list")
def list_kinds() -> object:
    """Show what longctx keeps on disk, where, and how much.

    Example: longctx cache list
    """
    from longctx.files.cache_folder import list_cache

    return list_cache()


@app.command()
def clear(
    kinds: Annotated[
        list[str] | None, Argument(help="As `cache list` names them. Default: all.", show_default=False)
    ] = None,
) -> object:
    """Delete it, between runs. What is needed is made again. Downloaded models stay.

    Example: longctx cache clear tokens
    """
    from longctx.files.cache_folder import clear_cache

    return clear_cache(kinds or ())

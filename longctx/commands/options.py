"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

Overrides = Annotated[list[str] | None, Argument(help="Presets and settings, as key=value.", show_default=False)]
Model = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A checkpoint, a run folder, or a Hugging Face id or folder. Default: the newest run."
    ),
]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings. Overrides win over it.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Force = Annotated[bool, Option("--force", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read spellings such as <|endoftext|> as special tokens.")
]
WorldSize = Annotated[int, Option(min=1, help="Split the model over this many ranks.")]


def group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

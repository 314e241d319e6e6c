"""`longctx convert`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longctx.commands.options import Force, Json, Overrides, group
from longctx.display.results import show_result
from longctx.errors import ConfigError

app = group("Convert checkpoints to and from the native format.")

Destination = Annotated[str | None, Argument(metavar="DEST", help="The folder to write. Default: named after SOURCE.")]


@app.command()
def hf_to_native(
    source: Annotated[str | None, Argument(metavar="SOURCE", help="A Hugging Face id or folder.")] = None,
    dest: Destination = None,
    overrides: Overrides = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    cache_dir: Annotated[Path | None, Option(help="Where downloads are kept.")] = None,
    token: Annotated[str | None, Option(help="An access token. It is never stored. Default: HF_TOKEN.")] = None,
    mlp_routers: Annotated[Path | None, Option(metavar="DIR", help="Polar Sparsity's mlp_router_*.pt files.")] = None,
    attn_routers: Annotated[Path | None, Option(metavar="DIR", help="Its attn_router_*.pt files.")] = None,
    topk: Annotated[Path | None, Option(metavar="DIR", help="Its CSV files of each layer's k.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Import a GPT-2, OPT or Llama-style model, with its tokenizer.

    Example: longctx convert hf-to-native HuggingFaceTB/SmolLM2-135M smollm2
    """
    if source is None:
        raise ConfigError(
            "Name the model to import, by its Hugging Face id or its folder, and if you like the folder to write.\n"
            "For example: longctx convert hf-to-native openai-community/gpt2 gpt2"
        )
    from longctx.checkpoints.polar_routers import RouterFolders
    from longctx.conversion import hf_to_native
    from longctx.files.hub import Hub

    hub, routers = Hub(cache_dir, revision, token), RouterFolders(mlp_routers, attn_routers, topk)
    show_result(hf_to_native(source, *_destination(dest, overrides), hub, routers, force=force), as_json=json)


@app.command()
def run_to_native(
    source: Annotated[Path, Argument(help="A run folder, or one of its checkpoints.")],
    dest: Destination = None,
    overrides: Overrides = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Make a run's model a checkpoint that stands alone: with its adapter merged, and no optimizer.

    Example: longctx convert run-to-native runs/first my-model
    """
    from longctx.conversion import run_to_native

    show_result(run_to_native(source, *_destination(dest, overrides), force=force), as_json=json)


@app.command()
def native_to_hf(
    source: Annotated[str, Argument(help="A checkpoint or a run folder.")],
    dest: Destination = None,
    overrides: Overrides = None,
    tokenizer: Annotated[bool, Option(help="Export the tokenizer too.")] = True,
    force: Force = False,
    json: Json = False,
) -> None:
    """Export a folder that transformers' from_pretrained loads.

    Example: longctx convert native-to-hf smollm2 exported
    """
    from longctx.conversion import native_to_hf

    show_result(
        native_to_hf(source, *_destination(dest, overrides), with_tokenizer=tokenizer, force=force), as_json=json
    )


@app.command()
def yoco_to_native(
    source: Annotated[Path, Argument(help="A folder with params.json and checkpoint.pth.")],
    dest: Destination = None,
    overrides: Overrides = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="The weights, if not SOURCE/checkpoint.pth.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="The tokenizer to store with the model.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Import a checkpoint of the YOCO authors' code.

    Example: longctx convert yoco-to-native YOCO-3B yoco-3b --tokenizer cl100k_base
    """
    from longctx.conversion import yoco_to_native

    show_result(yoco_to_native(source, *_destination(dest, overrides), weights, tokenizer, force=force), as_json=json)


@app.command()
def quantize(
    source: Annotated[str, Argument(help="Any model.")],
    dest: Destination = None,
    overrides: Overrides = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Store a model's weights in 8 or 4 bits, so that it loads at once.

    Example: longctx convert quantize HuggingFaceTB/SmolLM2-135M smollm2-int8 model.quantization=int8
    """
    from longctx.conversion import quantize

    show_result(quantize(source, *_destination(dest, overrides), force=force), as_json=json)


def _destination(dest: str | None, overrides: list[str] | None) -> tuple[Path | None, list[str]]:
    """DEST may be left out, and the first override then stands in its place."""
    if dest is not None and re.match(r"\+*[\w.]+=", dest):
        return None, [dest, *(overrides or [])]
    return None if dest is None else Path(dest), overrides or []

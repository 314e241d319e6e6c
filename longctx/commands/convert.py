"""`longctx convert`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from longctx.commands.group import group
from longctx.commands.options import Force, Overrides
from longctx.errors import ConfigError

if TYPE_CHECKING:
    from longctx.conversion import Target

app = group("Convert checkpoints to and from the native format.")


@dataclass(frozen=True)
class Output:
    dest: Annotated[str | None, Argument(metavar="DEST", help="The new folder. Default: named after SOURCE.")] = None
    overrides: Overrides = None
    force: Force = False

    @property
    def target(self) -> "Target":
        """DEST may be left out, and the first override then stands in its place."""
        from longctx.config.overrides import is_override
        from longctx.conversion import Target

        if self.dest is not None and is_override(self.dest):
            return Target(None, [self.dest, *(self.overrides or [])], self.force)
        return Target(None if self.dest is None else Path(self.dest), self.overrides or [], self.force)


@app.command()
def hf_to_native(
    source: Annotated[str | None, Argument(metavar="SOURCE", help="A Hugging Face id or folder.")] = None,
    *,
    output: Output,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    cache_dir: Annotated[Path | None, Option(help="Where downloads are kept.")] = None,
    token: Annotated[str | None, Option(help="An access token. It is never stored. Default: HF_TOKEN.")] = None,
    mlp_routers: Annotated[Path | None, Option(metavar="DIR", help="Polar Sparsity's mlp_router_*.pt files.")] = None,
    attn_routers: Annotated[Path | None, Option(metavar="DIR", help="Its attn_router_*.pt files.")] = None,
    topk: Annotated[Path | None, Option(metavar="DIR", help="Its CSV files of each layer's k.")] = None,
) -> object:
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
    return hf_to_native(source, output.target, hub, routers)


@app.command()
def run_to_native(
    source: Annotated[Path, Argument(help="A run folder, or one of its checkpoints.")], output: Output
) -> object:
    """Make a run's model a checkpoint that stands alone: with its adapter merged, and no optimizer.

    Example: longctx convert run-to-native runs/first my-model
    """
    from longctx.conversion import run_to_native

    return run_to_native(source, output.target)


@app.command()
def native_to_hf(
    source: Annotated[str, Argument(help="A checkpoint or a run folder.")],
    output: Output,
    tokenizer: Annotated[bool, Option(help="Export the tokenizer too.")] = True,
) -> object:
    """Export a folder that transformers' from_pretrained loads.

    Example: longctx convert native-to-hf smollm2 exported
    """
    from longctx.conversion import native_to_hf

    return native_to_hf(source, output.target, with_tokenizer=tokenizer)


@app.command()
def yoco_to_native(
    source: Annotated[Path, Argument(help="A folder with params.json and checkpoint.pth.")],
    output: Output,
    weights: Annotated[Path | None, Option(metavar="FILE", help="The weights, if not SOURCE/checkpoint.pth.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="The tokenizer to store with the model.")
    ] = None,
) -> object:
    """Import a checkpoint of the YOCO authors' code.

    Example: longctx convert yoco-to-native YOCO-3B yoco-3b --tokenizer cl100k_base
    """
    from longctx.conversion import yoco_to_native

    return yoco_to_native(source, output.target, weights, tokenizer)


@app.command()
def quantize(source: Annotated[str, Argument(help="Any model.")], output: Output) -> object:
    """Store a model's weights in 8 or 4 bits, so that it loads at once.

    Example: longctx convert quantize HuggingFaceTB/SmolLM2-135M smollm2-int8 model.quantization=int8
    """
    from longctx.conversion import quantize

    return quantize(source, output.target)

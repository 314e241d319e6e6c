"""`longctx generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from longctx.commands.options import Device, Json, Model, Overrides, ParseSpecial, WorldSize
from longctx.display.console import is_first_rank
from longctx.display.results import show_result
from longctx.errors import ConfigError

app = typer.Typer()


@app.command()
def generate(
    overrides: Overrides = None,
    checkpoint: Model = None,
    prompt: Annotated[str | None, Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file with the text to continue.")] = None,
    max_new_tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 64,
    temperature: Annotated[float | None, Option(help="Sample at this temperature. Default: greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that reach this mass.")] = None,
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this string. Repeat it for several.")] = None,
    stop_id: Annotated[list[int] | None, Option(help="Stop at this token. Repeat it for several.")] = None,
    stop_at_eos: Annotated[bool, Option(help="Stop at the model's end-of-text token.")] = True,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, by the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message. Implies --chat.")] = None,
    parse_special: ParseSpecial = False,
    device: Device = "auto",
    world_size: WorldSize = 1,
    json: Json = False,
) -> None:
    """Continue a text. Only the continuation goes to stdout, as it is made.

    Example: longctx generate --checkpoint openai-community/gpt2 --prompt "Once upon a time" --top-p 0.9 --seed 1
    """
    if (prompt is None) == (prompt_file is None):
        raise ConfigError("Give the text to continue, with either --prompt TEXT or --prompt-file PATH.")
    from longctx.files import read_text
    from longctx.generation import Request, generate
    from longctx.models.sampling import Sampling

    sampling = Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed})
    text = read_text(prompt_file) if prompt_file else prompt or ""
    request = Request(
        text, max_new_tokens, sampling, stop or (), stop_id or (), stop_at_eos, chat, system, parse_special, world_size
    )
    result = generate(
        checkpoint, overrides or [], request, device, lambda part: json or print(part, end="", flush=True)
    )
    if json:
        show_result(result, as_json=True)
    elif sys.stdout.isatty() and is_first_rank():
        print()

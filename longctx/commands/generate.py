"""`longctx generate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.commands import options
from longctx.commands.group import group
from longctx.commands.options import EngineOptions, Force, Json, Model, Overrides
from longctx.display.console import is_rank_zero
from longctx.display.results import show_result
from longctx.errors import ConfigError

app = group()


@app.command()
def generate(
    overrides: Overrides = None,
    checkpoint: Model = None,
    prompt: Annotated[list[str] | None, Option(help="The text to continue. Repeat it for several.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A file with the text to continue. Each --prompt follows it.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=0, help="The most tokens to add. Default: the model's setting, or 64.")
    ] = None,
    do_sample: options.DoSample = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.SamplingSeed = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this string. Repeat it for several.")] = None,
    stop_id: Annotated[list[int] | None, Option(help="Stop at this token. Repeat it for several.")] = None,
    stop_at_eos: Annotated[bool, Option(help="Stop at the model's end-of-text token.")] = True,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, by the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message. Implies --chat.")] = None,
    chat_template: options.ChatTemplate = "hf",
    parse_special: options.ParseSpecial = False,
    save_cache: Annotated[Path | None, Option(metavar="FILE", help="Save what the model makes of the prompt.")] = None,
    cache: Annotated[
        Path | None, Option(metavar="FILE", help="The prompt follows the text of this saved cache.")
    ] = None,
    force: Force = False,
    *,
    engine: EngineOptions,
    json: Json = False,
) -> None:
    """Continue a text. Only the continuation goes to stdout, as it is made.

    Example: longctx generate --checkpoint openai-community/gpt2 --prompt "Once upon a time" --top-p 0.9 --seed 1
    """
    if not prompt and prompt_file is None and cache is None:
        raise ConfigError("Give the text to continue, with --prompt TEXT or --prompt-file PATH.")
    from longctx.config.schema import DataConfig
    from longctx.files import read_text
    from longctx.inference.generate import Generations, Request, generate
    from longctx.runtime.sampling import Sampling

    sampling = Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed})
    document, prompts = read_text(prompt_file) if prompt_file else "", prompt or [""]
    if save_cache is not None and prompt_file is None:
        if len(prompts) > 1:
            raise ConfigError("--save-cache keeps one text. Give it as --prompt-file, and the prompts will follow it.")
        document, prompts = prompts[0], [""]
    request = Request(
        document,
        prompts,
        max_new_tokens,
        sampling,
        do_sample=do_sample,
        stop=stop or (),
        stop_ids=stop_id or (),
        stop_at_eos=stop_at_eos,
        chat=chat or system is not None or chat_template != "hf",
        system=system,
        chat_template=DataConfig.parse({"chat_template": chat_template}).chat_template,
        parse_special=parse_special,
        cache=cache,
        save_cache=save_cache,
        force=force,
    )
    results = generate(
        checkpoint, overrides or [], request, engine.config(), lambda part: json or print(part, end="", flush=True)
    )
    if json:
        show_result(results[0] if len(results) == 1 else Generations(results), as_json=True)
    elif sys.stdout.isatty() and is_rank_zero():
        print()

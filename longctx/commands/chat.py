"""`longctx chat`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.commands import options
from longctx.commands.group import group
from longctx.commands.options import ModelAndOverrides, split_model
from longctx.commands.serve import CacheDir, CacheDisk, CacheMemory, MaxContext, service_config
from longctx.config.serving import CACHE_DISK, CACHE_MEMORY

app = group()


@app.command()
def chat(
    overrides: ModelAndOverrides = None,
    checkpoint: options.Model = None,
    file: Annotated[
        list[Path] | None, Option(metavar="PATH...", help="Text, PDF or HTML files, folders or globs to talk about.")
    ] = None,
    search: Annotated[
        bool | None,
        Option(
            "--search/--read-all",
            help="Answer from the passages that a search finds, or from all the text. Default: all, if it fits.",
        ),
    ] = None,
    think: Annotated[
        bool | None, Option(help="Let the model think before it answers. Default: as it is made to.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens of a reply. Default: as many as fit.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Sample at this temperature. 0 is greedy. Default: the model's, or 0.7.")
    ] = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.SamplingSeed = None,
    cache_dir: CacheDir = None,
    cache_memory: CacheMemory = CACHE_MEMORY,
    cache_disk: CacheDisk = CACHE_DISK,
    max_context: MaxContext = None,
    chat_template: options.ChatTemplate = "hf",
    parse_special: options.ParseSpecial = False,
    device: options.Device = "auto",
    fast: options.Fast = True,
) -> None:
    """Talk to a model, about files if you name some. Ctrl-C ends a reply and keeps the conversation.

    Example: longctx chat ibm-granite/granite-4.0-350m --file report.pdf --cache-dir prefixes
    """
    arguments, more_files = _split_files(overrides or [], checkpoint) if file else (overrides or [], [])
    checkpoint, overrides = split_model(arguments, checkpoint)
    from longctx.runtime.sampling import Sampling
    from longctx.serving.chat import ChatConfig, chat

    settings = service_config(
        cache_memory,
        cache_disk,
        cache_dir=cache_dir,
        max_context=max_context,
        chat_template=chat_template,
        parse_special=parse_special,
        device=device,
        fast=fast,
    )
    sampling = Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed})
    config = ChatConfig([*(file or ()), *more_files], system, max_new_tokens, sampling, search, think)
    chat(checkpoint, overrides, settings, config)


def _split_files(arguments: list[str], checkpoint: str | None) -> tuple[list[str], list[Path]]:
    """Of `--file *.md`, the parser gives all but the first as arguments. MODEL is the first that is not a file."""
    from longctx.config.overrides import is_override

    paths = [each for each in arguments if Path(each).is_file() or not is_override(each)]
    if checkpoint is None and (model := next((each for each in paths if not Path(each).is_file()), None)):
        paths.remove(model)
    return [each for each in arguments if each not in paths], list(map(Path, paths))

"""The `longctx` command: parse, compose, call one function, show the result.

Commands import what they need when they run, so that `--help` does not wait for torch.
"""

import io
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from longctx import __version__
from longctx.allocator import reuse_freed_memory
from longctx.display.console import is_first_rank, show_error, show_messages
from longctx.display.results import show_result
from longctx.errors import ConfigError, LongctxError

if TYPE_CHECKING:
    from longctx.config.schema import Experiment


def _group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


app = _group("Train, convert, evaluate and run long-context language models.")
eval_app = _group("Measure a model's quality.")
convert_app = _group("Convert checkpoints to and from the native format.")
bench_app = _group("Time longctx beside transformers and the machine's limit.")
app.add_typer(eval_app, name="eval")
app.add_typer(convert_app, name="convert")
app.add_typer(bench_app, name="bench")

Overrides = Annotated[list[str] | None, Argument(help="Presets and settings, as key=value.", show_default=False)]
Model = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A checkpoint, a run folder, or a Hugging Face id or folder. Default: the newest run."
    ),
]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings. Overrides win over it.")]
Destination = Annotated[str | None, Argument(metavar="DEST", help="The folder to write. Default: named after SOURCE.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Force = Annotated[bool, Option("--force", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read spellings such as <|endoftext|> as special tokens.")
]
WorldSize = Annotated[int, Option(min=1, help="Split the model over this many ranks.")]
Lengths = Annotated[list[int] | None, Option("--length", min=1, help="Tokens in a sequence. Repeat it for several.")]
Batches = Annotated[list[int] | None, Option("--batch-size", min=1, help="Sequences at once. Repeat it for several.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs of each side. The median counts.")]
Peer = Annotated[bool, Option(help="Time transformers too.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"longctx {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    show_messages()
    reuse_freed_memory()


@app.command()
def train(
    overrides: Overrides = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Go on with this run.")] = None,
    config: ConfigFile = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a model. With no argument: a small YOCO, on Python's own library.

    Example: longctx train model=gpt2_tiny data.path=books/ trainer.max_steps=1000
    """
    if resume is not None and (config is not None or force):
        raise ConfigError("--resume goes on with the run's own config.yaml. Drop --config and --force.")
    experiment = None if resume else _compose(overrides, config)
    from longctx.training import train as training

    result = (
        training.train(experiment, force=force) if experiment else training.resume(Path(str(resume)), overrides or [])
    )
    show_result(result, as_json=json)
    if result.stopped_by_signal and is_first_rank():  # the launcher would take the others' status for a crash
        raise typer.Exit(128 + result.stopped_by_signal)


@app.command()
def prepare(overrides: Overrides = None, config: ConfigFile = None, json: Json = False) -> None:
    """Fill the token cache ahead of a large run.

    Example: longctx prepare data.path='corpus/*.jsonl.gz' tokenizer=gpt2
    """
    experiment = _compose(overrides, config)
    from longctx.training.prepare import prepare

    show_result(prepare(experiment), as_json=json)


@app.command()
def plan(
    overrides: Overrides = None,
    checkpoint: Model = None,
    context: Annotated[int | None, Option(min=1, help="Tokens in the cache. Default: data.seq_len.")] = None,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Find the smallest layout for devices of this size, such as 80GB.")
    ] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Work out parameters, FLOPs, training memory and cache size, allocating nothing.

    Example: longctx plan model=yoco_3b --context 1000000
    """
    from longctx.planning.report import plan

    show_result(plan(overrides or [], checkpoint, context, config, device_memory), as_json=json)


@app.command()
def init(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    overrides: Overrides = None,
    config: ConfigFile = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write an untrained checkpoint of a preset.

    Example: longctx init --out untrained model=yoco_bench
    """
    experiment = _compose(overrides, config)
    from longctx.training.prepare import initialize

    show_result(initialize(experiment, out, force=force), as_json=json)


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


@eval_app.command()
def perplexity(
    overrides: Overrides = None,
    checkpoint: Model = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="A file, folder or glob. Default: the run's validation text.")
    ] = None,
    window: Annotated[int | None, Option(help="Tokens read at once. Default: the trained length, up to 8,192.")] = None,
    stride: Annotated[int | None, Option(help="Tokens from one window to the next. Default: the window.")] = None,
    max_tokens: Annotated[int | None, Option(help="Read only this many tokens of the data.")] = None,
    average: Annotated[str, Option(help="token, or document to weigh every document alike.")] = "token",
    add_bos: Annotated[
        bool, Option("--add-bos", help="Start each document with BOS, to score its first token too.")
    ] = False,
    text_field: Annotated[str | None, Option(help="The field of a JSON record that holds its text.")] = None,
    batch_size: Annotated[int | None, Option(help="Windows at once. Default: about 2,048 tokens' worth.")] = None,
    parse_special: ParseSpecial = False,
    device: Device = "auto",
    world_size: WorldSize = 1,
    devices: Annotated[int, Option(min=1, help="Split the text over this many ranks, each with the whole model.")] = 1,
    json: Json = False,
) -> None:
    """Score a text: perplexity and bits per byte.

    Example: longctx eval perplexity --checkpoint openai-community/gpt2 --data book.txt --window 1024 --stride 512
    """
    from longctx.evaluation.perplexity import Protocol, evaluate

    windows = {"window": window, "stride": stride, "max_tokens": max_tokens, "batch_size": batch_size}
    reading = {"average": average, "add_bos": add_bos, "parse_special": parse_special, "text_field": text_field}
    show_result(
        evaluate(
            checkpoint, overrides or [], data or [], Protocol.parse(windows | reading), device, world_size, devices
        ),
        as_json=json,
    )


@convert_app.command()
def hf_to_native(
    source: Annotated[str, Argument(help="A Hugging Face id or folder.")],
    dest: Destination = None,
    overrides: Overrides = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    cache_dir: Annotated[Path | None, Option(help="Where downloads are kept.")] = None,
    token: Annotated[str | None, Option(help="An access token. It is never stored. Default: HF_TOKEN.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Import a GPT-2, OPT, Llama, Mistral or Qwen2 model, with its tokenizer.

    Example: longctx convert hf-to-native HuggingFaceTB/SmolLM2-135M smollm2
    """
    from longctx.conversion import hf_to_native
    from longctx.data.hub import Hub

    show_result(
        hf_to_native(source, *_destination(dest, overrides), Hub(cache_dir, revision, token), force=force), as_json=json
    )


@convert_app.command()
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


@convert_app.command()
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


def _add_benchmark(work: str, description: str, example: str) -> None:
    @bench_app.command(work, help=f"{description}\n\nExample: longctx bench {work} {example}")
    def benchmark(
        overrides: Overrides = None,
        checkpoint: Annotated[
            str | None, Option(metavar="MODEL", help="Default: yoco_bench, with random weights.")
        ] = None,
        length: Lengths = None,
        batch_size: Batches = None,
        repeats: Repeats = 3,
        peer: Peer = True,
        device: Device = "auto",
        json: Json = False,
    ) -> None:
        from longctx.bench.compare import compare

        options: dict[str, Any] = {"lengths": length, "batch_sizes": batch_size, "repeats": repeats, "peer": peer}
        show_result(compare(work, checkpoint, overrides or [], device=device, **options), as_json=json)


_add_benchmark("train", "Time a training step, and measure its memory.", "--length 2048")
_add_benchmark("prefill", "Time reading a prompt.", "--length 32768")
_add_benchmark("decode", "Time decoding after a prompt.", "--checkpoint HuggingFaceTB/SmolLM2-135M")


def _compose(overrides: list[str] | None, file: Path | None) -> "Experiment":
    from longctx.config.compose import compose
    from longctx.config.overrides import parse_overrides

    return compose(parse_overrides(overrides or []), file)


def _destination(dest: str | None, overrides: list[str] | None) -> tuple[Path | None, list[str]]:
    """DEST may be left out, and the first override then stands in its place."""
    if dest is not None and re.match(r"\+*[\w.]+=", dest):
        return None, [dest, *(overrides or [])]
    return None if dest is None else Path(dest), overrides or []


def main() -> None:
    try:
        _run()
    except SystemExit as stop:
        if ranks := sys.modules.get("longctx.sharding.ranks"):  # importing it here would import torch
            ranks.leave(stop.code or 0)
        raise


def _run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="longctx")
    except LongctxError as error:
        show_error(str(error))
        sys.exit(2)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno is None:
            raise
        show_error(f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Mend that, and run it again.")
        sys.exit(2)

"""`longctx eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.commands import options
from longctx.commands.group import group
from longctx.commands.options import ChatTemplate, Device, EngineOptions, Force, Model, Overrides, WorldSize

app = group("Measure a model's quality.")

Data = Annotated[
    list[str] | None, Option(metavar="PATH", help="A file, folder or glob. Default: the run's validation text.")
]
Models = Annotated[
    list[str] | None, Option(metavar="MODEL", help="Repeat it to compare several. Default: the newest run.")
]
Versus = Annotated[
    list[str] | None,
    Option(metavar="OVERRIDES", help="Score the same samples with these settings too. Repeat it for several."),
]
Window = Annotated[int | None, Option(help="Tokens read at once. Default: the trained length, up to 8,192.")]
Devices = Annotated[int, Option(min=1, help="Split the data over this many ranks, each with the whole model.")]
LogPath = Annotated[str | None, Option(metavar="FILE", help="Append the time, the command and the result to this log.")]
TextField = Annotated[str | None, Option(help="The field of a JSON record that holds its text.")]


@app.command()
def perplexity(
    overrides: Overrides = None,
    checkpoint: Models = None,
    data: Data = None,
    window: Window = None,
    stride: Annotated[int | None, Option(help="Tokens from one window to the next. Default: the window.")] = None,
    max_tokens: Annotated[int | None, Option(help="Read only this many tokens of the data.")] = None,
    average: Annotated[str, Option(help="token, or document to weigh every document alike.")] = "token",
    add_bos: Annotated[
        bool, Option("--add-bos", help="Start each document with BOS, to score its first token too.")
    ] = False,
    text_field: TextField = None,
    batch_size: Annotated[int | None, Option(help="Windows at once. Default: about 2,048 tokens' worth.")] = None,
    parse_special: options.ParseSpecial = False,
    *,
    engine: EngineOptions,
    devices: Devices = 1,
    data_root: options.DataRoot = None,
    log_path: LogPath = None,
    by_position: Annotated[
        bool, Option("--by-position", help="Give the loss by the amount of context, and plot it.")
    ] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="That plot. Default: perplexity.png.")] = None,
    force: Force = False,
) -> object:
    """Score a text: perplexity and bits per byte.

    Example: longctx eval perplexity --checkpoint openai-community/gpt2 --data book.txt --window 1024 --stride 512
    """
    from longctx.config.schema import under_root
    from longctx.evaluation.comparison import Outputs, compare
    from longctx.evaluation.perplexity import PerplexityConfig

    windows = {"window": window, "stride": stride, "max_tokens": max_tokens, "batch_size": batch_size}
    reading = {"average": average, "add_bos": add_bos, "parse_special": parse_special, "text_field": text_field}
    paths, protocol = under_root(data or [], data_root), PerplexityConfig.parse(windows | reading)
    outputs = Outputs(by_position, plot, log_path, force)
    return compare(checkpoint or [None], overrides or [], paths, protocol, engine.config(devices), outputs)


@app.command()
def generation(
    overrides: Overrides = None,
    checkpoint: Models = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Records: a file, folder or glob. Default: the run's held-out ones."),
    ] = None,
    method: Annotated[
        str, Option(help="generation, or perplexity to score the given replies and texts.")
    ] = "generation",
    metric: Annotated[
        list[str] | None, Option(help="rouge, f1 or none. Repeat it for several. Default: rouge and f1.")
    ] = None,
    result_dir: Annotated[Path | None, Option(metavar="DIR", help="Save the predictions in this folder.")] = None,
    max_samples: Annotated[int | None, Option(help="Read only the first records.")] = None,
    min_length: Annotated[int, Option(help="Drop a record, or a prompt, of fewer tokens.")] = 0,
    max_length: Annotated[int | None, Option(help="Likewise, of more. Default: the trained length.")] = None,
    batch_size: Annotated[int | None, Option(help="Records at once. Default: 1.")] = None,
    chat_template: ChatTemplate = "hf",
    max_new_tokens: Annotated[int | None, Option(help="Default: the model's setting, or 64.")] = None,
    do_sample: options.DoSample = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Of sampling.")] = 0,
    *,
    engine: EngineOptions,
    devices: Devices = 1,
    data_root: options.DataRoot = None,
    log_path: LogPath = None,
    force: Force = False,
) -> object:
    """Have a model answer questions, and score its replies: ROUGE and word F1.

    Example: longctx eval generation --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --data qa.jsonl --result-dir out
    """
    from longctx.config.schema import DataConfig, EvalConfig
    from longctx.evaluation.generation import Evaluation, run_each

    limits = {"max_samples": max_samples, "min_length": min_length, "max_length": max_length, "batch_size": batch_size}
    decoding = {"max_new_tokens": max_new_tokens, "do_sample": do_sample, "temperature": temperature, "top_p": top_p}
    metrics = {"metrics": [name for name in metric if name != "none"]} if metric else {}
    settings = EvalConfig.parse({"method": method, "log_path": log_path, **limits, **decoding, **metrics})
    records = DataConfig.parse({"root": data_root, "val_path": data or None, "chat_template": chat_template})
    names: Sequence[str | None] = checkpoint or [None]
    where = engine.config(devices)
    models = [where.select(model, overrides or []) for model in names]
    evaluations = [Evaluation(model, records, settings, where, seed, result_dir, force) for model in models]
    return run_each(evaluations, ("--min-length", "--max-length"))


@app.command()
def sparsity(
    overrides: Overrides = None,
    checkpoint: Model = None,
    data: Data = None,
    window: Window = None,
    max_tokens: Annotated[int, Option(help="Score this many tokens at each density.")] = 8192,
    text_field: TextField = None,
    vary: Annotated[str | None, Option(help="heads, neurons or both. Default: heads, if they are routed.")] = None,
    density: Annotated[list[float] | None, Option(help="Repeat it for several. Default: 1, 0.75, 0.5, 0.25.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Sequences decoded at once, for the speed.")] = 1,
    plot: Annotated[Path | None, Option(metavar="FILE", help="The picture to write. Default: sparsity.png.")] = None,
    device: Device = "auto",
    fast: options.Fast = False,
    force: Force = False,
) -> object:
    """Sweep a sparse model's density, and plot perplexity against decoding speed.

    Example: longctx eval sparsity --checkpoint routed --data book.txt --density 0.75 --density 0.5
    """
    from longctx.evaluation.perplexity import PerplexityConfig
    from longctx.evaluation.sparsity import sweep
    from longctx.tasks.selection import select

    protocol = PerplexityConfig.parse({"window": window, "max_tokens": max_tokens, "text_field": text_field})
    return sweep(
        select(checkpoint, overrides or [], fast=fast, device=device),
        data or [],
        protocol,
        vary=vary,
        densities=density,
        batch_size=batch_size,
        plot=plot,
        device=device,
        force=force,
    )


@app.command()
def eviction(
    overrides: Overrides = None,
    checkpoint: Model = None,
    methods: Annotated[
        list[str] | None, Option("--method", metavar="PATH", help="One of your own, by import path. Repeat it.")
    ] = None,
    keep: Annotated[
        list[float] | None, Option(help="The share of the tokens to keep. Repeat it. Default: 0.125, 0.25, 0.5.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="The text to read. Default: prose that the model writes.")
    ] = None,
    length: Annotated[
        int | None, Option(min=256, help="Tokens in a sample. Default: the trained length, up to 4,096.")
    ] = None,
    samples: Annotated[int, Option(min=1, help="Each has up to 16 planted codes.")] = 3,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Of the samples.")] = 0,
    plot: Annotated[Path | None, Option(metavar="FILE", help="The picture to write. Default: eviction.png.")] = None,
    device: Device = "auto",
    fast: options.Fast = False,
    force: Force = False,
) -> object:
    """Compare ways to evict from the KV cache, and plot their quality against its bytes.

    Example: longctx eval eviction --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --method mine.SmallKeys --fast
    """
    from longctx.compression.comparison import compare_methods
    from longctx.compression.settings import CompressSettings
    from longctx.tasks.selection import select

    settings = CompressSettings.parse({"length": length, "samples": samples, "seed": seed})
    # With all kept, the other settings of eviction need no method.
    chosen = select(checkpoint, ["model.eviction.keep=1", *(overrides or [])], fast=fast, device=device)
    return compare_methods(
        chosen, methods or [], keep or [], data or [], settings, plot=plot, device=device, force=force
    )


@app.command()
def needle(
    overrides: Overrides = None,
    checkpoint: Model = None,
    versus: Versus = None,
    length: Annotated[
        list[int] | None, Option(help="Tokens in a prompt. Repeat it for several. Default: up to the trained length.")
    ] = None,
    depth: Annotated[
        list[float] | None, Option(help="The share of the text before the needle. Repeat it. Default: 0, 0.1, ... 1.")
    ] = None,
    trials: Annotated[
        int | None, Option(help="At each length and depth. Default: 10, or 5 with several needles.")
    ] = None,
    needles: Annotated[int, Option(help="Hide this many numbers, and ask for one.")] = 1,
    questions: Annotated[
        int | None, Option(help="Ask for this many of them, at even depths, from one reading of each prompt.")
    ] = None,
    passkey: Annotated[bool, Option("--passkey", help="Hide a pass key among a few repeated sentences.")] = False,
    haystack: Annotated[
        list[str] | None, Option(metavar="PATH", help="The text to hide them in. Default: Python's help topics.")
    ] = None,
    remove_needle: Annotated[bool, Option("--remove-needle", help="A control: leave out the one asked for.")] = False,
    chat: Annotated[bool | None, Option(help="Ask through the chat template. Default: if there is one.")] = None,
    chat_template: ChatTemplate = "hf",
    threshold: Annotated[float, Option(help="The accuracy that the effective length must hold.")] = 0.9,
    seed: Annotated[int, Option(help="Of the numbers and the text.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the trials and the heat map. Default: in needle/.")
    ] = None,
    device: Device = "auto",
    fast: options.Fast = False,
    world_size: WorldSize = 1,
    force: Force = False,
) -> object:
    """Test retrieval by length and depth. Run again, the command goes on where it stopped.

    Example: longctx eval needle --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --length 512 --length 2048 --trials 1
    """
    from longctx.evaluation.needle import NeedleGrid, NeedleTask, needle_test
    from longctx.evaluation.variants import variants_of

    hiding = {"needles": needles, "questions": questions, "passkey": passkey, "remove_needle": remove_needle}
    task = NeedleTask.parse(hiding | {"chat": chat, "chat_template": chat_template, "seed": seed})
    grid = NeedleGrid.parse({"lengths": length, "depths": depth, "trials": trials, "threshold": threshold})
    chosen = variants_of([checkpoint], overrides or [], versus or [], fast=fast, device=device, world_size=world_size)
    return needle_test(chosen, haystack or [], task, grid, out=out, device=device, world_size=world_size, force=force)


@app.command()
def ruler(
    overrides: Overrides = None,
    checkpoint: Models = None,
    versus: Versus = None,
    length: Annotated[
        list[int] | None,
        Option(help="Tokens in a prompt and its reply. Repeat it. Default: 4,096, doubling to the trained length."),
    ] = None,
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it for several. Default: all whose data is given.")
    ] = None,
    samples: Annotated[int, Option(help="For each task and length.")] = 20,
    questions: Annotated[
        int, Option(help="Ask up to this many about each haystack, from one reading, where the task has several.")
    ] = 1,
    haystack: Annotated[
        list[str] | None, Option(metavar="PATH", help="The prose to hide needles in. Default: Python's help topics.")
    ] = None,
    squad: Annotated[Path | None, Option(metavar="FILE", help="SQuAD's dev-v2.0.json, for qa_1.")] = None,
    hotpotqa: Annotated[Path | None, Option(metavar="FILE", help="hotpot_dev_distractor_v1.json, for qa_2.")] = None,
    remove_haystack: Annotated[bool, Option("--remove-haystack", help="A control: ask without the text.")] = False,
    chat: Annotated[bool | None, Option(help="Ask through the chat template. Default: if there is one.")] = None,
    chat_template: ChatTemplate = "hf",
    threshold: Annotated[
        float | None, Option(help="Give the effective length: the longest whose total, out of 100, exceeds this.")
    ] = None,
    seed: Annotated[int, Option(help="Of the samples.")] = 0,
    out: Annotated[Path, Option(metavar="DIR", help="For each model's replies, the table and the plot.")] = Path(
        "ruler"
    ),
    device: Device = "auto",
    fast: options.Fast = False,
    world_size: WorldSize = 1,
    force: Force = False,
) -> object:
    """Score RULER's 13 tasks by length. Run again, the command goes on where it stopped.

    Example: longctx eval ruler --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --length 1024 --task vt --samples 2
    """
    from longctx.evaluation.ruler import RulerGrid, RulerSettings, run_ruler
    from longctx.evaluation.variants import variants_of

    asking = {"remove_haystack": remove_haystack, "chat": chat, "chat_template": chat_template, "seed": seed}
    return run_ruler(
        variants_of(
            checkpoint or [None], overrides or [], versus or [], fast=fast, device=device, world_size=world_size
        ),
        RulerSettings.parse(asking | {"questions": questions}),
        RulerGrid.parse({"tasks": task, "lengths": length, "samples": samples, "threshold": threshold}),
        haystack=haystack or [],
        squad=squad,
        hotpotqa=hotpotqa,
        out=out,
        device=device,
        world_size=world_size,
        force=force,
    )


@app.command()
def harness(
    tasks: Annotated[list[str], Option("--tasks", help="Names, patterns or YAML files, repeated or with commas.")],
    overrides: Overrides = None,
    checkpoint: Model = None,
    include_path: Annotated[list[Path] | None, Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only the first documents of each task.")] = None,
    num_fewshot: Annotated[int | None, Option(min=0, help="Examples in each prompt. Default: the task's.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Requests at once.")] = 8,
    max_length: Annotated[int | None, Option(min=1, help="Tokens read at once. Default: the trained length.")] = None,
    metadata: Annotated[
        str, Option(metavar="JSON", help="For tasks that make their data, such as max_seq_lengths for RULER's.")
    ] = "{}",
    chat: Annotated[bool, Option("--chat", help="Ask through the chat template.")] = False,
    chat_template: ChatTemplate = "hf",
    samples: Annotated[
        Path | None, Option(metavar="FILE", help="Write each document's results, as JSON Lines.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Of the examples, and of sampling.")] = 0,
    device: Device = "auto",
    fast: options.Fast = False,
    world_size: WorldSize = 1,
    force: Force = False,
) -> object:
    """Run tasks of lm-evaluation-harness.

    Example: longctx eval harness --checkpoint openai-community/gpt2 --tasks my_task.yaml --samples samples.jsonl
    """
    from longctx.config.schema import DataConfig
    from longctx.evaluation.harness import run_harness

    template = DataConfig.parse({"chat_template": chat_template}).chat_template
    return run_harness(
        checkpoint,
        overrides or [],
        tasks,
        include_paths=include_path or [],
        limit=limit,
        num_fewshot=num_fewshot,
        metadata=metadata,
        batch_size=batch_size,
        max_length=max_length,
        chat_template=template if chat or template != "hf" else None,
        samples=samples,
        seed=seed,
        device=device,
        world_size=world_size,
        fast=fast,
        force=force,
    )

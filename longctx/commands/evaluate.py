"""`longctx eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.commands.options import (
    ChatTemplate,
    DataRoot,
    Device,
    DoSample,
    Engine,
    Force,
    Json,
    Model,
    Overrides,
    ParseSpecial,
    Temperature,
    TopP,
    VllmDisableAr,
    VllmLen,
    VllmMem,
    WorldSize,
    group,
    placement,
)
from longctx.display.results import show_result

app = group("Measure a model's quality.")

Data = Annotated[
    list[str] | None, Option(metavar="PATH", help="A file, folder or glob. Default: the run's validation text.")
]
Window = Annotated[int | None, Option(help="Tokens read at once. Default: the trained length, up to 8,192.")]
Devices = Annotated[int, Option(min=1, help="Split the data over this many ranks, each with the whole model.")]
LogPath = Annotated[str | None, Option(metavar="FILE", help="Append the time, the command and the result to this log.")]
TextField = Annotated[str | None, Option(help="The field of a JSON record that holds its text.")]


@app.command()
def perplexity(
    overrides: Overrides = None,
    checkpoint: Model = None,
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
    parse_special: ParseSpecial = False,
    device: Device = "auto",
    world_size: WorldSize = 1,
    devices: Devices = 1,
    engine: Engine = "longctx",
    vllm_mem: VllmMem = None,
    vllm_len: VllmLen = None,
    vllm_disable_ar: VllmDisableAr = False,
    data_root: DataRoot = None,
    log_path: LogPath = None,
    json: Json = False,
) -> None:
    """Score a text: perplexity and bits per byte.

    Example: longctx eval perplexity --checkpoint openai-community/gpt2 --data book.txt --window 1024 --stride 512
    """
    from longctx.config.schema import under_root
    from longctx.evaluation.perplexity import Protocol, evaluate

    windows = {"window": window, "stride": stride, "max_tokens": max_tokens, "batch_size": batch_size}
    reading = {"average": average, "add_bos": add_bos, "parse_special": parse_special, "text_field": text_field}
    where = placement(engine, device, world_size, devices, vllm_mem, vllm_len, vllm_disable_ar)
    paths, protocol = under_root(data or [], data_root), Protocol.parse(windows | reading)
    show_result(evaluate(checkpoint, overrides or [], paths, protocol, where, log_path), as_json=json)


@app.command()
def generation(
    overrides: Overrides = None,
    checkpoint: Model = None,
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
    do_sample: DoSample = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Annotated[int, Option(min=0, help="Of sampling.")] = 0,
    device: Device = "auto",
    world_size: WorldSize = 1,
    devices: Devices = 1,
    engine: Engine = "longctx",
    vllm_mem: VllmMem = None,
    vllm_len: VllmLen = None,
    vllm_disable_ar: VllmDisableAr = False,
    data_root: DataRoot = None,
    log_path: LogPath = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Have a model answer questions, and score its replies: ROUGE and word F1.

    Example: longctx eval generation --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --data qa.jsonl --result-dir out
    """
    from longctx.config.schema import DataConfig, EvalConfig
    from longctx.evaluation.generation import Evaluation
    from longctx.loading import select

    limits = {"max_samples": max_samples, "min_length": min_length, "max_length": max_length, "batch_size": batch_size}
    decoding = {"max_new_tokens": max_new_tokens, "do_sample": do_sample, "temperature": temperature, "top_p": top_p}
    metrics = {"metrics": [name for name in metric if name != "none"]} if metric else {}
    settings = EvalConfig.parse({"method": method, "log_path": log_path, **limits, **decoding, **metrics})
    records = DataConfig.parse({"root": data_root, "val_path": data or None, "chat_template": chat_template})
    where = placement(engine, device, world_size, devices, vllm_mem, vllm_len, vllm_disable_ar)
    evaluation = Evaluation(select(checkpoint, overrides or []), records, settings, where, seed, result_dir, force)
    show_result(evaluation.run(("--min-length", "--max-length")), as_json=json)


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
    plot: Annotated[Path, Option(metavar="FILE", help="The picture to write.")] = Path("sparsity.png"),
    device: Device = "auto",
    force: Force = False,
    json: Json = False,
) -> None:
    """Sweep a sparse model's density, and plot perplexity against decoding speed.

    Example: longctx eval sparsity --checkpoint routed --data book.txt --density 0.75 --density 0.5
    """
    from longctx.evaluation.perplexity import Protocol
    from longctx.evaluation.sparsity import sweep

    protocol = Protocol.parse({"window": window, "max_tokens": max_tokens, "text_field": text_field})
    result = sweep(
        checkpoint,
        overrides or [],
        data or [],
        protocol,
        vary=vary,
        densities=density,
        batch_size=batch_size,
        plot=plot,
        device=device,
        force=force,
    )
    show_result(result, as_json=json)

"""`longctx eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longctx.commands.options import Device, Force, Json, Model, Overrides, ParseSpecial, WorldSize, group
from longctx.display.results import show_result

app = group("Measure a model's quality.")

Data = Annotated[
    list[str] | None, Option(metavar="PATH", help="A file, folder or glob. Default: the run's validation text.")
]
Window = Annotated[int | None, Option(help="Tokens read at once. Default: the trained length, up to 8,192.")]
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

"""`longctx eval`."""

from typing import Annotated

from typer import Option

from longctx.commands.options import Device, Json, Model, Overrides, ParseSpecial, WorldSize, group
from longctx.display.results import show_result

app = group("Measure a model's quality.")


@app.command()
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

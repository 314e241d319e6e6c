"""`longctx bench`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from longctx.commands.options import Device, Force, Json, Overrides, group
from longctx.display.results import show_result

app = group("Time longctx beside transformers and the machine's limit.")

Benchmarked = Annotated[str | None, Option(metavar="MODEL", help="Default: yoco_bench, with random weights.")]
Lengths = Annotated[list[int] | None, Option("--length", min=1, help="Tokens in a sequence. Repeat it for several.")]
Batches = Annotated[list[int] | None, Option("--batch-size", min=1, help="Sequences at once. Repeat it for several.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs of each side. The median counts.")]
Peer = Annotated[bool, Option(help="Time transformers too.")]
LlamaBench = Annotated[Path | None, Option(metavar="PROGRAM", help="llama.cpp's llama-bench, to time it too.")]
Gguf = Annotated[list[Path] | None, Option(metavar="FILE", help="The same model for llama.cpp. Repeat it for several.")]


@app.command()
def train(
    overrides: Overrides = None,
    checkpoint: Benchmarked = None,
    length: Lengths = None,
    batch_size: Batches = None,
    repeats: Repeats = 3,
    peer: Peer = True,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Time a training step, and measure its memory.

    Example: longctx bench train --length 2048
    """
    from longctx.bench.compare import compare

    options: dict[str, Any] = {"lengths": length, "batch_sizes": batch_size, "repeats": repeats, "peer": peer}
    show_result(compare("train", checkpoint, overrides or [], device=device, **options), as_json=json)


@app.command()
def prefill(
    overrides: Overrides = None,
    checkpoint: Benchmarked = None,
    length: Lengths = None,
    batch_size: Batches = None,
    repeats: Repeats = 3,
    peer: Peer = True,
    llama_bench: LlamaBench = None,
    gguf: Gguf = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Time reading a prompt.

    Example: longctx bench prefill --length 32768
    """
    from longctx.bench.compare import compare
    from longctx.bench.llama_cpp import LlamaCpp

    options: dict[str, Any] = {"lengths": length, "batch_sizes": batch_size, "repeats": repeats, "peer": peer}
    options["llama_cpp"] = LlamaCpp.of(llama_bench, gguf, batch_size)
    show_result(compare("prefill", checkpoint, overrides or [], device=device, **options), as_json=json)


@app.command()
def decode(
    overrides: Overrides = None,
    checkpoint: Benchmarked = None,
    length: Lengths = None,
    batch_size: Batches = None,
    new_tokens: Annotated[int, Option(min=1, help="Tokens decoded in each run.")] = 64,
    synthetic_cache: Annotated[
        bool, Option("--synthetic-cache", help="Fill the cache with noise, rather than read a prompt.")
    ] = False,
    repeats: Repeats = 3,
    peer: Peer = True,
    llama_bench: LlamaBench = None,
    gguf: Gguf = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Time decoding after a prompt.

    Example: longctx bench decode --checkpoint HuggingFaceTB/SmolLM2-135M
    """
    from longctx.bench.compare import compare
    from longctx.bench.llama_cpp import LlamaCpp

    options: dict[str, Any] = {"lengths": length, "batch_sizes": batch_size, "repeats": repeats, "peer": peer}
    options |= {"new_tokens": new_tokens, "synthetic_cache": synthetic_cache}
    options["llama_cpp"] = LlamaCpp.of(llama_bench, gguf, batch_size)
    show_result(compare("decode", checkpoint, overrides or [], device=device, **options), as_json=json)


@app.command()
def kernels(
    overrides: Overrides = None,
    length: Lengths = None,
    batch_size: Batches = None,
    repeats: Repeats = 3,
    peer: Annotated[bool, Option(help="Time flash-linear-attention too, where it is installed.")] = True,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Time retention, attention and the sparse kernels beside PyTorch's ways, at a YOCO's shapes.

    Example: longctx bench kernels model=yoco_3b --length 8192
    """
    from longctx.bench.kernels import compare_kernels
    from longctx.bench.sides import benchmarked_model
    from longctx.system.hardware import pick_device

    where = pick_device(device)
    preset = ["model=yoco_3b"] if where.type == "cuda" else []
    config = benchmarked_model(None, [*preset, *(overrides or [])], max(length or [1])).config
    found = compare_kernels(config, where, lengths=length, batch_sizes=batch_size, repeats=repeats, peer=peer)
    show_result(found, as_json=json)


@app.command()
def methods(
    overrides: Overrides = None,
    length: Lengths = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="The picture to write. Default: methods.png.")] = None,
    device: Device = "auto",
    force: Force = False,
    json: Json = False,
) -> None:
    """Compare YOCO, Beacon, sparse and dense models of one shape: cache size, prefill and decoding against length.

    Example: longctx bench methods --length 1024 --length 8192
    """
    from longctx.bench.methods import compare_methods

    show_result(compare_methods(overrides or [], length, plot, device, force=force), as_json=json)

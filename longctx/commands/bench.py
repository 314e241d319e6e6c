"""`longctx bench`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from longctx.commands.group import group
from longctx.commands.options import Device, Fast, Force, Overrides

app = group("Time longctx beside transformers and the machine's limit.")

Lengths = Annotated[list[int] | None, Option("--length", min=1, help="Tokens in a sequence. Repeat it for several.")]
Batches = Annotated[list[int] | None, Option("--batch-size", min=1, help="Sequences at once. Repeat it for several.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs of each side. The median counts.")]
LlamaBench = Annotated[
    list[Path] | None,
    Option(metavar="PROGRAM", help="The llama-bench of llama.cpp or ik_llama.cpp, to time it too. Repeat it for both."),
]
Gguf = Annotated[list[Path] | None, Option(metavar="FILE", help="The same model for llama.cpp. Repeat it for several.")]


@dataclass(frozen=True)
class Comparison:
    """The options of a benchmark of whole models."""

    overrides: Overrides = None
    checkpoint: Annotated[str | None, Option(metavar="MODEL", help="Default: yoco_bench, with random weights.")] = None
    length: Lengths = None
    batch_size: Batches = None
    repeats: Repeats = 3
    peer: Annotated[bool, Option(help="Time transformers too.")] = True
    device: Device = "auto"

    def run(self, work: str, llama_bench: LlamaBench = None, gguf: Gguf = None, **options: Any) -> object:
        from longctx.bench.compare import compare
        from longctx.bench.llama_cpp import LlamaCpp

        options |= {"lengths": self.length, "batch_sizes": self.batch_size, "repeats": self.repeats, "peer": self.peer}
        llama_cpp = LlamaCpp.of(llama_bench, gguf, self.batch_size)
        return compare(work, self.checkpoint, self.overrides or [], device=self.device, llama_cpp=llama_cpp, **options)


@app.command()
def train(comparison: Comparison) -> object:
    """Time a training step, and measure its memory.

    Example: longctx bench train --length 2048
    """
    return comparison.run("train")


@app.command()
def prefill(comparison: Comparison, fast: Fast = False, llama_bench: LlamaBench = None, gguf: Gguf = None) -> object:
    """Time reading a prompt.

    Example: longctx bench prefill --length 32768
    """
    return comparison.run("prefill", llama_bench, gguf, fast=fast)


@app.command()
def decode(
    comparison: Comparison,
    fast: Fast = False,
    new_tokens: Annotated[int, Option(min=1, help="Tokens decoded in each run.")] = 64,
    synthetic_cache: Annotated[
        bool, Option("--synthetic-cache", help="Fill the cache with noise, rather than read a prompt.")
    ] = False,
    llama_bench: LlamaBench = None,
    gguf: Gguf = None,
) -> object:
    """Time decoding after a prompt.

    Example: longctx bench decode --checkpoint HuggingFaceTB/SmolLM2-135M
    """
    return comparison.run(
        "decode", llama_bench, gguf, fast=fast, new_tokens=new_tokens, synthetic_cache=synthetic_cache
    )


@app.command()
def kernels(
    overrides: Overrides = None,
    length: Lengths = None,
    batch_size: Batches = None,
    repeats: Repeats = 3,
    peer: Annotated[bool, Option(help="Time flash-linear-attention too, where it is installed.")] = True,
    device: Device = "auto",
) -> object:
    """Time retention, attention and the sparse kernels beside PyTorch's ways, at a YOCO's shapes.

    Example: longctx bench kernels model=yoco_3b --length 8192
    """
    from longctx.bench.kernels import compare_kernels
    from longctx.bench.sides import benchmarked_model
    from longctx.system.hardware import pick_device

    where = pick_device(device, allow_mps=False)
    preset = ["model=yoco_3b"] if where.type == "cuda" else []
    config = benchmarked_model(None, [*preset, *(overrides or [])], max(length or [1])).config
    return compare_kernels(config, where, lengths=length, batch_sizes=batch_size, repeats=repeats, peer=peer)


@app.command()
def methods(
    overrides: Overrides = None,
    length: Lengths = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="The picture to write. Default: methods.png.")] = None,
    device: Device = "auto",
    force: Force = False,
) -> object:
    """Compare YOCO, Beacon, sparse and dense models of one shape: cache size, prefill and decoding against length.

    Example: longctx bench methods --length 1024 --length 8192
    """
    from longctx.bench.methods import compare_methods

    return compare_methods(overrides or [], length, plot, device, force=force)

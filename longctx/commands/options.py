"""The arguments that several commands share."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from longctx.errors import ConfigError

if TYPE_CHECKING:
    from longctx.inference import EngineConfig


Overrides = Annotated[list[str] | None, Argument(help="Presets and settings, as key=value.", show_default=False)]
Model = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A checkpoint, a run folder, or a Hugging Face id or folder. Default: the newest run."
    ),
]
ModelAndOverrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[MODEL] [OVERRIDES]...",
        help="A model, as for --checkpoint. Then presets and settings, as key=value.",
        show_default=False,
    ),
]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings. Overrides win over it.")]
ConfigDir = Annotated[Path | None, Option(metavar="DIR", help="A folder of your own Hydra groups and presets.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Fast = Annotated[
    bool,
    Option("--fast/--exact", help="Trade a little accuracy for speed, as suits the device. Overrides win over it."),
]
Force = Annotated[bool, Option("--force", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read spellings such as <|endoftext|> as special tokens.")
]
TrustCode = Annotated[bool, Option("--trust-code", help="Import the classes that a model's files name.")]
WorldSize = Annotated[int, Option(min=1, help="Split the model over this many ranks.")]
ChatTemplate = Annotated[str, Option(help="hf, the tokenizer's own; or no, mistral, llama-2, llama-3 or qwen.")]
DataRoot = Annotated[
    str | None, Option(metavar="DIR", help="Where paths that start with long-llm: lie. Default: LONGCTX_DATA_ROOT.")
]
DoSample = Annotated[
    bool | None, Option(help="Sample, with the model's own settings where you give none. Or never sample.")
]
Temperature = Annotated[float | None, Option(help="Sample at this temperature. Default: greedy.")]
SamplingSeed = Annotated[int | None, Option(help="Make sampling repeatable.")]
TopK = Annotated[int | None, Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that reach this mass.")]


@dataclass(frozen=True)
class EngineOptions:
    device: Device = "auto"
    fast: Fast = False
    world_size: WorldSize = 1
    engine: Annotated[str, Option(help="longctx, or vllm on a GPU.")] = "longctx"
    vllm_mem: Annotated[float | None, Option(help="The share of each GPU's memory for vLLM. Default: 0.9.")] = None
    vllm_len: Annotated[int | None, Option(help="vLLM's longest sequence. Default: the model's.")] = None
    vllm_disable_ar: Annotated[bool, Option("--vllm-disable-ar", help="Turn off vLLM's own all-reduce.")] = False

    def config(self, devices: int = 1) -> "EngineConfig":
        from longctx.inference import EngineConfig

        return EngineConfig.parse(asdict(self) | {"devices": devices})


def split_model(arguments: Sequence[str], checkpoint: str | None) -> tuple[str | None, list[str]]:
    """Return the MODEL, which is an argument or `checkpoint`, and the overrides."""
    from longctx.config.overrides import is_override

    models = [each for each in (checkpoint, *filterfalse(is_override, arguments)) if each is not None]
    if len(models) > 1:
        raise ConfigError(
            f"{models[0]} and {models[1]} both name the model. Drop one, or write a setting as key=value."
        )
    return next(iter(models), None), list(filter(is_override, arguments))

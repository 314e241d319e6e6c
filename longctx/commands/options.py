"""The arguments that several commands share."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from longctx.config.presets import using_config_dir
from longctx.config.settings import is_huge
from longctx.errors import ConfigError

if TYPE_CHECKING:
    from longctx.inference import EngineConfig

log = logging.getLogger(__name__)

Overrides = Annotated[list[str] | None, Argument(help="Presets and settings, as key=value.", show_default=False)]
Model = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A checkpoint, a run folder, or a Hugging Face id or folder. Default: the newest run."
    ),
]
ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings. Overrides win over it.")]
ConfigDir = Annotated[Path | None, Option(metavar="DIR", help="A folder of your own Hydra groups and presets.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Force = Annotated[bool, Option("--force", help="Replace what is there.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read spellings such as <|endoftext|> as special tokens.")
]
WorldSize = Annotated[int, Option(min=1, help="Split the model over this many ranks.")]
ChatTemplate = Annotated[str, Option(help="hf, the tokenizer's own; or no, mistral, llama-2, llama-3 or qwen.")]
DataRoot = Annotated[
    str | None, Option(metavar="DIR", help="Where paths that start with long-llm: lie. Default: LONGCTX_DATA_ROOT.")
]
DoSample = Annotated[
    bool | None, Option(help="Sample, with the model's own settings where you give none. Or never sample.")
]
Temperature = Annotated[float | None, Option(help="Sample at this temperature. Default: greedy.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that reach this mass.")]
Engine = Annotated[str, Option(help="longctx, or vllm on a GPU.")]
VllmMem = Annotated[float | None, Option(help="The share of each GPU's memory that vLLM takes. Default: 0.9.")]
VllmLen = Annotated[int | None, Option(help="vLLM's longest sequence. Default: the model's.")]
VllmDisableAr = Annotated[bool, Option("--vllm-disable-ar", help="Turn off vLLM's own all-reduce.")]


def engine_config(
    engine: str, device: str, world_size: int, devices: int, memory: float | None, length: int | None, disable_ar: bool
) -> "EngineConfig":
    from longctx.inference import EngineConfig

    ranks = {"engine": engine, "device": device, "world_size": world_size, "devices": devices}
    return EngineConfig.parse(ranks | {"vllm_mem": memory, "vllm_len": length, "vllm_disable_ar": disable_ar})


def _with_config_dir(command: Callable[..., None]) -> Callable[..., None]:
    """Add --config-dir, which holds while the command runs."""

    @wraps(command)
    def run(config_dir: Path | None, **arguments: Any) -> None:
        with nullcontext() if config_dir is None else using_config_dir(config_dir):
            command(**arguments)

    option = Parameter("config_dir", Parameter.KEYWORD_ONLY, default=None, annotation=ConfigDir)
    vars(run)["__signature__"] = Signature([*signature(command).parameters.values(), option])
    run.__annotations__ = command.__annotations__ | {"config_dir": ConfigDir}
    return run


class _Command(TyperCommand):
    """Names an option whose earlier values the parser drops, and refuses a count that is too large."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple and not getattr(option, "is_flag", False):
                log.warning("%s is given %d times, and takes one value. Only the last is used.", option.opts[0], times)
        rest = super().parse_args(ctx, args)
        for each in self.params:
            if is_huge(each.name, value := ctx.params.get(each.name)):
                raise ConfigError(f"{each.opts[0]} {value} is more than 10^18, the largest count. Lower it.")
        return rest


class _Group(typer.Typer):
    """Every command that takes overrides also takes --config-dir."""

    def command(self, name: str | None = None, **options: Any) -> Any:
        register = super().command(name, cls=_Command, **options)
        return lambda command: register(
            _with_config_dir(command) if "overrides" in command.__annotations__ else command
        )


def group(description: str | None = None) -> typer.Typer:
    return _Group(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

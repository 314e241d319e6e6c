"""The arguments that several commands share."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from longctx.config.presets import using_config_dir
from longctx.config.settings import is_huge
from longctx.display.results import show_result
from longctx.errors import ConfigError
from longctx.system.imports import model_values, naming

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
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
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


def _with_shared_options(command: Callable[..., object]) -> Callable[..., None]:
    """Spell out a parameter that is a dataclass of options. Add --json, --config-dir and --trust-code as needed."""
    own, parameters = signature(command), list[Parameter]()
    groups: dict[str, Any] = {name: kind for name, kind in command.__annotations__.items() if is_dataclass(kind)}
    for name, parameter in own.parameters.items():
        parameters += signature(groups[name]).parameters.values() if name in groups else [parameter]
    if own.return_annotation is not None:
        parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json))
    if any(each.name == "overrides" for each in parameters):
        parameters.append(Parameter("config_dir", Parameter.KEYWORD_ONLY, default=None, annotation=ConfigDir))
    if any(each.name in ("overrides", "checkpoint", "source") for each in parameters):
        parameters.append(Parameter("trust_code", Parameter.KEYWORD_ONLY, default=False, annotation=TrustCode))

    @wraps(command)
    def run(config_dir: Path | None = None, as_json: bool = False, trust_code: bool = False, **arguments: Any) -> None:
        versus = " ".join(arguments.get("versus") or ()).split()
        typed = [*model_values([*(arguments.get("overrides") or ()), *versus]), *(arguments.get("methods") or ())]
        for name, kind in groups.items():
            arguments[name] = kind(**{field.name: arguments.pop(field.name) for field in fields(kind)})
        with naming(typed, trust_code=trust_code), using_config_dir(config_dir) if config_dir else nullcontext():
            if (result := command(**arguments)) is not None:
                show_result(result, as_json=as_json)

    vars(run)["__signature__"] = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters])
    run.__annotations__ = {each.name: each.annotation for each in parameters}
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
    def command(self, name: str | None = None, **options: Any) -> Any:
        register = super().command(name, cls=_Command, **options)
        return lambda command: register(_with_shared_options(command))


def group(description: str | None = None) -> typer.Typer:
    return _Group(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

"""A group of commands, which adds the shared options to each and shows its result."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from longctx.commands.options import ConfigDir, Json, TrustCode
from longctx.config.presets import using_config_dir
from longctx.config.settings import is_huge
from longctx.display.results import show_result
from longctx.errors import ConfigError
from longctx.system.imports import model_values, naming

log = logging.getLogger(__name__)


def _with_shared_options(command: Callable[..., object]) -> Callable[..., None]:
    """Spell out a parameter that is a dataclass of options. Add --json, --config-dir and --trust-code as needed."""
    declared, parameters = signature(command), list[Parameter]()
    groups: dict[str, Any] = {name: kind for name, kind in command.__annotations__.items() if is_dataclass(kind)}
    for name, parameter in declared.parameters.items():
        parameters += signature(groups[name]).parameters.values() if name in groups else [parameter]
    if declared.return_annotation is not None:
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
    """Warns of a repeated option that takes one value, and refuses a count that is too large."""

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

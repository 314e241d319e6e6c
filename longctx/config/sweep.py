"""Hydra's sweep syntax: `a,b`, `choice(a,b)`, `range(0,3)` and, for presets, `glob(*_tiny)`."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from longctx.config.overrides import Override, parse_overrides
from longctx.config.presets import presets
from longctx.errors import ConfigError

# A value in quotes, an escaped comma, or any one character. The apostrophe of it's.txt opens nothing.
_PIECES = re.compile(r"""(?<![^,:\[({])\s*(?:'[^']*'|"[^"]*")|\\,|.""", re.DOTALL)
_DEPTHS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def expand_sweep(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The overrides of each run of a sweep, by a name that spells the swept values and can name a folder."""
    options = [_options(argument) for argument in arguments]
    runs = {}
    for chosen in product(*options):
        swept = ",".join(label for label, labels in zip(chosen, options, strict=True) if len(labels) > 1) or "run"
        name = re.sub(r"[^\w.=,+-]", "_", swept)[:120]
        overrides = [labels[label] for label, labels in zip(chosen, options, strict=True)]
        runs[name if name == swept else f"{name}-{zlib.crc32(swept.encode()):08x}"] = overrides
    return runs


def _options(argument: str) -> dict[str, str]:
    """The overrides that an argument stands for, by their part of a run's name."""
    key, equals, text = argument.partition("=")
    (setting,) = parse_overrides([key + equals])
    choice = re.fullmatch(r"choice\((.*)\)", text, re.DOTALL)
    values = [text] if os.path.lexists(text) else _split(choice[1] if choice else text, argument)
    if values == [text] and (values := _generated(setting, argument)) == [text]:
        return {argument: argument}
    if setting.key == "run_dir":
        raise ConfigError(f"{argument} cannot be swept. Give one folder, which will hold all the runs.")
    return {f"{setting.key}={_spelling(setting, value)}": f"{setting.key}={value}" for value in values}


def _split(text: str, argument: str) -> list[str]:
    """The values between the commas, as typed. Hydra's parser would make the number 1.1 of the folder 1.10."""
    values, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth += _DEPTHS.get(piece, 0)
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += "," if piece == "\\," else piece
    if "," not in text:  # a path may hold any character
        return [text]
    if depth or not all(map(str.strip, values)):
        raise ConfigError(f"{argument} is no sweep: a value is empty, or a bracket is open. Put each value in quotes.")
    return [value.strip() for value in values]


def _generated(setting: Override, argument: str) -> list[str]:
    """The values of one of Hydra's functions. Anything else is one value."""
    text = argument.partition("=")[2]
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:
        return [text]
    if not override.is_sweep_override() or os.path.lexists(text):
        return [text]
    if override.is_interval_sweep() or (setting.may_be_text and not text.startswith(("range(", "glob("))):
        raise ConfigError(f"{argument} cannot be swept. List a setting's values, as in optim.lr=1e-3,3e-3.")
    glob = override.value()
    values = glob.filter(presets(setting.key)) if isinstance(glob, Glob) else list(override.sweep_string_iterator())
    if not values:
        raise ConfigError(f"{argument} gives no value, so there would be no run. Widen it.")
    return values


def _spelling(setting: Override, value: str) -> str:
    """A number has one spelling, so that 1e-3 and 0.001 name the same run."""
    if not setting.may_be_text:
        with suppress(HydraException):
            return OverridesParser.create().parse_override(f"{setting.key}={value}").get_value_element_as_str()
    return value

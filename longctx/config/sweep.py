"""Hydra's sweep syntax: `a,b`, `choice(a,b)`, `range(0,3)` and, for presets, `glob(*_tiny)`."""

import re
import zlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from longctx.config.overrides import parse_overrides
from longctx.config.presets import presets
from longctx.errors import ConfigError


def expand_sweep(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The overrides of each run of a sweep, by a name that spells the swept values and can name a folder."""
    options = [_values(argument) for argument in arguments]
    runs = {}
    for chosen in product(*options):
        swept = ",".join(text for text, values in zip(chosen, options, strict=True) if len(values) > 1) or "run"
        name = re.sub(r"[^\w.=,+-]", "_", swept)[:120]
        runs[name if name == swept else f"{name}-{zlib.crc32(swept.encode()):08x}"] = list(chosen)
    return runs


def _values(argument: str) -> list[str]:
    ((key, _),) = parse_overrides([argument.partition("=")[0] + "=" if "=" in argument else argument])
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException as error:
        if "," in argument and not argument.endswith(("]", "'", '"')) and not Path(argument.partition("=")[2]).exists():
            raise ConfigError(f"{argument} is not a sweep that Hydra reads. Put each value in quotes.") from error
        return [argument]  # a path may hold any character
    if not override.is_sweep_override():
        return [argument]
    if override.is_interval_sweep() or key == "run_dir":
        raise ConfigError(f"{argument} cannot be swept. List a setting's values, as in optim.lr=1e-3,3e-3.")
    glob = override.value()
    values = glob.filter(presets(key)) if isinstance(glob, Glob) else list(override.sweep_string_iterator())
    if not values:
        raise ConfigError(f"{argument} gives no value, so there would be no run. Widen it.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]

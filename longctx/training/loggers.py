"""From the name in `logger` to a Lightning logger."""

import pkgutil
from inspect import signature
from pathlib import Path
from typing import Any

from lightning.pytorch import loggers
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from longctx.config.schema import LoggerConfig
from longctx.errors import ConfigError, ResourceError, suggest

_BUILT_IN = {name.lower().removesuffix("logger"): name for name in loggers.__all__ if name != "Logger"}


def new_loggers(config: LoggerConfig, folder: Path) -> list[Logger]:
    if config.name == "none":
        return []
    kind = logger_class(config.name)
    defaults: dict[str, Any] = {"save_dir": str(folder)} if "save_dir" in signature(kind).parameters else {}
    if kind in (TensorBoardLogger, loggers.CSVLogger):
        defaults |= {"name": kind.__name__.lower().removesuffix("logger"), "version": ""}
    if kind is TensorBoardLogger:
        defaults["default_hp_metric"] = False
    if kind is loggers.CSVLogger:  # it would empty the file of a run that is resumed
        del defaults["version"]
    try:
        return [kind(**defaults | config.args)]
    except ImportError as error:
        raise ResourceError(f"logger={config.name} needs a package that is not installed: {error}") from None
    except TypeError as error:
        raise ConfigError(f"logger={config.name} refused its arguments: {error}. Fix logger.args.") from None


def logger_class(name: str) -> type[Logger]:
    """One of Lightning's, as `csv` or `CSVLogger`, or any other by its import path."""
    if (built_in := _BUILT_IN.get(name.lower().removesuffix("logger"))) is not None:
        return getattr(loggers, built_in)
    if "." not in name:
        raise ConfigError(f"Unknown logger={name}. {suggest(name, [*_BUILT_IN, 'none'], 'logger=')}")
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"logger={name} cannot be imported ({error}). Check the path, and PYTHONPATH.") from None
    if not (isinstance(kind, type) and issubclass(kind, Logger)):
        raise ConfigError(f"logger={name} is no Lightning logger. Name a subclass of lightning.pytorch.loggers.Logger.")
    return kind

"""From the names in `logger` and `callbacks` to Lightning's objects."""

from collections.abc import Mapping
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, loggers
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from longctx.config.schema import TARGET, LoggerConfig
from longctx.errors import ConfigError, ResourceError, suggest
from longctx.system.imports import import_class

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


def check_logger(config: LoggerConfig) -> None:
    """Only a logger's constructor knows the packages and arguments that it needs, so try that in a spare folder."""
    if config.name == "none":
        return
    if issubclass(logger_class(config.name), loggers.CometLogger) and find_spec("comet_ml"):
        return  # its constructor starts an experiment on the server
    with TemporaryDirectory() as folder:
        new_loggers(config, Path(folder))


def logger_class(name: str) -> type[Logger]:
    """One of Lightning's, as `csv` or `CSVLogger`, or any other by its import path."""
    if (built_in := _BUILT_IN.get(name.lower().removesuffix("logger"))) is not None:
        return getattr(loggers, built_in)
    if "." not in name:
        raise ConfigError(f"Unknown logger={name}. {suggest(name, [*_BUILT_IN, 'none'], 'logger=')}")
    return import_class("logger", name, Logger)  # type: ignore[type-abstract]


def new_callbacks(configs: Mapping[str, Mapping[str, Any]]) -> list[Callback]:
    """Each has a `_target_`, as in Hydra. A run folder may come from anyone, so only a Callback is constructed."""
    callbacks = []
    for name, config in configs.items():
        arguments = dict(config)
        target = arguments.pop(TARGET)
        try:
            callbacks.append(import_class(f"callbacks.{name}.{TARGET}", target, Callback)(**arguments))
        except TypeError as error:
            raise ConfigError(f"callbacks.{name} refused its arguments: {error}. Fix them.") from None
    return callbacks

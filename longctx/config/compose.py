"""From presets, a user's YAML file and overrides, in rising priority, to one checked `Experiment`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from longctx.config.overrides import Override, apply_overrides, flattened, merged, parse_overrides
from longctx.config.presets import CONF_DIR, GROUPS, presets, presets_in, user_dir, user_groups
from longctx.config.schema import Experiment, LengthStage
from longctx.config.yaml_file import YamlFile, read_yaml
from longctx.errors import ConfigError, suggest
from longctx.system.imports import name_too


def compose(overrides: Sequence[Override] = (), file: YamlFile | None = None) -> Experiment:
    from_file = file.values if file else {}
    # A preset on the command line replaces the file's whole section.
    chosen_here = {choice.key for choice in overrides if choice.picks_preset}
    settings = [*(setting for setting in flattened(from_file) if setting.section not in chosen_here), *overrides]
    choices, given = {choice.key: choice.value for choice in settings if choice.picks_preset}, dict(settings)
    values = _compose_presets(choices)

    from_checkpoint = given.get("checkpoint", values["checkpoint"]) is not None
    if from_checkpoint and "model" in choices:
        raise ConfigError(f"model={choices['model']} and checkpoint= both choose the model. Drop one of them.")
    if from_checkpoint and (unused := dict(overrides).keys() & {"tokenizer.vocab_size", "tokenizer.pad_to_multiple"}):
        raise ConfigError(f"{min(unused)} does nothing with checkpoint=, whose weights fix the vocabulary. Drop it.")
    if from_checkpoint or ("model.family" in given and "model" not in choices):
        # The default model does not apply, and neither does the high learning rate that it brings.
        values = {"model": {}} | _compose_presets(choices, "~model")
    experiment = _resolve(values, settings)
    if experiment.stages and "stages" not in dict(overrides):  # whoever types the stages sees what they set
        _refuse_shadowed(experiment, dict(overrides))
    # The user wrote the presets and the file. An override may come from a stranger's file, so its caller names it.
    if not (file and file.is_in_a_run):
        written = {str(value) for _, value in (*flattened(values), *flattened(from_file))}
        name_too(written & {str(value) for _, value in flattened(experiment.model)})
    return experiment


@contextmanager
def settings_file(path: Path | None, overrides: Sequence[str]) -> Iterator[YamlFile | None]:
    """A setting of the file that proves wrong inside the block is named with its line."""
    file = read_yaml(path) if path else None
    with file.naming_lines(dict(parse_overrides(overrides))) if file else nullcontext():
        yield file


def _refuse_shadowed(experiment: Experiment, given: Mapping[str, Any]) -> None:
    for name, key in LengthStage.KEYS.items():
        if key in given and all(getattr(stage, name) is not None for stage in experiment.stages):
            raise ConfigError(
                f"{key} would do nothing, as each stage has its own. Override `stages`, or set stages=[]."
            )


def recompose(experiment: Experiment, overrides: Sequence[Override]) -> Experiment:
    """Apply overrides to a finished experiment. A preset replaces its whole section."""
    choices = {choice.key: choice.value for choice in overrides if choice.picks_preset}
    chosen = _compose_presets(choices) if choices else {}
    if whole := [f"{group}={name}" for group, name in choices.items() if group not in chosen]:
        raise ConfigError(
            f"{whole[0]} sets more than one section, so it cannot change a run. Give its settings instead."
        )
    kept = [setting for setting in flattened(experiment.to_dict()) if setting.section not in choices]
    return _resolve({"model": {}} | {group: chosen[group] for group in choices}, overrides, kept)


def _resolve(chosen: dict[str, Any], overrides: Sequence[Override], kept: Sequence[Override] = ()) -> Experiment:
    """Apply `kept` and the overrides to the presets. A preset may refer to them, but they are never interpolated."""
    literals = [*kept, *(each for each in overrides if not each.picks_preset)]
    values = apply_overrides(chosen, literals)
    if "${" in repr(chosen):
        # What a resolver returns is not interpolated again.
        OmegaConf.register_new_resolver("longctx.literal", lambda index: literals[index].value, replace=True)
        marks = [Override(key, f"${{longctx.literal:{index}}}") for index, (key, _) in enumerate(literals)]
        config = OmegaConf.create(apply_overrides(merged(Experiment(model={}).to_dict(), chosen), marks))
        with _naming_user_dir():
            values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    variables = user_groups() - Experiment.model_fields.keys()  # such a group only serves interpolation
    if unknown := [
        key for key, _ in literals if key.partition(".")[0] in variables and key not in dict(flattened(chosen))
    ]:
        raise ConfigError(f"Unknown setting {unknown[0]}. No chosen preset has it.")
    return Experiment.parse({name: value for name, value in values.items() if name not in variables})


def _compose_presets(choices: Mapping[str, Any], *deletions: str) -> dict[str, Any]:
    """The presets' settings, not interpolated yet."""
    if "logger" in choices and choices["logger"] not in presets("logger"):  # any of Lightning's can be named
        return _compose_presets({**choices, "logger": "none"}, *deletions) | {"logger": {"name": choices["logger"]}}
    folder, arguments = user_dir.get(), []
    for group, name in choices.items():
        if name not in presets(group):
            raise ConfigError(f"Unknown preset {group}={name}. {suggest(str(name), presets(group), f'{group}=')}")
        if name in presets_in(CONF_DIR, group) & presets_in(folder, group):
            raise ConfigError(f"{group}={name} is both built in and in {folder}. Give yours another name.")
        arguments.append(f"{'' if group in GROUPS else '+'}{group}={_quoted(name)}")
    if folder is None:
        return deepcopy(_built_in(*arguments, *deletions))
    with _naming_user_dir():
        return _hydra_compose(f"hydra.searchpath=[{_quoted(f'file://{folder}')}]", *arguments, *deletions)


def _hydra_compose(*arguments: str) -> dict[str, Any]:
    # The calling program may be a Hydra application itself. Its instance is put back on leaving the block.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return cast(dict[str, Any], OmegaConf.to_container(hydra.compose("config", list(arguments))))
    finally:
        GlobalHydra.instance().hydra = outer


_built_in = cache(_hydra_compose)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def _naming_user_dir() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        cause = " ".join(str(error).partition("Config search path")[0].split())
        raise ConfigError(f"A preset in {user_dir.get()} cannot be used: {cause}\nFix that file.") from error

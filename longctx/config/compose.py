"""From presets, a user's YAML file and overrides, in rising priority, to one checked `Experiment`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from longctx.config.overrides import Override, apply_overrides, flattened, parse_overrides
from longctx.config.schema import Experiment, LengthStage
from longctx.config.yaml_file import YamlFile, read_yaml
from longctx.errors import ConfigError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; an editable install reads the checkout's.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def presets(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))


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
    experiment = Experiment.parse(
        apply_overrides(values, [setting for setting in settings if not setting.picks_preset])
    )
    if "stages" not in dict(overrides):  # whoever types the stages sees what they set
        _refuse_shadowed(experiment, dict(overrides))
    return experiment


@contextmanager
def settings_file(path: Path | None, overrides: Sequence[str]) -> Iterator[YamlFile | None]:
    """A setting of the file that proves wrong inside the block is named with its line."""
    file = read_yaml(path) if path else None
    with file.naming_lines(dict(parse_overrides(overrides))) if file else nullcontext():
        yield file


def _refuse_shadowed(experiment: Experiment, given: Mapping[str, Any]) -> None:
    for name, key in LengthStage.KEYS.items() if experiment.stages else ():
        if key in given and all(getattr(stage, name) is not None for stage in experiment.stages):
            raise ConfigError(
                f"{key} would do nothing, as each stage has its own. Override `stages`, or set stages=[]."
            )


def recompose(experiment: Experiment, overrides: Sequence[Override]) -> Experiment:
    """Apply overrides to a finished experiment. A preset replaces its whole section."""
    choices = {choice.key: choice.value for choice in overrides if choice.picks_preset}
    chosen = _compose_presets(choices) if choices else {}
    values = experiment.to_dict() | {group: chosen[group] for group in choices}
    return Experiment.parse(apply_overrides(values, [setting for setting in overrides if not setting.picks_preset]))


def _compose_presets(choices: Mapping[str, Any], *deletions: str) -> dict[str, Any]:
    if "logger" in choices and choices["logger"] not in presets("logger"):  # any of Lightning's can be named
        return _compose_presets({**choices, "logger": "none"}, *deletions) | {"logger": {"name": choices["logger"]}}
    for group, name in choices.items():
        if name not in presets(group):
            raise ConfigError(f"Unknown preset {group}={name}. {suggest(str(name), presets(group), f'{group}=')}")
    # The calling program may be a Hydra application itself. Its instance is put back on leaving the block.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            composed = hydra.compose("config", [*(f"{group}={name}" for group, name in choices.items()), *deletions])
    finally:
        GlobalHydra.instance().hydra = outer
    return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))

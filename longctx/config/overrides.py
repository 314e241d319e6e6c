"""`key=value` arguments. Values stay as typed, and the schema converts them: a path may hold any character."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from longctx.config.presets import GROUPS, user_groups
from longctx.errors import ConfigError

# Hydra marks a key that its presets lack with + or ++. Here the schema knows every key, so the mark is optional.
_OVERRIDE = re.compile(r"\+{0,2}([\w-]+(?:\.[\w-]+)*)=(.*)", re.DOTALL)
# An item of a list such as [a.jsonl[100],b.jsonl], which YAML takes only in quotes.
_WITH_A_COUNT = re.compile(r"""([\[,]\s*)([^\[\],'"\\]+\[\d+\])(?=\s*[,\]])""")
_SINGLE_PATHS = (
    *("run_dir", "checkpoint", "tokenizer.path", "adapter.path", "data.root", "data.cache_dir", "eval.log_path"),
)


class Override(NamedTuple):
    key: str
    value: Any

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def may_be_text(self) -> bool:
        """Whether the value may be a name or a path, in which 1.10 is not 1.1."""
        of_data = self.key in ("data.path", "data.val_path", "data.text_field", *_SINGLE_PATHS)
        return of_data or self.picks_preset or self.section in ("logger", "callbacks", *user_groups())

    @property
    def picks_preset(self) -> bool:
        return self.key in GROUPS or self.key in user_groups()


def parse_overrides(arguments: Iterable[str]) -> list[Override]:
    if isinstance(arguments, str):
        raise ConfigError(f"Overrides are a list of strings, not one string. Write [{arguments!r}].")
    return [_parse(argument) for argument in arguments]


def is_override(argument: str) -> bool:
    return _OVERRIDE.fullmatch(argument) is not None


def _parse(argument: str) -> Override:
    found = _OVERRIDE.fullmatch(argument)
    if found is None:
        raise ConfigError(f"{argument!r} is not an override. Write key=value, such as data.seq_len=512.")
    key, text = found.groups()
    if text == "null":
        return Override(key, None)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return Override(key, text[1:-1])
    if text.startswith("[") and text.endswith("]") and key not in _SINGLE_PATHS and not os.path.lexists(text):
        try:
            return Override(key, yaml.load(_WITH_A_COUNT.sub(r'\1"\2"', text), yaml.BaseLoader))
        except (yaml.YAMLError, RecursionError) as error:
            raise ConfigError(f"{argument} is not a list. Write {key}=[a,b], quoting any item with * or ,.") from error
    return Override(key, text)


def apply_overrides(values: Mapping[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides:
        name, dot, rest = key.partition(".")
        if dot:
            below = result.get(name)
            value = apply_overrides(below if isinstance(below, dict) else {}, [Override(rest, value)])
        result[name] = value
    return result


def merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested settings. A change inside a section leaves the rest of that section as it is."""
    result = dict(values)
    for name, change in changes.items():
        both_sections = isinstance(change, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], change) if both_sections else change
    return result


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[Override]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield Override(f"{prefix}{name}", value)


def only_in(sections: Iterable[str], overrides: Iterable[Override], reason: str) -> None:
    """Refuse overrides that would have no effect. `sections` may name single keys too."""
    sections = list(sections)
    for override in overrides:
        if override.section not in sections and override.key not in sections:
            allowed = ", ".join(f"{name}.*" if name in GROUPS else name for name in sections)
            raise ConfigError(f"{override.key} cannot be set here: {reason}. What can be set: {allowed}.")

"""A YAML file of settings, as people write it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from longctx.config.overrides import flattened
from longctx.config.presets import GROUPS
from longctx.errors import ConfigError
from longctx.files import read_settings_text

_MAX_CHARS, _MAX_VALUES, _MAX_DEPTH = 1 << 22, 100_000, 20
_KEEPS_ITS_CASE = "logger.args."


class YamlFile(NamedTuple):
    path: Path
    values: dict[str, Any]
    lines: dict[str, int]  # of each key, spelled as in an override

    @contextmanager
    def naming_lines(self, overridden: Collection[str] = ()) -> Iterator[None]:
        """Put the file and line before each complaint about one of its settings."""

        def placed(problem: str) -> str:
            found = re.match(r"(?:Unknown (?:setting |preset )?)?([\w.-]*\w)(?:=|\. )", problem)
            key = found[1] if found else ""
            return f"{self.path}:{self.lines[key]}: {problem}" if key in self.lines.keys() - overridden else problem

        try:
            yield
        except ConfigError as error:
            raise ConfigError("\n".join(map(placed, str(error).split("\n")))) from None


def read_yaml(path: Path) -> YamlFile:
    if len(text := read_settings_text(path)) > _MAX_CHARS:
        raise ConfigError(f"{path} has over {_MAX_CHARS:,} characters, so it holds no settings. Check the path.")
    reader = _Reader()
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        values = {} if root is None else reader.value(root)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise ConfigError(f"{path}:{line + 1}: not valid YAML ({cause}). Fix that line.") from error
    except RecursionError:
        raise ConfigError(f"{path} is nested over {_MAX_DEPTH} levels deep. Flatten it.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} should map settings to values, as a run's config.yaml does.")
    for key, times in Counter(setting.key for setting in flattened(values)).items():
        if times > 1:  # once nested, and once with dots
            raise ConfigError(f"{path}:{reader.lines[key]}: {key} is given twice. Keep one.")
    # A section whose lines are all commented out is null to YAML.
    values = {name: value for name, value in values.items() if value is not None or name not in GROUPS}
    return YamlFile(path, values, reader.lines)


class _Reader:
    """PyYAML's own would keep only the last of two equal keys, and follow aliases without a limit."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self._count = count(1)

    def value(self, node: yaml.Node, prefix: str = "", depth: int = 0) -> Any:
        if depth > _MAX_DEPTH or next(self._count) > _MAX_VALUES:
            raise _problem(f"over {_MAX_DEPTH} levels or {_MAX_VALUES:,} values", node)
        if node.tag not in yaml.SafeLoader.yaml_constructors:
            raise _problem(f"the tag {node.tag} is not allowed", node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, f"{prefix}{index}.", depth + 1) for index, item in enumerate(node.value)]
        return self._mapping(node, prefix, depth) if isinstance(node, yaml.MappingNode) else _scalar(node)

    def _mapping(self, node: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a name", key)
            if key.tag.endswith(":merge"):
                for base in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(base, yaml.MappingNode):
                        raise _problem("<< needs a mapping", key)
                    inherited = self.value(base, prefix, depth + 1) | inherited
                continue
            name = key.value if prefix.startswith(_KEEPS_ITS_CASE) else key.value.strip().lower()
            if name in own:
                raise _problem(f"{name} is given twice", key)
            self.lines[prefix + name] = key.start_mark.line + 1
            own[name] = self.value(item, f"{prefix}{name}.", depth + 1)
        return inherited | own


def _scalar(node: yaml.Node) -> Any:
    """What YAML 1.1 would change stays as typed, for the schema to convert: 010 is not 8, nor `no` false."""
    kind, text = node.tag.rpartition(":")[2], node.value
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind == "int" and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    is_number = kind == "float" and re.fullmatch(r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9]|[0-9]+e[-+][0-9]+)", text)
    return float(text) if is_number else text


def _problem(cause: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=node.start_mark)

"""A YAML file of settings, as people write it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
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

    @property
    def is_in_a_run(self) -> bool:
        """Whether the file lies in a run folder, which may come from anyone."""
        return self.path.with_name("run.json").exists()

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
    try:
        root = (loader := _Loader(text)).get_single_node()
        nodes = [] if root is None else list(islice(_nodes(root, "", root, 0), _MAX_VALUES + 1))
        if len(nodes) > _MAX_VALUES:  # aliases can make a small file huge
            raise _problem(f"over {_MAX_VALUES:,} values", nodes[-1][1])
        values = {} if root is None else loader.construct_document(root)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the others come from tags
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise ConfigError(f"{path}:{line + 1}: not valid YAML ({cause}). Fix that line.") from error
    except RecursionError:
        raise ConfigError(f"{path} is nested over {_MAX_DEPTH} levels deep. Flatten it.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} should map settings to values, as a run's config.yaml does.")
    lines = {name: node.start_mark.line + 1 for name, node in nodes}
    for key, times in Counter(setting.key for setting in flattened(values)).items():
        if times > 1:  # once nested, and once with dots
            raise ConfigError(f"{path}:{lines.get(key, 1)}: {key} is given twice. Keep one.")
    # A section whose lines are all commented out is null to YAML.
    values = {name: value for name, value in values.items() if value is not None or name not in GROUPS}
    return YamlFile(path, values, lines)


class _Loader(yaml.SafeLoader):
    """Leaves as text what YAML 1.1 would misread, such as 010 (octal) and `no` (false). The schema converts it."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "0|-?[1-9][0-9]{0,30}",
    "float": r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9]|[0-9]+e[-+][0-9]+)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def _nodes(node: yaml.Node, name: str, place: yaml.Node, depth: int) -> Iterator[tuple[str, yaml.Node]]:
    """Yield each value's name, as in an override, and the node on its line. Put the keys in lower case."""
    if depth > _MAX_DEPTH:
        raise _problem(f"over {_MAX_DEPTH} levels", node)
    yield name, place
    prefix, seen = name and f"{name}.", set()
    for index, item in enumerate(node.value if isinstance(node, yaml.SequenceNode) else ()):
        yield from _nodes(item, f"{prefix}{index}", item, depth + 1)
    for key, item in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode):
            raise _problem("a key must be a name", key)
        if not key.tag.endswith(":merge"):
            key.tag = _Loader.DEFAULT_SCALAR_TAG
            key.value = key.value if prefix.startswith(_KEEPS_ITS_CASE) else key.value.strip().lower()
            if key.value in seen:  # PyYAML would keep the last
                raise _problem(f"{key.value} is given twice", key)
            seen.add(key.value)
        yield from _nodes(item, name if key.tag.endswith(":merge") else prefix + key.value, key, depth + 1)


def _problem(cause: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=node.start_mark)

"""How a family's parameters are named in someone else's checkpoints, as plain data for `checkpoints/` to interpret."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from longctx.config.settings import Settings


class Key(NamedTuple):
    """A foreign module, and the native ones that it holds stacked along their rows. `{i}` stands for a layer."""

    foreign: str
    native: tuple[str, ...]
    transposed: bool = False
    of_tensors: bool = False  # the names are those of tensors, not of modules with a weight and a bias


@dataclass(frozen=True)
class KeyTable:
    """Serves import and export. A module that no key mentions has the same name on both sides."""

    keys: tuple[Key, ...] = ()
    optional_prefix: str = ""  # some checkpoints hold the bare decoder, without this
    ignored: tuple[str, ...] = ()  # endings of the names of buffers, which we compute instead
    renamed_prefixes: tuple[tuple[str, str], ...] = ()  # (stored, ours), for a decoder inside a larger model
    unused_parts: tuple[str, ...] = ()  # the other modules of that larger model
    experts_apart: bool = False  # an export has three matrices for each expert, not two stacks for all

    def renamed(self, name: str) -> str:
        """The name that a stored tensor would have in the decoder alone."""
        matches = (new + name.removeprefix(old) for old, new in self.renamed_prefixes if name.startswith(old))
        return next(matches, name)


@dataclass(frozen=True)
class HfFormat:
    """One `model_type` of transformers."""

    model_type: str
    architecture: str
    table: KeyTable
    read_config: Callable[[Mapping[str, Any]], dict[str, Any]]
    write_config: Callable[[Any], dict[str, Any]]
    unsupported_reason: Callable[[Any], str | None]  # why this type cannot hold a model, if it cannot
    imposes_tokenizer: bool = False  # AutoTokenizer puts this type's own splitting rules on any vocabulary
    modeling_file: Path | None = None  # the code that an export carries, where transformers has no class
    unused_modules: Callable[[Any], Iterable[str]] = lambda config: ()  # a checkpoint may hold these all the same
    is_only_read: bool = False  # a multimodal type, of which longctx keeps the text model


def read_fields(source: Mapping[str, Any], fields: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    """Read settings by a table of native name -> (foreign name, foreign default)."""
    return {native: source.get(foreign, default) for native, (foreign, default) in fields.items()}


def write_fields(config: Settings, fields: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {foreign: getattr(config, native) for native, (foreign, _) in fields.items()}

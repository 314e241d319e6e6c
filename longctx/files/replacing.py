"""What --force may replace: an earlier result of the same kind, and nothing of the user's own."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import NamedTuple

from longctx.errors import CheckpointError, abridge
from longctx.files.writing import check_new_file, check_new_folder

_IN_A_MODEL = (
    *("config.json", "generation_config.json", "manifest.json", "modeling_yoco.py", "report.json", "report.png"),
    *("model.safetensors", "rank*.safetensors", "rest.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "longctx_adapter.json"),
    *("longctx_tokenizer.json", "tokenizer.json", "tokenizer.model", "tokenizer.tiktoken", "tokenizer_config.json"),
    *("added_tokens.json", "chat_template.jinja", "merges.txt", "special_tokens_map.json", "vocab.json"),
)
_IN_A_RUN = (
    *("run.json", "config.yaml", "metrics.jsonl", "loss.png", "validation.jsonl", "validation_records.jsonl"),
    *("checkpoints", "results", "tokenizer", "tensorboard", "csv", "wandb"),
)
_LEFT_BY_TOOLS = (".lock", ".*.longctx-partial", ".DS_Store")
_HEAD_BYTES = 256


class FileKind(NamedTuple):
    name: str
    start: bytes  # a pattern for a file's first bytes


PLOT = FileKind("a plot", rb"\x89PNG|%PDF|<\?xml")


def check_writable(destination: Path, *, force: bool, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse to replace anything without `force`. With it, replace only a model or a run that is not an input."""
    target = destination.expanduser().resolve()
    if target.exists() and not Path.cwd().is_relative_to(target):
        if not target.is_dir():
            raise CheckpointError(f"{destination} is a file, and the result is a folder. Name another.")
        if any(target.iterdir()):
            _check_holds_no_input(destination, target, inputs)
            _check_holds_a_result(destination, target)
    check_new_folder(destination, force=force)


def check_result_file(path: Path, kind: FileKind, *, force: bool) -> None:
    check_kind(path, kind)
    check_new_file(path, force=force)


def check_kind(path: Path, kind: FileKind) -> None:
    """Refuse a file that holds something else. It may be the command's own input, named by mistake."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not re.match(kind.start, head, re.DOTALL):
            raise CheckpointError(f"{path} holds something other than {kind.name}, and is left as it is. Name another.")


def plot_path(asked: Path | None, default: str, *, force: bool) -> Path:
    """Return where a plot goes. If none was `asked` for and the default name is taken, it gets a number."""
    path, numbers = asked or Path(default), count(2)
    while asked is None and not force and path.exists():
        path = path.with_stem(f"{Path(default).stem}-{next(numbers)}")
    check_result_file(path, PLOT, force=force)
    return path


def _check_holds_no_input(destination: Path, target: Path, inputs: Iterable[str | Path | None]) -> None:
    for source in filter(None, inputs):
        if Path(source).expanduser().resolve().is_relative_to(target):
            raise CheckpointError(f"{destination} holds the source {source}, which would be lost. Name another folder.")


def _check_holds_a_result(destination: Path, target: Path) -> None:
    is_run, has_weights = (target / "run.json").is_file(), any(target.glob("*.safetensors"))
    if not is_run and any(entry.is_dir() and entry.name[0] != "." for entry in target.iterdir()):
        raise CheckpointError(
            f"{destination} holds other folders, and is not one model or run. Name a folder inside it."
        )
    known = (*_LEFT_BY_TOOLS, *(_IN_A_RUN if is_run else _IN_A_MODEL if has_weights else ()))
    if others := [each.name for each in target.iterdir() if not any(fnmatchcase(each.name, name) for name in known)]:
        raise CheckpointError(
            f"{destination} holds {abridge(others)}, and --force replaces only a model or a run as longctx wrote it. "
            "Name another folder, or move those away."
        )

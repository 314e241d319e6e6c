"""A data set as the Hugging Face Hub stores it: a README.md, and files of records named after their split."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from longctx.data.readers import RECORD_READERS, format_of
from longctx.errors import DataError, abridge
from longctx.files import read_settings_text

log = logging.getLogger(__name__)

_CARD = "README.md"
_METADATA = ("dataset_info.json", "dataset_infos.json")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def dataset_files(folder: Path, files: Sequence[Path], split: str) -> list[Path]:
    """If the folder is a data set, those of its `files` that hold the records of `split`. Otherwise all of them."""
    records = [file for file in files if format_of(file) in RECORD_READERS and file.name not in _METADATA]
    if folder / _CARD not in files or not records:
        return list(files)
    header = _header(folder / _CARD)
    in_data = any(file.relative_to(folder).parts[0] == "data" for file in records)
    if not (header or in_data or len(records) == len(files) - 1):
        return list(files)
    if isinstance(configs := header.get("configs"), list) and len(configs) > 1:
        raise DataError(
            f"{folder / _CARD} lists {len(configs)} configurations of the data set, which may repeat each other. "
            f"Name the files of one, such as {records[0]}, or a glob."
        )

    words = {file: _words(file, folder) for file in records}
    by_split = {name: [file for file in records if own & words[file]] for name, own in _SPLIT_WORDS.items()}
    held_out = {*by_split["valid"], *by_split["test"]}
    chosen = by_split["train"] if split == "train" else by_split["valid"] or by_split["test"]
    chosen = chosen or [file for file in records if file not in held_out] or records
    left_out = [str(file.relative_to(folder)) for file in set(files) - set(chosen)]
    log.warning(
        "%s is a data set: read %s, and left out %s", folder, abridge(f.name for f in chosen), abridge(left_out)
    )
    return chosen


def _words(file: Path, folder: Path) -> set[str]:
    return set(re.findall(r"[a-z]+", str(file.relative_to(folder)).lower()))


def _header(card: Path) -> dict[str, object]:
    """The YAML between the two rules at the top of a card."""
    found = re.match(r"\s*---\n(.*?)\n---", read_settings_text(card), re.DOTALL)
    try:
        header = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, RecursionError, ValueError):  # then they were only rules
        return {}
    return header if isinstance(header, dict) else {}

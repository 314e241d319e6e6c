"""Checksums of all files of a run's checkpoint. A changed bit in a weight would otherwise train on unnoticed."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from longctx.errors import CheckpointError, abridge
from longctx.files import read_json_object, write_json

CHECKSUMS_FILE = "checksums.json"


def write_checksums(folder: Path) -> None:
    write_json(folder / CHECKSUMS_FILE, _checksums(folder))


def check_checksums(folder: Path) -> None:
    """Refuse a folder in which a file is missing or has changed. Files that were added later do not count."""
    then, now = read_json_object(folder / CHECKSUMS_FILE), _checksums(folder)
    if missing := then.keys() - now.keys():
        raise CheckpointError(f"It lacks {abridge(missing)}.")
    if changed := [name for name in then if then[name] != now[name]]:
        raise CheckpointError(f"The checksum of {abridge(changed)} has changed.")


def _checksums(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        return {str(path.relative_to(folder)): crc for path, crc in zip(files, pool.map(_crc, files), strict=True)}


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc

"""Polar Sparsity's routers: a folder of files for each kind, and CSV files of each layer's k."""

import csv
import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from longctx.checkpoints.checkpoint import Checkpoint, parameter_shapes
from longctx.checkpoints.weights import Weights, check_weights, read_weights
from longctx.errors import CheckpointError, ConfigError, DataError, abridge
from longctx.files import read_text
from longctx.models.sparse.config import check_routable, sparse_of

log = logging.getLogger(__name__)

_COLUMNS = ("layer", "batch_size", "optimal_k")


class RouterFolders(NamedTuple):
    mlp: Path | None = None
    attn: Path | None = None
    topk: Path | None = None


def import_routers(checkpoint: Checkpoint, folders: RouterFolders, overrides: Sequence[str]) -> Checkpoint:
    """Add the routers, and then apply `overrides`."""
    check_routable(checkpoint.config)
    if folders.topk and not folders.mlp:
        raise ConfigError("--topk says how many neurons the MLP routers choose. Give --mlp-routers too, or drop it.")
    layers = checkpoint.config.n_layers
    files = {
        "mlp_router": _layer_files(folders.mlp, "mlp_router", layers) if folders.mlp else [],
        "mha_router": _layer_files(folders.attn, "attn_router", layers) if folders.attn else [],
    }
    found = {kind: [read_weights(path) for path in paths] for kind, paths in files.items()}
    ranks = [
        own["fc1.weight"].shape[0] for own in found["mlp_router"] if "fc1.weight" in own and own["fc1.weight"].shape
    ]
    settings = {
        "attn_router": folders.attn is not None,
        "attn_recipe": "published",
        "mlp_router": folders.mlp is not None,
        "mlp_low_rank_dim": max(ranks, key=ranks.count, default=None),
        "mlp_topk": read_topk(folders.topk, layers) if folders.topk else {},
    }
    # With all heads at first, since a model of few heads needs the override to have any.
    dense = checkpoint.with_settings({"sparse": None}).with_settings({"sparse": settings | {"attn_topk": 1}})
    dense = dense.with_overrides(["model.sparse.attn_topk=null", *overrides])
    if (sparse := sparse_of(dense.config)) is None:
        raise ConfigError("model.sparse=null would leave the routers out. Drop it, or drop the routers.")
    config = dense.config.replace(sparse=sparse.replace(trained=True))
    shapes, added = parameter_shapes(config), Weights()
    for kind, paths in files.items():
        for layer, (path, own) in enumerate(zip(paths, found[kind], strict=True)):
            prefix = f"layers.{layer}.{kind}."
            expected = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
            check_weights(own, expected, f"layer {layer}'s router, {path},")
            added |= {prefix + name: lazy for name, lazy in own.items()}
    config.check_decodable()
    return dense.with_config(config, added)


def _matching(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The files whose names match, each with the number in its name."""
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder. Give the folder that holds the routers' files.")
    matches = {path: re.fullmatch(pattern, path.name, re.IGNORECASE) for path in sorted(folder.iterdir())}
    if others := [path.name for path, match in matches.items() if match is None]:
        log.info("%s: not reading %s", folder, abridge(others))
    return [(int(match[1]), path) for path, match in matches.items() if match]


def _layer_files(folder: Path, stem: str, layers: int) -> list[Path]:
    files: dict[int, Path] = {}
    for layer, path in _matching(folder, rf"{stem}_(\d+)(?:\D.*)?\.pt"):
        if layer in files:
            raise CheckpointError(
                f"{folder} has two files for layer {layer}: {files[layer].name} and {path.name}. Remove one."
            )
        if layer >= layers:
            raise CheckpointError(
                f"{path} is for layer {layer}, and the model has {layers} layers. Give its own routers."
            )
        files[layer] = path
    if missing := [layer for layer in range(layers) if layer not in files]:
        raise CheckpointError(
            f"The router file is missing for {_layers(missing)}: {folder} has no {stem}_{missing[0]}-*.pt. "
            "Every layer needs one."
        )
    return [files[layer] for layer in range(layers)]


def read_topk(folder: Path, layers: int) -> dict[int, list[int]]:
    tables: dict[int, list[int]] = {}
    for batch, path in _matching(folder, r"mlp_router_configs_bsize_0*([1-9]\d*)\.csv"):
        if batch in tables:
            raise DataError(f"{folder} has two files for batch size {batch}. Remove one.")
        tables[batch] = _read_table(path, batch, layers)
    if not tables:
        raise DataError(
            f"{folder} has no mlp_router_configs_bsize_B.csv, for any batch size B. Give a folder that has."
        )
    return dict(sorted(tables.items()))


def _read_table(path: Path, batch: int, layers: int) -> list[int]:
    text = read_text(path)
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DataError(f"{path}:{reader.line_num}: not valid CSV ({error}). Fix that line.") from error
    named = ([re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells] for _, cells in rows)
    headers = (each for each in enumerate(named) if each[1].count("layer") == each[1].count("optimal_k") == 1)
    first, names = next(headers, (None, []))
    if first is None:
        raise DataError(f"{path}:1: the header is missing. It should be {','.join(_COLUMNS)}.")
    if first:
        log.info("%s: the table starts at line %d", path, rows[first][0])
    counts: dict[int, int] = {}
    for line, cells in rows[first + 1 :]:
        if any(cells[len(names) :]):
            raise DataError(f"{path}:{line}: {len(cells)} values under {len(names)} names. Fix that line.")
        row = dict(zip(names, cells, strict=False))
        layer, k = (_whole_number(row.get(name, ""), name, f"{path}:{line}") for name in ("layer", "optimal_k"))
        if row.get("batch_size") and _whole_number(row["batch_size"], "batch_size", f"{path}:{line}") != batch:
            log.warning(
                "%s:%d: batch_size is %s, and the file's name decides: %d.", path, line, row["batch_size"], batch
            )
        faults = {
            "is given twice": layer in counts,
            "has k = 0": not k,
            f"is not one of the model's {layers}": layer >= layers,
        }
        if cause := next(filter(faults.get, faults), None):
            raise DataError(f"{path}:{line}: layer {layer} {cause}. Fix that line.")
        counts[layer] = k
    if missing := [layer for layer in range(layers) if layer not in counts]:
        raise DataError(f"{path}: the row is missing for {_layers(missing)}. Every layer needs one, counting from 0.")
    return [counts[layer] for layer in range(layers)]


def _whole_number(cell: str, name: str, place: str) -> int:
    # Not 1.000, which may be a thousand.
    if (found := re.fullmatch(r"([0-9]{1,9})(?:[.,]0{1,2})?", cell)) is None:
        raise DataError(f"{place}: {name} is {cell!r}, not a whole number. Fix that line.")
    return int(found[1])


def _layers(numbers: list[int]) -> str:
    return abridge(f"layer {number}" for number in numbers)

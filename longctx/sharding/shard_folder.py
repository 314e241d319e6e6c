"""A shard folder: rank0.safetensors and so on, a manifest and the tokenizer."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt

from longctx.checkpoints.checkpoint import Checkpoint, checked_generation
from longctx.checkpoints.checksums import checked_on_reading, write_with_checksums
from longctx.checkpoints.weights import Weights, read_metadata, read_weights
from longctx.config.settings import Settings
from longctx.errors import CheckpointError, abridge
from longctx.files import naming_file, plain_names, read_versioned, write_json
from longctx.models.registry import meta_model, parse_model_config
from longctx.sharding.layouts import ShardLayout, shard_layout
from longctx.tokenizers import tokenizer_in

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_REST_FILE = "rest.safetensors"


class _Manifest(Settings):
    layout: str
    world_size: PositiveInt
    model: dict[str, Any]
    generation: Annotated[dict[str, Any], AfterValidator(checked_generation)]
    # A CRC-32 for each tensor of each file, so that a rank can check just what it reads.
    checksums: dict[str, dict[str, int]]


def write_shards(checkpoint: Checkpoint, folder: Path, name: str, layout: ShardLayout) -> None:
    files = {_file_of(rank): layout.split(checkpoint.weights, rank) for rank in range(layout.ranks)}
    if rest := layout.rest(checkpoint.weights):
        files[_REST_FILE] = rest
    checksums = {file: write_with_checksums(folder / file, own, {"name": file}) for file, own in files.items()}
    checkpoint.save_tokenizer(folder)
    settings = {"model": checkpoint.config.stored(), "generation": dict(checkpoint.generation)}
    manifest = _Manifest(layout=name, world_size=layout.ranks, checksums=checksums, **settings)
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest.to_dict()})


def read_shards(folder: Path) -> Checkpoint:
    """The whole model. Each tensor is joined from its parts as it is read."""
    manifest = _read_manifest(folder)
    if missing := [name for name in manifest.checksums if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} lacks {abridge(missing)}. Copy the whole folder, or shard the model again.")
    files = [_read(folder, _file_of(rank), manifest) for rank in range(manifest.world_size)]
    with naming_file(folder / MANIFEST):
        config = parse_model_config(manifest.model)
        layout = shard_layout(manifest.layout, meta_model(config), manifest.world_size)
    parts = [layout.native_parts(file, rank, folder / _file_of(rank)) for rank, file in enumerate(files)]
    weights = layout.merge(parts, _read(folder, _REST_FILE, manifest) if layout.unsharded_rows else {})
    return Checkpoint(str(folder), config, weights, lambda: tokenizer_in(folder), manifest.generation)


def own_file(folder: Path, rank: int, ranks: int) -> Weights | None:
    """The file that holds just this rank's part under tensor parallelism, if `folder` has one."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = _read_manifest(folder)
    fits = (manifest.layout, manifest.world_size) == ("tensor", ranks)
    return _read(folder, _file_of(rank), manifest) if fits else None


def _file_of(rank: int) -> str:
    return f"rank{rank}.safetensors"


def _read_manifest(folder: Path) -> _Manifest:
    with naming_file(folder / MANIFEST):
        manifest = _Manifest.parse(read_versioned(folder / MANIFEST, FORMAT_VERSION))
    plain_names(manifest.checksums, folder / MANIFEST)
    return manifest


def _read(folder: Path, file: str, manifest: _Manifest) -> Weights:
    path = folder / file
    weights = read_weights(path)
    if (written_as := read_metadata(path).get("name", file)) != file:
        raise CheckpointError(f"{path} was written as {written_as}. Give each shard its own name back.")
    return checked_on_reading(weights, manifest.checksums.get(file, {}), path)

"""`convert`, `shard` and `merge`. Each streams tensor by tensor, and its result appears whole or not at all."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.huggingface import write_hf
from longctx.checkpoints.native import WEIGHTS_FILE, write_native
from longctx.checkpoints.polar_routers import RouterFolders, import_routers
from longctx.checkpoints.runs import run_of
from longctx.checkpoints.yoco_original import PARAMS_FILE, read_yoco
from longctx.display.units import format_bytes
from longctx.errors import CheckpointError, ConfigError, ResourceError
from longctx.files import check_writable, new_folder
from longctx.files.hub import Hub
from longctx.loading.sources import open_checkpoint, open_with, paths_read
from longctx.models.base import LanguageModel
from longctx.models.quantization import is_storable
from longctx.models.registry import meta_model
from longctx.sharding import ranks
from longctx.sharding.layouts import shard_layout
from longctx.sharding.shard_folder import MANIFEST, read_shards, write_shards
from longctx.system.hardware import free_disk
from longctx.tasks.selection import select
from longctx.tokenizers import Tokenizer


@dataclass(frozen=True)
class Written:
    path: Path
    family: str
    tensors: int
    bytes: int


def hf_to_native(
    source: str, destination: Path | None, overrides: Sequence[str], hub: Hub, routers: RouterFolders, *, force: bool
) -> Written:
    destination = _checked(source, destination, "native", overrides, force, *routers)
    if any(routers):
        return save_checkpoint(
            import_routers(open_checkpoint(source, hub).merged(), routers, overrides), destination, force=force
        )
    return save_checkpoint(open_with(source, overrides, hub), destination, force=force)


def run_to_native(source: Path, destination: Path | None, overrides: Sequence[str], *, force: bool) -> Written:
    if run_of(source.expanduser()) is None:
        raise CheckpointError(f"{source} is no run, and no checkpoint of one. For other models, use hf-to-native.")
    destination = _checked(str(source), destination, "native", overrides, force)
    return save_checkpoint(open_with(source, overrides), destination, force=force)


def native_to_hf(
    source: str, destination: Path | None, overrides: Sequence[str], *, with_tokenizer: bool, force: bool
) -> Written:
    destination = _checked(source, destination, "hf", overrides, force)
    checkpoint = open_with(source, overrides)
    if not with_tokenizer:
        checkpoint = replace(checkpoint, open_tokenizer=lambda: None)
    return save_checkpoint(checkpoint, destination, force=force, write=partial(write_hf, remote_code=True))


def yoco_to_native(
    source: Path,
    destination: Path | None,
    overrides: Sequence[str],
    weights: Path | None,
    tokenizer: str | None,
    *,
    force: bool,
) -> Written:
    folder = source.parent if source.is_file() else source
    if source.is_file() and source.name != PARAMS_FILE:
        weights = weights or source
    destination = _checked(str(folder), destination, "native", overrides, force, weights, tokenizer)
    return save_checkpoint(read_yoco(folder, weights, tokenizer).with_overrides(overrides), destination, force=force)


def quantize(source: str, destination: Path | None, overrides: Sequence[str], *, force: bool) -> Written:
    checkpoint = open_with(source, overrides)
    name = checkpoint.config.quantization
    if not is_storable(checkpoint.config):
        raise ConfigError(f"model.quantization={name} cannot be stored. Give model.quantization=int8 or int4.")
    destination = _checked(source, destination, name, overrides, force)
    if checkpoint.adapter is not None:  # merge it into the base that it was trained on, and quantize the sum
        own = [each for each in overrides if not each.startswith("model.quantization=")]
        checkpoint = open_with(source, own).merged().with_settings({"quantization": name})
    written = save_checkpoint(checkpoint, destination, force=force, write=partial(write_native, quantized=True))
    return replace(written, bytes=(destination.expanduser() / WEIGHTS_FILE).stat().st_size)


def shard(
    source: str | None, destination: Path | None, overrides: Sequence[str], world_size: int, layout: str, *, force: bool
) -> Written:
    checkpoint = select(source, overrides)
    shards = shard_layout(layout, meta_model(checkpoint.config), world_size)
    destination = _checked(checkpoint.name, destination or Path(f"shards-{world_size}"), "", overrides, force, source)
    return save_checkpoint(
        checkpoint, destination, force=force, write=partial(write_shards, name=layout, layout=shards)
    )


def merge(shards: Path, destination: Path, *, force: bool) -> Written:
    if not (shards / MANIFEST).is_file():
        raise CheckpointError(f"{shards} has no {MANIFEST}. Give a folder that `longctx shard` wrote.")
    return save_checkpoint(read_shards(shards), _checked(str(shards), destination, "", [], force), force=force)


def save_checkpoint(
    checkpoint: Checkpoint, destination: Path, *, force: bool, write: Callable[[Checkpoint, Path], None] = write_native
) -> Written:
    check_writable(destination, force=force)
    checkpoint = checkpoint.merged()
    if checkpoint.nbytes > (free := free_disk(destination)):
        raise ResourceError(
            f"{destination} needs {format_bytes(checkpoint.nbytes)} of disk, and {format_bytes(free)} is free there. "
            "Free some space, or name a folder on another disk."
        )
    with new_folder(destination, force=force) as folder:
        write(checkpoint, folder)
    return Written(destination, checkpoint.config.family, len(checkpoint.weights), checkpoint.nbytes)


def _checked(
    source: str,
    destination: Path | None,
    suffix: str,
    overrides: Sequence[str],
    force: bool,
    *inputs: str | Path | None,
) -> Path:
    destination = destination or Path(f"{Path(source).resolve().name.removesuffix('-native')}-{suffix}")
    check_writable(destination, force=force, inputs=chain(inputs, paths_read(source, overrides)))
    return destination


def save(
    model: LanguageModel, path: str | os.PathLike[str], tokenizer: Tokenizer | None = None, *, force: bool = False
) -> None:
    """Write a native checkpoint, which `load` and every command open. It appears whole or not at all.

    An adapter is merged in. If the model is sharded, every rank must call this.

    Args:
        model: from `load`, or the `model` of one of our LightningModules.
        path: the folder to write.
        tokenizer: stored beside the weights, so that the commands can read text.
        force: replace a model that is there.
    """
    from longctx.loading.snapshot import checkpoint_of, is_sharded  # DTensor is slow to import

    write = partial(
        save_checkpoint, replace(checkpoint_of(model), open_tokenizer=lambda: tokenizer), Path(path), force=force
    )
    if is_sharded(model):
        ranks.on_rank_zero(write)
    elif ranks.rank() == 0:
        write()

"""`convert`, `shard` and `merge`. Each streams tensor by tensor, and its result appears whole or not at all."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.huggingface import write_hf
from longctx.checkpoints.native import write_native
from longctx.checkpoints.polar_routers import RouterFolders, import_routers
from longctx.checkpoints.quantized import packed_bytes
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

_Write = Callable[[Checkpoint, Path], None]


@dataclass(frozen=True)
class Written:
    path: Path
    family: str
    tensors: int
    bytes: int


class Target(NamedTuple):
    """Where a result goes, and under which settings."""

    folder: Path | None  # None is named after the source
    overrides: Sequence[str]
    force: bool

    def writer(self, source: str, suffix: str, *inputs: str | Path | None) -> Callable[..., Written]:
        """Check the folder before any work, and return a `save_checkpoint` that writes to it."""
        folder = self.folder or Path(f"{Path(source).resolve().name.removesuffix('-native')}-{suffix}")
        check_writable(folder, force=self.force, inputs=chain(inputs, paths_read(source, self.overrides)))
        return partial(save_checkpoint, destination=folder, force=self.force)


def hf_to_native(source: str, target: Target, hub: Hub, routers: RouterFolders) -> Written:
    save = target.writer(source, "native", *routers)
    if any(routers):
        return save(import_routers(open_checkpoint(source, hub).merged(), routers, target.overrides))
    return save(open_with(source, target.overrides, hub))


def run_to_native(source: Path, target: Target) -> Written:
    if run_of(source.expanduser()) is None:
        raise CheckpointError(f"{source} is no run, and no checkpoint of one. For other models, use hf-to-native.")
    return target.writer(str(source), "native")(open_with(source, target.overrides))


def native_to_hf(source: str, target: Target, *, with_tokenizer: bool) -> Written:
    save, checkpoint = target.writer(source, "hf"), open_with(source, target.overrides)
    if not with_tokenizer:
        checkpoint = replace(checkpoint, open_tokenizer=lambda: None)
    return save(checkpoint, write=partial(write_hf, remote_code=True))


def yoco_to_native(source: Path, target: Target, weights: Path | None, tokenizer: str | None) -> Written:
    folder = source.parent if source.is_file() else source
    if source.is_file() and source.name != PARAMS_FILE:
        weights = weights or source
    save = target.writer(str(folder), "native", weights, tokenizer)
    return save(read_yoco(folder, weights, tokenizer).with_overrides(target.overrides))


def quantize(source: str, target: Target) -> Written:
    checkpoint = open_with(source, target.overrides)
    name = checkpoint.config.quantization
    if not is_storable(checkpoint.config):
        raise ConfigError(f"model.quantization={name} cannot be stored. Give model.quantization=int8 or int4.")
    save = target.writer(source, name)
    if checkpoint.adapter is not None:  # merge it into the base that it was trained on, and quantize the sum
        own = [each for each in target.overrides if not each.lstrip("+").startswith("model.quantization=")]
        checkpoint = open_with(source, own).merged().with_settings({"quantization": name})
    return save(checkpoint, write=partial(write_native, quantized=True), nbytes=packed_bytes(checkpoint))


def shard(source: str | None, target: Target, world_size: int, layout: str | None) -> Written:
    checkpoint = select(source, target.overrides)
    layout = layout or ("flat" if checkpoint.config.extra_parts else "tensor")
    shards = shard_layout(layout, meta_model(checkpoint.config), world_size)
    save = target.writer(checkpoint.name, "shards", source)
    return save(checkpoint, write=partial(write_shards, name=layout, layout=shards))


def merge(shards: Path, target: Target) -> Written:
    if not (shards / MANIFEST).is_file():
        raise CheckpointError(f"{shards} has no {MANIFEST}. Give a folder that `longctx shard` wrote.")
    return target.writer(str(shards), "native")(read_shards(shards))


def save_checkpoint(
    checkpoint: Checkpoint, destination: Path, *, force: bool, write: _Write = write_native, nbytes: int | None = None
) -> Written:
    """`nbytes` is the size of the tensors that `write` stores, where that is not the checkpoint's own."""
    check_writable(destination, force=force)
    checkpoint = checkpoint.merged()
    nbytes = nbytes or checkpoint.nbytes
    if nbytes > (free := free_disk(destination)):
        raise ResourceError(
            f"{destination} needs {format_bytes(nbytes)} of disk, and {format_bytes(free)} is free there. "
            "Free some space, or name a folder on another disk."
        )
    with new_folder(destination, force=force) as folder:
        write(checkpoint, folder)
    return Written(destination, checkpoint.config.family, len(checkpoint.weights), nbytes)


def save(
    model: LanguageModel, path: str | os.PathLike[str], tokenizer: Tokenizer | None = None, *, force: bool = False
) -> None:
    """Write a native checkpoint, which `load` and every command open. It appears whole or not at all.

    An adapter is merged in, and a model whose code was changed is refused. If it is sharded, every rank must call this.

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

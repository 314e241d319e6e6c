"""A cache in a file, which knows the model that made it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longctx.cache import Cache
from longctx.checkpoints import migrations
from longctx.checkpoints.cache_file import CACHE_FILE, FORMAT_VERSION, read_header, read_tensors, write_cache_file
from longctx.checkpoints.identity import differences, identity
from longctx.errors import CheckpointError, abridge
from longctx.files import check_kind
from longctx.models.base import LanguageModel


def save_cache(
    model: LanguageModel,
    cache: Cache,
    path: str | os.PathLike[str],
    *,
    notes: Mapping[str, Any] | None = None,
    force: bool = False,
) -> None:
    """Write a cache to a file, which appears whole or not at all, and which only its owner can read.

    Args:
        model: the model that filled the cache. No other will open the file.
        cache: the cache, which is left as it is.
        path: the file to write.
        notes: JSON values to keep in its header.
        force: replace a saved cache that is there.
    """
    check_kind(Path(path), CACHE_FILE)
    write_cache_file(Path(path), identity(model), cache.parts(), notes, force)


def load_cache(model: LanguageModel, path: str | os.PathLike[str], capacity: int | None = None) -> Cache:
    """Read a cache to go on from. Each call gives a fresh one, and the file never changes.

    Args:
        model: the model that filled the cache.
        path: a file that `save_cache` wrote.
        capacity: the most tokens that a row will hold, to allocate once. By default the cache grows.
    """
    path = Path(path)
    header = read_header(path)
    if is_current := header.format_version == FORMAT_VERSION:
        differing = differences(header.model, identity(model))
    else:
        differing = migrations.differences_v1(header.model, migrations.identity_v1(model))
    # Routers act only in decoding, so they may be turned on or off after a prompt has been read.
    if differing := [name for name in differing if name != "sparse"]:
        raise CheckpointError(
            f"{path} was made by another model: the two differ in {abridge(differing)}. "
            "Use that model with the same settings, or read the text again with this one."
        )
    cache = model.new_cache(capacity)
    cache.load_state_dict(
        read_tensors(path, header) if is_current else migrations.saved_cache_v1(model, path), model.device
    )
    return cache

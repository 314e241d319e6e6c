"""Telling the kinds of MODEL apart by their content."""

import os
from pathlib import Path

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.huggingface import download, read_hf, read_hf_config
from longctx.checkpoints.native import CONFIG_FILE, read_native
from longctx.checkpoints.runs import Run
from longctx.checkpoints.yoco_original import PARAMS_FILE, read_yoco
from longctx.data.hub import Hub, looks_like_hub_id
from longctx.errors import CheckpointError
from longctx.files import read_json_object
from longctx.models.config import ModelConfig
from longctx.sharding.shard_folder import MANIFEST, read_shards

ModelSource = str | os.PathLike[str]


def open_checkpoint(source: ModelSource, hub: Hub | None = None) -> Checkpoint:
    """Open a native checkpoint, a run or shard folder, a Hugging Face id or folder, or an original YOCO one."""
    if is_remote(source):
        return read_hf(download(str(source), hub or Hub()), str(source))
    folder = Path(source).expanduser()
    if Run(folder).manifest.is_file():
        return read_native(Run(folder).newest_checkpoint())
    if (folder / CONFIG_FILE).is_file():
        return read_native(folder) if "format_version" in read_json_object(folder / CONFIG_FILE) else read_hf(folder)
    if (folder / MANIFEST).is_file():
        return read_shards(folder)
    if (folder / PARAMS_FILE).is_file():
        return read_yoco(folder)
    if folder.is_file():
        raise CheckpointError(f"{source} is a file, and a model is a folder. Give the folder, {folder.parent}.")
    problem = f"has no {CONFIG_FILE}, run.json, {MANIFEST} or {PARAMS_FILE}" if folder.is_dir() else "does not exist"
    raise CheckpointError(f"{source} {problem}. Give a checkpoint, a run folder, or a Hugging Face id or folder.")


def peek_config(source: ModelSource) -> ModelConfig:
    """A model's settings, without downloading its weights."""
    if is_remote(source):
        return read_hf_config(download(str(source), Hub(), weights=False))[0]
    return open_checkpoint(source).config


def is_remote(source: ModelSource) -> bool:
    return isinstance(source, str) and not Path(source).expanduser().exists() and looks_like_hub_id(source)

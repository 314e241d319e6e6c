"""Telling the kinds of MODEL apart by their content."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.foreign_quantized import gguf_refusal, refuse_gguf
from longctx.checkpoints.huggingface import PEFT_CONFIG, download, read_hf, read_hf_config
from longctx.checkpoints.native import CONFIG_FILE, read_native
from longctx.checkpoints.peft_folder import base_of, base_revision, is_own_base, read_adapter
from longctx.checkpoints.runs import Run
from longctx.checkpoints.yoco_original import PARAMS_FILE, read_yoco
from longctx.config.overrides import parse_overrides
from longctx.config.presets import presets
from longctx.errors import CheckpointError, DataError
from longctx.files import read_json_object
from longctx.files.hub import Hub, looks_like_hub_id
from longctx.models.config import ModelConfig
from longctx.sharding.shard_folder import MANIFEST, read_shards
from longctx.system.imports import check_named
from longctx.tokenizers import Tokenizer, open_tokenizer

ModelSource = str | os.PathLike[str]
_PRESET_ON_THE_HUB = "gpt2"


def open_checkpoint(source: ModelSource, hub: Hub | None = None, *, bases: tuple[Path, ...] = ()) -> Checkpoint:
    """Open a native checkpoint, a run or shard folder, an adapter, a Hugging Face model, or an original YOCO one.

    `bases` are the adapters that have led here, each by naming its base.
    """
    folder = _folder_of(source, hub)
    try:
        return _open_folder(source, folder, hub, bases)
    except (CheckpointError, DataError) as error:
        run = Run(Path(source).expanduser())
        if len(steps := run.steps()) < 2:
            raise
        raise CheckpointError(f"{error}\nThe checkpoint before it is {run.checkpoint(steps[-2])}.") from error


def _open_folder(source: ModelSource, folder: Path, hub: Hub | None, bases: tuple[Path, ...]) -> Checkpoint:
    name = str(source if is_remote(source) else folder)
    if (folder / PEFT_CONFIG).is_file() and folder.resolve() not in bases:
        return _adapter_on_its_base(folder, name, hub, (*bases, folder.resolve()))
    if is_remote(source):
        return read_hf(folder, name)
    if (folder / CONFIG_FILE).is_file():
        return read_native(folder) if "format_version" in read_json_object(folder / CONFIG_FILE) else read_hf(folder)
    if (folder / MANIFEST).is_file():
        return read_shards(folder)
    if (folder / PARAMS_FILE).is_file():
        return read_yoco(folder)
    refuse_gguf(folder)
    if folder.is_file():
        raise CheckpointError(f"{source} is a file, and a model is a folder. Give the folder, {folder.parent}.")
    if folder.suffix == ".gguf" and not folder.exists():
        raise gguf_refusal(str(source))
    lacking = f"{source} has no {CONFIG_FILE}, run.json, {MANIFEST} or {PARAMS_FILE}"
    problem = lacking if folder.is_dir() else f"There is no such folder: {source} does not exist"
    raise CheckpointError(f"{problem}. Give a checkpoint, a run folder, or a Hugging Face id or folder.")


def open_with(source: ModelSource, overrides: Sequence[str], hub: Hub | None = None) -> Checkpoint:
    """Open a MODEL and apply overrides, of which `adapter.path` puts an adapter on it."""
    opened, parsed = open_checkpoint(source, hub), parse_overrides(overrides)
    if (path := dict(parsed).get("adapter.path")) is not None:
        if not ((folder := _folder_of(path, hub)) / PEFT_CONFIG).is_file():
            raise CheckpointError(f"adapter.path={path} has no {PEFT_CONFIG}. Give a LoRA run, or a folder of peft's.")
        opened = read_adapter(folder, opened.merged(), path if is_remote(path) else str(folder), transplanted=True)
    opened = opened.with_overrides(
        [text for text, (key, _) in zip(overrides, parsed, strict=True) if key != "adapter.path"]
    )
    for setting, path in opened.config.import_paths.items():
        check_named(setting, path)
    return opened


def paths_read(source: ModelSource | None, overrides: Sequence[str] = ()) -> Iterator[str]:
    """All that `open_with` reads on this machine, an adapter's bases included."""
    yield from (value for key, value in parse_overrides(overrides) if key in ("adapter.path", "tokenizer.path"))
    seen = set()
    while source is not None and not is_remote(source) and (folder := _folder_of(source, None)) not in seen:
        yield str(source)
        seen.add(folder)
        source = base_of(folder) if (folder / PEFT_CONFIG).is_file() else None


def peek_config(source: ModelSource) -> ModelConfig:
    """A model's settings, without downloading its weights."""
    folder = without_weights(source)
    return read_hf_config(folder)[0] if folder else open_checkpoint(source).merged().config


def peek_dtype(source: ModelSource) -> torch.dtype:
    """The dtype in which a model is loaded unless `model.dtype` is set. For one on the Hub, its config has to tell."""
    if (folder := without_weights(source)) is None:
        return open_checkpoint(source).merged().dtype
    config = read_json_object(folder / CONFIG_FILE)
    named = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    return named.get(str(config.get("dtype") or config.get("torch_dtype")), torch.float32)


def without_weights(source: ModelSource) -> Path | None:
    """The settings and the tokenizer of a model on the Hub. None for a folder here, and for an adapter."""
    folder = _download(str(source), Hub(), weights=False) if is_remote(source) else None
    return None if folder is None or (folder / PEFT_CONFIG).is_file() else folder


def is_remote(source: ModelSource) -> bool:
    return isinstance(source, str) and not Path(source).expanduser().exists() and looks_like_hub_id(source)


def lasting_name(source: str) -> str:
    """A name for the MODEL that holds in any working directory."""
    return source if is_remote(source) else str(Path(source).expanduser().absolute())


def _folder_of(source: ModelSource, hub: Hub | None) -> Path:
    if is_remote(source):
        return _download(str(source), hub or Hub())
    run = Run(Path(source).expanduser())
    return run.newest_checkpoint() if run.manifest.is_file() else run.folder


def _download(name: str, hub: Hub, *, weights: bool = True) -> Path:
    if name in presets("model") and name != _PRESET_ON_THE_HUB:
        raise CheckpointError(
            f"There is no such folder as {name}. That is a preset, which has no weights: train it with `longctx train "
            f"model={name}`, or write it untrained with `longctx init --out FOLDER model={name}`."
        )
    if name.endswith(".gguf"):
        raise gguf_refusal(name)
    return download(name, hub, weights=weights)


def _adapter_on_its_base(folder: Path, name: str, hub: Hub | None, bases: tuple[Path, ...]) -> Checkpoint:
    advice = f"Give the base as the model, with the override adapter.path={name}."
    try:
        # The caller's revision is one of the adapter's repository. The adapter names that of its base.
        base_hub = replace(hub or Hub(), revision=base_revision(folder))
        base = open_checkpoint(base_of(folder), base_hub, bases=bases).merged()
    except CheckpointError as error:
        raise CheckpointError(f"{name} is an adapter, and its base cannot be opened. {error}\n{advice}") from None
    adapted = read_adapter(folder, base, name)
    if not is_own_base(folder, adapted):
        raise CheckpointError(f"{base.name} no longer has the weights that {name} was trained on.\n{advice}")
    return adapted


def load_tokenizer(source: ModelSource) -> Tokenizer:
    """Load the tokenizer of `source`, which is anything that `load` takes. No weights are downloaded."""
    folder = without_weights(source)
    return open_tokenizer(str(folder)) if folder else open_checkpoint(source).tokenizer()

"""The native format: config.json, model.safetensors and the tokenizer, in one folder."""

from pathlib import Path

from longctx.checkpoints.checkpoint import Checkpoint, checked_generation
from longctx.checkpoints.weights import read_weights, write_weights
from longctx.files import interpreting, read_versioned, write_json
from longctx.models.registry import parse_model_config
from longctx.tokenizers import tokenizer_in

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def read_native(folder: Path) -> Checkpoint:
    header = read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)
    with interpreting(folder / CONFIG_FILE):
        config, generation = parse_model_config(header["model"]), checked_generation(header.get("generation", {}))
        return Checkpoint(
            str(folder), config, read_weights(folder / WEIGHTS_FILE), lambda: tokenizer_in(folder), generation
        )


def write_native(checkpoint: Checkpoint, folder: Path) -> None:
    """Fill an empty folder. Callers get it from `new_folder`, which makes the result appear whole."""
    assert checkpoint.adapter is None, "merge it first"
    if (tokenizer := checkpoint.open_tokenizer()) is not None:
        tokenizer.save(folder)
    write_weights(folder / WEIGHTS_FILE, checkpoint.weights)
    header = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.config.stored(),
        "generation": checkpoint.generation,
    }
    write_json(folder / CONFIG_FILE, header)

"""The native format: config.json, model.safetensors and the tokenizer, in one folder."""

from pathlib import Path

from longctx.checkpoints import migrations
from longctx.checkpoints.checkpoint import Checkpoint, checked_generation, parameter_shapes
from longctx.checkpoints.checksums import checked_on_reading, write_with_checksums
from longctx.checkpoints.quantized import pack_weights, unpack_weights
from longctx.checkpoints.weights import read_weights
from longctx.files import interpreting, naming_file, read_versioned, write_json
from longctx.models.registry import parse_model_config
from longctx.tokenizers import tokenizer_in

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def read_native(folder: Path) -> Checkpoint:
    header, path = (
        migrations.checkpoint_header(read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)),
        folder / WEIGHTS_FILE,
    )
    with interpreting(folder / CONFIG_FILE):
        settings, generation = dict(header["model"]), dict(header.get("generation", {}))
        checksums = None if header["checksums"] is None else dict(header["checksums"])
    with naming_file(folder / CONFIG_FILE):
        config, generation, weights = parse_model_config(settings), checked_generation(generation), read_weights(path)
        if checksums is not None:
            weights = checked_on_reading(weights, checksums, path)
        weights = unpack_weights(weights, parameter_shapes(config), folder) if config.is_quantized else weights
        return Checkpoint(str(folder), config, weights, lambda: tokenizer_in(folder), generation)


def write_native(checkpoint: Checkpoint, folder: Path, *, quantized: bool = False) -> None:
    """Fill an empty folder. Callers get it from `new_folder`, which makes the result appear whole."""
    assert checkpoint.adapter is None, "merge it first"
    checkpoint.save_tokenizer(folder)
    weights = pack_weights(checkpoint) if quantized else checkpoint.weights
    header = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.config.stored() | ({"quantization": checkpoint.config.quantization} if quantized else {}),
        "generation": checkpoint.generation,
        "checksums": write_with_checksums(folder / WEIGHTS_FILE, weights),
    }
    write_json(folder / CONFIG_FILE, header)

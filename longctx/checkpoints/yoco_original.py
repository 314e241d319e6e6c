"""Checkpoints of the YOCO authors' code: params.json and checkpoint.pth."""

from pathlib import Path

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import read_weights
from longctx.errors import ConfigError
from longctx.files import naming_file, read_json_object
from longctx.models.registry import parse_model_config
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.tokenizers import open_tokenizer

PARAMS_FILE = "params.json"
_RUNTIME_SETTINGS = ("max_batch_size", "max_seq_len", "model_parallel_size", "load_checkpoint")


def read_yoco(folder: Path, weights: Path | None = None, tokenizer: str | None = None) -> Checkpoint:
    params = read_json_object(folder / PARAMS_FILE)
    settings = {name: value for name, value in params.items() if name not in _RUNTIME_SETTINGS}
    with naming_file(folder / PARAMS_FILE):
        if isinstance(settings.get("sliding_window"), bool):
            raise ConfigError("sliding_window is a boolean. Give a number of tokens, or null.")
        config = parse_model_config(settings | {"family": "yoco"})
    # The authors start every sample, and every prompt, with BOS.
    opened = None if tokenizer is None else open_tokenizer(tokenizer, starts_with_bos=True)
    if opened is not None:
        config = fit_to_tokenizer(config, opened)
    return Checkpoint(
        str(folder), config, read_weights(weights or folder / "checkpoint.pth"), lambda: opened, starts_with_bos=True
    )

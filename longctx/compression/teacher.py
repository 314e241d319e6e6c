"""What a model makes for its own calibration: prose to read, and the scorer of `learned` eviction."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.identity import identity
from longctx.compression.measurements import shown, stored
from longctx.compression.prose import write_prose
from longctx.compression.samples import make_sample
from longctx.compression.scorer import fit_scorer, record_scores
from longctx.config.arithmetic import ceil_div
from longctx.loading import build
from longctx.models.base import LanguageModel
from longctx.models.eviction.config import DEFAULT_BLOCK_SIZE, KVZIP, EvictionConfig
from longctx.models.llama.compression_config import CompressionConfig
from longctx.planning.compression import SCORED_TOKENS

_BLOCKS_IN_A_SAMPLE = 8  # at least


@dataclass(frozen=True)
class Teacher:
    """`length` is that of the samples which judge the model."""

    checkpoint: Checkpoint
    device: torch.device
    length: int
    seed: int

    @property
    def block_size(self) -> int:
        """The default or, if the samples would be too short to show that, a smaller one."""
        return min(DEFAULT_BLOCK_SIZE, self.length // _BLOCKS_IN_A_SAMPLE)

    def prose(self) -> list[int]:
        model, tokenizer = self._model(None), self.checkpoint.tokenizer()
        key = identity(model), tokenizer.fingerprint, self.seed, self.length, "prose"
        return stored(lambda: {"ids": write_prose(model, tokenizer, self.length, self.seed)}, *key)["ids"].tolist()

    def scorer(self, tokens: Sequence[int], count: int) -> dict[str, Tensor]:
        """Return the scorer's parameters, fitted to `count` of the `tokens`."""
        eviction, tokenizer = EvictionConfig(method=KVZIP, block_size=self.block_size), self.checkpoint.tokenizer()
        length = min(SCORED_TOKENS, self.length) // self.block_size * self.block_size
        model, keys = self._model(eviction), [f"{self.seed}:scorer:{n}" for n in range(ceil_div(count, length))]

        def fit() -> dict[str, Tensor]:
            samples = [make_sample(tokens, tokenizer, length, 1, 0, key) for key in keys]
            examples = record_scores(model, shown("Scoring tokens", samples))
            return fit_scorer(examples, model.config.n_layers, CompressionConfig().scorer_dim, self.seed)

        return stored(fit, identity(model), tokenizer.fingerprint, zlib.crc32(repr(tokens).encode()), length, keys)

    def _model(self, eviction: EvictionConfig | None) -> LanguageModel:
        """Neither task needs exact logits, and on a CPU 8 bits take a third of the time."""
        settings: dict[str, Any] = {"compression": None, "sparse_attention": False, "eviction": eviction}
        if self.device.type == "cpu":
            settings |= {"cache_dtype": "int8"} | (
                {} if self.checkpoint.config.is_quantized else {"quantization": "int8"}
            )
        return build(self.checkpoint.with_settings(settings), self.device)

"""The measurements that compression rests on. Each is kept on disk, so a killed or a repeated command goes on."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from longctx.cache.layer import below
from longctx.checkpoints import migrations
from longctx.checkpoints.identity import digest, identity
from longctx.checkpoints.weights import LazyTensor, read_metadata, write_weights
from longctx.compression import fill, gates
from longctx.compression.quality import Predictions, Quality, predict, quality_of
from longctx.compression.samples import CalibrationSample, make_sample
from longctx.compression.settings import CompressSettings
from longctx.config.arithmetic import ceil_div
from longctx.display.progress import progress_bar
from longctx.errors import CheckpointError
from longctx.files import cache_root, make_private_folder, new_file
from longctx.models.base import LanguageModel
from longctx.models.llama import Llama
from longctx.models.llama.compression_config import CompressionConfig
from longctx.models.registry import meta_model
from longctx.planning.compression import CONTINUATION, FILL_TOKENS, GATE_TOKENS
from longctx.tokenizers import Tokenizer

FORMAT_VERSION = 2
_Item = TypeVar("_Item")
Part = Literal["split", "heads", "held-out"]


class Choice(NamedTuple):
    full_heads: int
    window: int
    split: int | None


class Calibration:
    """The first three quarters of the tokens calibrate and search. The rest is held out to check the choice."""

    def __init__(
        self,
        model: Llama,
        tokenizer: Tokenizer,
        tokens: list[int],
        settings: CompressSettings,
        length: int,
        splits: Sequence[int],
    ) -> None:
        self.model, self.settings, self.length = model, settings, length
        self._tokenizer, self._splits = tokenizer, splits
        self._tokens = {"search": tokens[: 3 * len(tokens) // 4], "held-out": tokens[3 * len(tokens) // 4 :]}
        config = model.config
        self.heads = [
            (layer, head)
            for layer, window in enumerate(config.windows)
            if not window
            for head in range(config.kv_heads)
        ]
        self._expected: dict[str, list[Predictions]] = {}
        self._identity, self._measured_before = identity(model), migrations.MeasurementsV1(model)
        self._key = [tokenizer.fingerprint, zlib.crc32(repr(tokens).encode()), settings.seed, settings.sinks, length]

    @cached_property
    def scores(self) -> Tensor:
        """How much each head [layers, KV heads] needs the distant past."""

        def train() -> dict[str, Tensor]:
            length = min(GATE_TOKENS, self.length)
            samples = self._samples("search", "gates", self.settings.gate_steps, length, length // 14, gates.WINDOW)
            return {"scores": gates.head_scores(self.model, _shown("Scoring heads", samples), self.settings.sinks)}

        return self._stored(train, "gates", self.settings.gate_steps)["scores"]

    def settings_for(self, choice: Choice) -> CompressionConfig | None:
        """None if every step is off."""
        settings, layers, full_heads = self.settings, range(self.model.config.n_layers), None
        if choice.full_heads < len(self.heads):
            kept = sorted(self.heads, key=lambda place: -float(self.scores[place]))[: choice.full_heads]
            full_heads = tuple(tuple(sorted(head for own, head in kept if own == layer)) for layer in layers)
        elif choice.split is None and settings.cache_dtype == "auto":
            return None
        own = {"sinks": settings.sinks, "tail": settings.tail, "cache_dtype": settings.cache_dtype}
        return CompressionConfig.parse({"full_heads": full_heads, "window": choice.window, "split": choice.split} | own)

    def fills(self, split: int | None) -> dict[str, Tensor]:
        return {} if split is None else below(self._fills, f"{split}/")

    def model_for(self, choice: Choice) -> LanguageModel:
        """It shares the source model's weights."""
        model = meta_model(self.model.config.replace(compression=self.settings_for(choice)))
        fills = {name: x.to(self.model.device) for name, x in self.fills(choice.split).items()}
        model.load_state_dict(self.model.state_dict() | fills, assign=True)
        model.tie_weights()
        return model.eval()

    def samples_of(self, part: Part) -> list[CalibrationSample]:
        """Their codes lie outside the tail, and outside any window that is searched."""
        count, length = self.settings.samples, self.length
        if part == "split":  # filling errs at any length, so more and shorter samples show more in the same time
            count, length = 4 * count, min(max(FILL_TOKENS, 4 * self.settings.tail), length)
        text = "held-out" if part == "held-out" else "search"
        return self._samples(text, part, count, length, min(CONTINUATION, length // 8), length // 4)

    def quality(self, choice: Choice | None, part: Part, quantized: LanguageModel | None = None) -> Quality:
        """The quality of a choice, or of the source model, on the samples of one part of the search.

        `quantized` is the choice's model with quantized weights, to be measured in its place.
        """

        def measure() -> dict[str, Tensor]:
            samples = self.samples_of(part)
            if part not in self._expected:
                self._expected[part] = [predict(self.model, each) for each in _shown("Running the source", samples)]
            actual = expected = self._expected[part]
            if choice is not None:
                model = quantized or self.model_for(choice)
                actual = [predict(model, each) for each in _shown("Trying a choice", samples)]
            return {name: torch.tensor(value) for name, value in asdict(quality_of(actual, expected)).items()}

        settings = self.settings
        rounding = [quantized.config.quantization] if quantized else []
        tried = choice and (repr(self.settings_for(choice)), settings.fill_tokens, *rounding)
        values: dict[str, Any] = {
            name: x.item() for name, x in self._stored(measure, part, settings.samples, settings.tail, tried).items()
        }
        return Quality(**values)

    @cached_property
    def _fills(self) -> dict[str, Tensor]:
        def fit() -> dict[str, Tensor]:
            length = min(FILL_TOKENS, self.length)
            samples = self._samples("search", "fill", ceil_div(self.settings.fill_tokens, length), length, 1, 0)
            return fill.fit_fills(self.model, _shown("Fitting fills", samples), self._splits, self.settings.sinks)

        return self._stored(fit, "fill", self.settings.fill_tokens, list(self._splits))

    def _samples(
        self, part: str, use: str, count: int, length: int, continuation: int, far: int
    ) -> list[CalibrationSample]:
        keys = (f"{self.settings.seed}:{use}:{index}" for index in range(count))
        return [make_sample(self._tokens[part], self._tokenizer, length, continuation, far, key) for key in keys]

    def _stored(self, compute: Callable[[], dict[str, Tensor]], *key: object) -> dict[str, Tensor]:
        """A file that is missing or damaged is made again."""
        path = (
            cache_root() / "compress" / f"{digest((), [FORMAT_VERSION, self._identity, *self._key, *key])}.safetensors"
        )
        with suppress(CheckpointError):
            noted, tensors = read_metadata(path).get("checksum"), load_file(path)
            if noted == digest(sorted(tensors.items())):
                return tensors
        tensors = self._measured_before.read(path.parent, [*self._key, *key]) or compute()
        make_private_folder(path.parent)
        with new_file(path, force=True) as partial:
            weights = {name: LazyTensor.of(x) for name, x in tensors.items()}
            write_weights(partial, weights, {"checksum": digest(sorted(tensors.items()))})
        return tensors


def _shown(description: str, items: Sequence[_Item]) -> Iterator[_Item]:
    with progress_bar(description, len(items), unit="samples") as advance:
        for item in items:
            yield item
            advance(1)

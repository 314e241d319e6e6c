"""The measurements that compression rests on."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from longctx.cache.layer import below
from longctx.checkpoints import migrations
from longctx.checkpoints.identity import identity
from longctx.compression import fill, gates, measurements
from longctx.compression.measurements import shown
from longctx.compression.quality import Predictions, Quality, predict, quality_of
from longctx.compression.samples import CalibrationSample, calibration_text, judged_sample, make_sample
from longctx.compression.settings import CompressSettings
from longctx.compression.teacher import Teacher
from longctx.config.arithmetic import ceil_div
from longctx.models.base import LanguageModel
from longctx.models.llama import Llama, LlamaConfig
from longctx.models.llama.compression_config import CompressionConfig
from longctx.models.registry import meta_model
from longctx.planning.compression import FILL_TOKENS, GATE_TOKENS

Part = Literal["split", "search", "held-out"]


class Choice(NamedTuple):
    """None leaves a step out."""

    keep: float | None = None
    full_heads: int | None = None
    window: int | None = None
    split: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value is not None) or "keep=1"


def full_heads(config: LlamaConfig) -> list[tuple[int, int]]:
    """Return the layer and the index of each KV head that keeps every token."""
    return [(n, head) for n, window in enumerate(config.windows) if not window for head in range(config.kv_heads)]


class Calibration:
    def __init__(
        self,
        model: Llama,
        teacher: Teacher,
        tokens: list[int],
        settings: CompressSettings,
        splits: Sequence[int],
    ) -> None:
        self.model, self.settings, self.length, self._teacher = model, settings, teacher.length, teacher
        self._tokenizer, self._splits, self._tokens = teacher.checkpoint.tokenizer(), splits, calibration_text(tokens)
        self.heads = full_heads(model.config)
        self._expected: dict[str, list[Predictions]] = {}
        self._identity, self._measured_before = identity(model), migrations.MeasurementsV1(model)
        text = self._tokenizer.fingerprint, zlib.crc32(repr(tokens).encode())
        self._key = [*text, settings.seed, settings.sinks, self.length]

    @cached_property
    def scores(self) -> Tensor:
        """How much each head [layers, KV heads] needs the distant past."""

        def train() -> dict[str, Tensor]:
            length = min(GATE_TOKENS, self.length)
            samples = self._samples("gates", self.settings.gate_steps, length, length // 14, gates.WINDOW)
            return {"scores": gates.head_scores(self.model, shown("Scoring heads", samples), self.settings.sinks)}

        return self._stored(train, "gates", self.settings.gate_steps)["scores"]

    def settings_for(self, choice: Choice) -> CompressionConfig | None:
        """None if every step is off."""
        settings = self.settings
        if choice == Choice() and settings.cache_dtype == "auto":
            return None
        own: dict[str, Any] = {"keep": choice.keep, "split": choice.split, "cache_dtype": settings.cache_dtype}
        if choice.keep is not None:
            own |= {"block_size": self._teacher.block_size}
        if choice.full_heads is not None:
            kept = sorted(self.heads, key=lambda place: -float(self.scores[place]))[: choice.full_heads]
            layers = range(self.model.config.n_layers)
            own |= {"full_heads": [sorted(head for n, head in kept if n == layer) for layer in layers]}
            own |= {"window": choice.window}
        return CompressionConfig.parse(own | {"sinks": settings.sinks, "tail": settings.tail})

    def parameters_for(self, choice: Choice) -> dict[str, Tensor]:
        """Return those that the choice adds to the model."""
        fills = {} if choice.split is None else below(self._fills, f"{choice.split}/")
        return fills | (self._scorer if choice.keep else {})

    def model_for(self, choice: Choice) -> LanguageModel:
        """It shares the source model's weights."""
        model = meta_model(self.model.config.replace(compression=self.settings_for(choice)))
        added = {name: x.to(self.model.device) for name, x in self.parameters_for(choice).items()}
        model.load_state_dict(self.model.state_dict() | added, assign=True)
        model.tie_weights()
        return model.eval()

    def samples_of(self, part: Part) -> list[CalibrationSample]:
        count, length = self.settings.samples, self.length
        if part == "split":  # filling errs at any length, so more and shorter samples show more in the same time
            count, length = 4 * count, min(max(FILL_TOKENS, 4 * self.settings.tail), length)
        text, seed = self._tokens["held-out" if part == "held-out" else "search"], self.settings.seed
        return [judged_sample(text, self._tokenizer, length, f"{seed}:{part}:{index}") for index in range(count)]

    def quality(self, choice: Choice | None, part: Part, quantized: LanguageModel | None = None) -> Quality:
        """The quality of a choice, or of the source model, on the samples of one part of the search.

        `quantized` is the choice's model with quantized weights, to be measured in its place.
        """

        def measure() -> dict[str, Tensor]:
            samples = self.samples_of(part)
            if part not in self._expected:
                self._expected[part] = [predict(self.model, each) for each in shown("Running the source", samples)]
            actual = expected = self._expected[part]
            if choice is not None:
                model = quantized or self.model_for(choice)
                actual = [predict(model, each) for each in shown("Trying a choice", samples)]
            return {name: torch.tensor(value) for name, value in asdict(quality_of(actual, expected)).items()}

        settings = self.settings
        rounding = [quantized.config.quantization] if quantized else []
        tried = choice and (repr(self.settings_for(choice)), settings.fill_tokens, settings.scorer_tokens, *rounding)
        values: dict[str, Any] = {
            name: x.item()
            for name, x in self._stored(measure, "quality", part, settings.samples, settings.tail, tried).items()
        }
        return Quality(**values)

    @cached_property
    def _scorer(self) -> dict[str, Tensor]:
        return self._teacher.scorer(self._tokens["search"], self.settings.scorer_tokens)

    @cached_property
    def _fills(self) -> dict[str, Tensor]:
        def fit() -> dict[str, Tensor]:
            length = min(FILL_TOKENS, self.length)
            samples = self._samples("fill", ceil_div(self.settings.fill_tokens, length), length, 1, 0)
            return fill.fit_fills(self.model, shown("Fitting fills", samples), self._splits, self.settings.sinks)

        return self._stored(fit, "fill", self.settings.fill_tokens, list(self._splits))

    def _samples(self, use: str, count: int, length: int, continuation: int, far: int) -> list[CalibrationSample]:
        keys = (f"{self.settings.seed}:{use}:{index}" for index in range(count))
        return [make_sample(self._tokens["search"], self._tokenizer, length, continuation, far, key) for key in keys]

    def _stored(self, compute: Callable[[], dict[str, Tensor]], *key: object) -> dict[str, Tensor]:
        def measure() -> dict[str, Tensor]:
            return self._measured_before.read(measurements.folder(), [*self._key, *key]) or compute()

        return measurements.stored(measure, self._identity, *self._key, *key)

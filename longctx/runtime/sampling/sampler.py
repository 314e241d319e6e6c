"""The sampling settings, and drawing a token by them."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from longctx.config.schema import Seed
from longctx.config.settings import Settings
from longctx.kernels.transfer import fp64_device, to_fp64
from longctx.runtime.sampling.processors import (
    LogitBias,
    LogitsProcessor,
    OccurrencePenalty,
    RepetitionPenalty,
    SuppressTokens,
)


class Sampling(Settings):
    """Greedy, unless one of the first three settings is given. A temperature of 0 is greedy too."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0  # of the likeliest token's probability
    seed: Seed | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits
    repetition_penalty: PositiveFloat | None = None  # on each token of the prompt and of the reply so far
    cached_tokens: tuple[int, ...] = ()  # those of the text before the prompt, which the penalty counts too
    suppress_tokens: tuple[int, ...] = ()  # never chosen

    @property
    def is_unset(self) -> bool:
        return (self.temperature, self.top_k, self.top_p) == (None, None, None)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.is_unset

    def probabilities(self, logits: Tensor) -> Tensor:
        """Apply the temperature, then top-k, top-p and min-p to logits [B, V]."""
        logits = to_fp64(logits)
        logits = (logits - logits.amax(-1, keepdim=True)) / (self.temperature or 1.0)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            best, tokens = logits.topk(self.top_k)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, tokens, best)
        probabilities = logits.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            ranked, tokens = _ranked(probabilities, self.top_p)
            share_before = ranked.cumsum(-1) - ranked
            probabilities = torch.zeros_like(probabilities).scatter(-1, tokens, ranked * (share_before < self.top_p))
        if self.min_p:
            probabilities = probabilities * (probabilities >= self.min_p * probabilities.amax(-1, keepdim=True))
        return probabilities / probabilities.sum(-1, keepdim=True)


def _ranked(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Sort the tokens that can be within `top_p`. On a CPU, sorting all takes a good part of a small model's step."""
    if probabilities.device.type != "cpu":  # there, counting them would wait for the device
        ranked, tokens = probabilities.sort(descending=True)
        return ranked, tokens
    # Even all of the less likely ones together have less than 1 - top_p.
    candidates = (probabilities >= (1 - top_p) / probabilities.shape[-1] / 2).any(0).nonzero()[:, 0]
    ranked, order = probabilities[:, candidates].sort(descending=True, stable=True)
    return ranked, candidates[order]


class Sampler:
    """Draws tokens by the settings, after their logits processors and any further ones.

    `prompts` [B, T], with -1 for padding, are what a repetition penalty starts from.
    """

    def __init__(
        self,
        sampling: Sampling,
        device: torch.device,
        prompts: Tensor | None = None,
        processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        self._sampling, self._processors = sampling, list[LogitsProcessor]()
        if sampling.repetition_penalty is not None and sampling.repetition_penalty != 1:
            self._processors.append(RepetitionPenalty(sampling.repetition_penalty, prompts, sampling.cached_tokens))
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._processors.append(OccurrencePenalty(sampling.presence_penalty, sampling.frequency_penalty))
        if sampling.logit_bias:
            self._processors.append(LogitBias(sampling.logit_bias, device))
        if sampling.suppress_tokens:
            self._processors.append(SuppressTokens(sampling.suppress_tokens, device))
        self._processors += processors
        seed = sampling.seed
        self._generator = None if seed is None else torch.Generator(fp64_device(device)).manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """Choose a token [B] for each row of logits [B, V]."""
        for processor in self._processors:
            logits = processor.apply(logits)
        tokens = self._draw(logits)
        for processor in self._processors:
            processor.accept(tokens)
        return tokens

    def _draw(self, logits: Tensor) -> Tensor:
        if self._sampling.greedy:
            is_plain = logits.is_cpu and logits.dtype == torch.float32  # NumPy's is vectorised, and PyTorch's is not
            return torch.from_numpy(logits.detach().numpy().argmax(-1)) if is_plain else logits.argmax(-1)
        probabilities = self._sampling.probabilities(logits)
        # All rows share one draw of noise, so that a row's tokens do not depend on the rest of its batch.
        noise = torch.empty_like(probabilities[0]).exponential_(generator=self._generator)
        return (probabilities / noise).argmax(-1).to(logits.device)

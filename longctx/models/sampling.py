"""Choosing the next token."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from longctx.config.schema import Seed
from longctx.config.settings import Settings


class Sampling(Settings):
    """Greedy, unless one of the first three settings is given. A temperature of 0 is greedy too."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Seed | None = None
    suppress_tokens: tuple[int, ...] = ()  # never chosen

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Apply the temperature, then top-k, then top-p to logits [B, V]."""
        logits = logits.double()
        logits = (logits - logits.amax(-1, keepdim=True)) / (self.temperature or 1.0)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            best, tokens = logits.topk(self.top_k)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, tokens, best)
        probabilities = logits.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            ranked, tokens = probabilities.sort(descending=True)
            mass_before = ranked.cumsum(-1) - ranked
            probabilities = probabilities.scatter(-1, tokens, ranked * (mass_before < self.top_p))
        return probabilities / probabilities.sum(-1, keepdim=True)


class Sampler:
    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._sampling = sampling
        self._generator = None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)

    def __call__(self, logits: Tensor) -> Tensor:
        if suppressed := self._sampling.suppress_tokens:
            logits = logits.index_fill(-1, torch.tensor(suppressed, device=logits.device), -torch.inf)
        if self._sampling.greedy:
            return logits.argmax(-1)
        probabilities = self._sampling.probabilities(logits)
        # All rows share one draw of noise, so that a row's tokens do not depend on the rest of its batch.
        noise = torch.empty_like(probabilities[0]).exponential_(generator=self._generator)
        return (probabilities / noise).argmax(-1)

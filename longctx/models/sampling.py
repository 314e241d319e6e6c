"""Choosing the next token."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from longctx.config.schema import Seed
from longctx.config.settings import Settings
from longctx.kernels.transfer import to_device


class Sampling(Settings):
    """Greedy, unless one of the first three settings is given. A temperature of 0 is greedy too."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Seed | None = None
    repetition_penalty: PositiveFloat | None = None  # on each token of the prompt and of the reply so far
    suppress_tokens: tuple[int, ...] = ()  # never chosen

    @property
    def is_unset(self) -> bool:
        return (self.temperature, self.top_k, self.top_p) == (None, None, None)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.is_unset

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
    def __init__(self, sampling: Sampling, device: torch.device, prompts: Tensor | None = None) -> None:
        """`prompts` [B, T], with -1 for padding, are what a repetition penalty starts from."""
        self._sampling, self._prompts = sampling, prompts
        self._seen: Tensor | None = None  # [B, V]
        self._generator = None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """Choose a token [B] for each row of logits [B, V]."""
        if (penalty := self._sampling.repetition_penalty) is None or penalty == 1:
            return self._choose(logits)
        if self._seen is None:
            with_padding = logits.new_zeros(len(logits), 1 + logits.shape[1], dtype=torch.bool)
            if self._prompts is not None:
                with_padding.scatter_(1, self._prompts.long() + 1, True)
            self._seen = with_padding[:, 1:]
        logits = logits.float()
        token = self._choose(torch.where(logits < 0, logits * penalty, logits / penalty).where(self._seen, logits))
        self._seen.scatter_(1, token[:, None], True)
        return token

    def _choose(self, logits: Tensor) -> Tensor:
        if suppressed := self._sampling.suppress_tokens:
            logits = logits.index_fill(-1, to_device(torch.tensor(suppressed), logits.device), -torch.inf)
        if self._sampling.greedy:
            return logits.argmax(-1)
        probabilities = self._sampling.probabilities(logits)
        # All rows share one draw of noise, so that a row's tokens do not depend on the rest of its batch.
        noise = torch.empty_like(probabilities[0]).exponential_(generator=self._generator)
        return (probabilities / noise).argmax(-1)

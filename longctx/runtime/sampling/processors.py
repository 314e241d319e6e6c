"""Changes to the logits before a token is drawn."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from longctx.kernels.transfer import to_device


class LogitsProcessor(Protocol):
    def apply(self, logits: Tensor) -> Tensor:
        """Return the logits [B, V] to draw from, and leave the given ones as they are."""

    def accept(self, tokens: Tensor) -> None:
        """Note the tokens [B] that were drawn."""


class RepetitionPenalty:
    """Lowers the logit of each token of the `prompts` [B, T], where -1 is padding, of `earlier` and of the reply."""

    def __init__(self, penalty: float, prompts: Tensor | None, earlier: Sequence[int] = ()) -> None:
        self._penalty, self._prompts, self._earlier = penalty, prompts, earlier
        self._seen: Tensor | None = None  # [B, V]

    def apply(self, logits: Tensor) -> Tensor:
        if self._seen is None:
            with_padding = logits.new_zeros(len(logits), 1 + logits.shape[1], dtype=torch.bool)
            if self._prompts is not None:
                with_padding.scatter_(1, self._prompts.long() + 1, True)
            self._seen = with_padding[:, 1:]
            if self._earlier:
                self._seen.index_fill_(1, to_device(torch.tensor(self._earlier), logits.device), True)
        logits = logits.float()
        return torch.where(logits < 0, logits * self._penalty, logits / self._penalty).where(self._seen, logits)

    def accept(self, tokens: Tensor) -> None:
        assert self._seen is not None
        self._seen.scatter_(1, tokens[:, None], True)


class OccurrencePenalty:
    """OpenAI's penalties: `presence` for a token that the reply has, and `frequency` for each time that it has it."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._counts: Tensor | None = None  # [B, V]

    def apply(self, logits: Tensor) -> Tensor:
        if self._counts is None:
            self._counts = torch.zeros_like(logits, dtype=torch.float32)
        return logits - self._frequency * self._counts - self._presence * self._counts.sign()

    def accept(self, tokens: Tensor) -> None:
        assert self._counts is not None
        self._counts.scatter_add_(1, tokens[:, None], self._counts.new_ones(len(tokens), 1))


class LogitBias:
    def __init__(self, bias: Sequence[tuple[int, float]], device: torch.device) -> None:
        self._tokens, self._bias = (to_device(torch.tensor(column), device) for column in zip(*bias, strict=True))

    def apply(self, logits: Tensor) -> Tensor:
        return logits.float().index_add(1, self._tokens, self._bias.expand(len(logits), -1))

    def accept(self, tokens: Tensor) -> None:
        pass


class SuppressTokens:
    def __init__(self, tokens: Sequence[int], device: torch.device) -> None:
        self._tokens = to_device(torch.tensor(tokens), device)

    def apply(self, logits: Tensor) -> Tensor:
        return logits.index_fill(-1, self._tokens, -torch.inf)

    def accept(self, tokens: Tensor) -> None:
        pass

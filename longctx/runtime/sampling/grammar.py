"""Holding a reply to a grammar. llguidance says which tokens may come next."""

import copy
from collections.abc import Collection
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from longctx.kernels.transfer import to_device

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Grammar:
    """The logits processor of one reply. It never raises, as that would end all replies of a step: see `error`."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> Self:
        copied = copy.copy(self)
        copied._matcher = self._matcher.deep_copy()
        return copied

    @property
    def error(self) -> str:
        """Why it has given up, as when a step takes too much work. Empty if it has not."""
        return self._matcher.get_error().partition("\n")[0]

    def apply(self, logits: Tensor) -> Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        forbidden = np.unpackbits(~bits, count=logits.shape[1], bitorder="little").view(bool)
        return logits.masked_fill(to_device(torch.from_numpy(forbidden), logits.device), -torch.inf)

    def accept(self, tokens: Tensor) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(int(tokens))


class CallAfterAnswer(Grammar):
    """Lets a model that must call a tool write text first. Where it would end without a call, `forced` takes over."""

    def __init__(self, matcher: "LLMatcher", forced: "LLMatcher", opening: int, ends: Collection[int]) -> None:
        super().__init__(matcher)
        self._forced, self._opening, self._ends, self._has_called = forced, opening, sorted(ends), False

    def copy(self) -> Self:
        copied = super().copy()
        copied._forced = self._forced.deep_copy()
        return copied

    def apply(self, logits: Tensor) -> Tensor:
        allowed = super().apply(logits)
        if self._has_called:
            return allowed
        if int(allowed.argmax()) in self._ends:
            self._matcher = self._forced
            return super().apply(logits)
        allowed[:, self._ends] = -torch.inf
        return allowed

    def accept(self, tokens: Tensor) -> None:
        super().accept(tokens)
        self._has_called |= int(tokens) == self._opening

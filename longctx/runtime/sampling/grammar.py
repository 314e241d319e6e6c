"""Holding a reply to a grammar. llguidance says which tokens may come next."""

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
        return type(self)(self._matcher.deep_copy())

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

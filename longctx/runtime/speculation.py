"""Speculative decoding, with drafts from the text itself.

A step reads a sequence's new token and a draft of the next ones, and keeps the logits after each. As long as the
sampler draws the drafted tokens, the following steps have their logits already. So samplers and logits processors see
what they would see without it, and a seed gives the same reply.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longctx.cache import SequenceCache
from longctx.cache.layer import Parts
from longctx.kernels.backend import FEW_TOKENS
from longctx.kernels.transfer import to_device
from longctx.layout import Phase
from longctx.runtime.runners import Runner
from longctx.runtime.step import Step

_LEAST_DOUBT, _MOST_DOUBT = 2, 8


def latest_match(text: NDArray[np.int32], longest: int) -> tuple[int, int]:
    """Return how many of the last tokens occur earlier too, up to `longest`, and the end of the latest such place."""
    ends, length = np.flatnonzero(text[:-1] == text[-1]) + 1, 1
    if not len(ends):
        return 0, 0
    while length < min(longest, len(text)):
        longer = ends[(ends > length) & (text[ends - length - 1] == text[-length - 1])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return length, int(ends[-1])


class Speculation:
    """The drafts of one sequence, which has read `text` last and will read at most `steps` more tokens.

    Until `settle`, the sequence may hold drafted tokens, and nothing else may use it.
    """

    def __init__(self, sequence: SequenceCache, text: Sequence[int], steps: int) -> None:
        self.sequence, self._text, self._start = sequence, array("i", text), sequence.length - len(text)
        self._steps, self._doubt = steps, _LEAST_DOUBT
        self._ahead: deque[tuple[int, Tensor]] = deque()  # each drafted token, and the logits after it
        self._before: tuple[int, Parts] = 0, {}  # the length and the snapshot before the last draft was read

    def expects(self, token: int) -> bool:
        """Return whether the logits after `token` need no step."""
        return bool(self._ahead) and self._ahead[0][0] == token

    def accept(self, token: int) -> Tensor | None:
        """Add a token to the text, and return the logits [V] after it if it was drafted."""
        logits = None
        if self.expects(token):
            logits, self._doubt = self._ahead.popleft()[1], max(self._doubt - 1, _LEAST_DOUBT)
        elif self._ahead:
            self._doubt = min(self._doubt + 1, _MOST_DOUBT)
            self._rewind()
        self._text.append(token)
        self._steps -= 1
        return logits

    def unread(self) -> list[int]:
        """Return the end of the text that the sequence lacks. Going back to a snapshot leaves several tokens."""
        return self._text[self.sequence.length - self._start :].tolist()

    def draft(self, most: int) -> list[int]:
        """Return what followed the text's end when it last occurred. A longer match is trusted further."""
        if len(self.unread()) > 1 or (most := min(most, self._steps)) < 1:  # a snapshot must get a chance to advance
            return []
        length, end = latest_match(np.frombuffer(self._text, np.int32), most + self._doubt)
        count = max(length - self._doubt, 0)
        return list(islice(cycle(self._text[end : end + count]), count))  # a match may overlap the end

    def mark(self) -> None:
        self._before = self.sequence.length, self.sequence.snapshot()

    def keep(self, draft: Sequence[int], logits: Tensor) -> None:
        self._ahead.extend(zip(draft, logits, strict=True))

    def settle(self, runner: Runner) -> None:
        """Leave the sequence with the accepted tokens alone."""
        if self._ahead:
            self._rewind()
            if unread := self.unread():
                _read(runner, [self], [unread])

    def _rewind(self) -> None:
        if self._before[1]:
            self.sequence.truncate(*self._before)
        else:
            self.sequence.take_back(len(self._ahead))
        self._ahead.clear()


@torch.no_grad()
def speculative_step(runner: Runner, rows: Sequence[Speculation], tokens: Sequence[int], *, in_step: bool) -> Tensor:
    """Return the logits [B, V] after each row's token.

    Rows that go on `in_step` save a pass only if all their drafts hold, so each drafts as far as the shortest.
    """
    known = {row: row.accept(token) for row, token in zip(rows, tokens, strict=True)}
    if due := [row for row in rows if known[row] is None]:
        unread = [row.unread() for row in due]
        drafts = [row.draft((FEW_TOKENS - sum(map(len, unread))) // len(due)) for row in due]
        if in_step:
            drafts = [draft[: min(map(len, drafts))] for draft in drafts]
        for row, draft in zip(due, drafts, strict=True):
            if draft:
                row.mark()
        states = _read(runner, due, [own + draft for own, draft in zip(unread, drafts, strict=True)])
        wanted = [own[-1 - len(draft) :] for own, draft in zip(states, drafts, strict=True)]
        parts = runner.model.head(torch.cat(wanted)).split([len(each) for each in wanted])
        for row, draft, logits in zip(due, drafts, parts, strict=True):
            known[row] = logits[0]
            row.keep(draft, logits[1:])
    return torch.stack([logits for logits in known.values() if logits is not None])


def _read(runner: Runner, rows: Sequence[Speculation], tokens: Sequence[list[int]]) -> Sequence[Tensor]:
    ids, counts = torch.tensor([token for own in tokens for token in own]), [len(own) for own in tokens]
    step = Step([row.sequence for row in rows], to_device(ids, runner.model.device), counts, Phase.DECODE)
    return runner.run(step).split(counts)

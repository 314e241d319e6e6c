"""From a task to a prompt that fills a length."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from longctx.errors import ConfigError
from longctx.evaluation.ruler.tasks import TASKS, Draw, Problem
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import ready_to_answer

_SLACK = 0.005  # the share of its room that a prompt may leave unused, to spare tokenizing it once more
_FIRST_GUESS = 16


class Prompt(NamedTuple):
    ids: list[int]
    references: list[str]


@dataclass(frozen=True)
class Prompts:
    """A prompt depends on these fields, and on its task, length and index."""

    tokenizer: Tokenizer
    texts: Mapping[str, Any]  # by `RulerTask.needs`
    chat: bool
    seed: int
    remove_haystack: bool

    def make(self, name: str, length: int, index: int) -> Prompt:
        """A prompt that, with the task's new tokens, comes close to `length` and does not exceed it."""
        smallest, room = self.smallest(name, length, index), length - TASKS[name].max_new_tokens
        return smallest if self.remove_haystack else _grown(partial(self._of_size, name, length, index), smallest, room)

    def smallest(self, name: str, length: int, index: int) -> Prompt:
        """The prompt with nothing but what its question needs. It is an error if even that does not fit."""
        prompt = self._of_size(name, length, index, 0)
        if (needed := len(prompt.ids) + TASKS[name].max_new_tokens) > length:
            raise ConfigError(
                f"A length of {length:,} tokens leaves no room: sample {index} of {name} and its reply take "
                f"{needed:,}. Use a greater --length, or choose others with --task."
            )
        return prompt

    def frame(self) -> tuple[str, str]:
        """What the chat template puts before the message, and between it and the start of the answer."""
        before, after = self.tokenizer.chat_frame()
        return before, ready_to_answer(after)

    def _of_size(self, name: str, length: int, index: int, size: int) -> Prompt:
        task, rng = TASKS[name], random.Random(f"{self.seed}:{name}:{length}:{index}")
        problem = task.make(Draw(rng, size, length, task.needs and self.texts[task.needs]))
        return Prompt(self._encode(problem), problem.references)

    def _encode(self, problem: Problem) -> list[int]:
        haystack, encode = "" if self.remove_haystack else problem.haystack, self.tokenizer.encode
        message = f"{problem.instruction}\n{haystack}\n{problem.question}"
        if not self.chat:
            return self.tokenizer.encode_prompt(f"{message}\n{problem.answer_start}")
        # The message is encoded apart, since its text may spell a special token.
        before, after = self.frame()
        start = encode(after + problem.answer_start, parse_special=True)
        return encode(before, parse_special=True) + encode(message) + start


def _grown(of_size: Callable[[int], Prompt], smallest: Prompt, room: int) -> Prompt:
    """Tokens grow about in proportion to the size, so interpolation takes a few steps where bisection takes 20."""
    best, fits, too_large, size = smallest, 0, math.inf, _FIRST_GUESS
    while too_large - fits > 1 and len(best.ids) < (1 - _SLACK) * room:
        if len((prompt := of_size(size)).ids) <= room:
            best, fits = prompt, size
        else:
            too_large = size
        aim = (1 - _SLACK / 2) * room - len(smallest.ids)
        size = int(min(max(size * aim / max(len(prompt.ids) - len(smallest.ids), 1), fits + 1), too_large - 1))
    return best

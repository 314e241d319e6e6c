"""From a task to a prompt that fills a length."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from longctx.errors import ConfigError
from longctx.evaluation.ruler.tasks import TASKS, Draw, Problem, Query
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
    questions: int = 1  # at most, about each haystack

    def make(self, name: str, length: int, index: int) -> list[Prompt]:
        """Return a prompt that, with the task's new tokens, nearly fills `length`, and those of its further questions.

        These are left out if they take more than half of the reply's room.
        """
        smallest, new_tokens = self.smallest(name, length, index), TASKS[name].max_new_tokens
        of_size = partial(self._of_size, name, length, index)
        first, size = (smallest, 0) if self.remove_haystack else _grown(of_size, smallest, length - new_tokens)
        if self.questions == 1:
            return [first]
        problem = self._problem(name, length, index, size)
        further = (self._prompt(problem, query) for query in problem.further)
        return [
            first,
            *islice((each for each in further if len(each.ids) <= length - new_tokens // 2), self.questions - 1),
        ]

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
        problem = self._problem(name, length, index, size)
        return self._prompt(problem, problem.query)

    def _problem(self, name: str, length: int, index: int, size: int) -> Problem:
        task, rng = TASKS[name], random.Random(f"{self.seed}:{name}:{length}:{index}")
        return task.make(Draw(rng, size, length, task.needs and self.texts[task.needs]))

    def _prompt(self, problem: Problem, query: Query) -> Prompt:
        haystack, encode = "" if self.remove_haystack else problem.haystack, self.tokenizer.encode
        message = f"{problem.instruction}\n{haystack}\n{query.question}"
        if not self.chat:
            return Prompt(self.tokenizer.encode_prompt(f"{message}\n{query.answer_start}"), query.references)
        # The message is encoded apart, since its text may spell a special token.
        before, after = self.frame()
        start = encode(after + query.answer_start, parse_special=True)
        return Prompt(encode(before, parse_special=True) + encode(message) + start, query.references)


def _grown(of_size: Callable[[int], Prompt], smallest: Prompt, room: int) -> tuple[Prompt, int]:
    """Return the prompt and its size. Tokens grow about in proportion, so interpolation beats bisection."""
    best, fits, too_large, size = smallest, 0, math.inf, _FIRST_GUESS
    while too_large - fits > 1 and len(best.ids) < (1 - _SLACK) * room:
        if len((prompt := of_size(size)).ids) <= room:
            best, fits = prompt, size
        else:
            too_large = size
        aim = (1 - _SLACK / 2) * room - len(smallest.ids)
        size = int(min(max(size * aim / max(len(prompt.ids) - len(smallest.ids), 1), fits + 1), too_large - 1))
    return best, fits

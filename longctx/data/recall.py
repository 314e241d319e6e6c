"""Training samples that hide many numbers under random names, and then ask for every one.

A model that is shown one needle learns to find a number. Only among similar needles does it learn to match names.
"""

import random
import string
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from longctx.data.needles import WORDINGS, Needle, Wording, below, is_for_training, shuffled
from longctx.data.samples import Ids, Sample
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer

_NAME_LENGTHS, _DIGITS = range(3, 9), range(2, 8)
# Common letters are repeated. Names then resemble each other, and break into the pieces that real ones do.
_LETTERS = string.ascii_lowercase + "aaaaeeeeiiiooouunnrrsstl"
# In the needle test's own words a sample holds a third as many answers, so most samples do without them.
_TERSE = Wording(instruction="", needle="\n{city} is {number}.", question="", answer="{city} is")
_SHARE_IN_FULL = 0.3


class _Item(NamedTuple):
    """The ids that one needle adds to a sample."""

    statement: list[int]
    question: list[int]
    answer: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self))


def recall_sample(tokenizer: Tokenizer, rng: random.Random, filler: Ids, length: int, most: int) -> Sample:
    """`length` tokens: as many needles as fit, up to `most`, in the filler, and then a question for each.

    The targets are the answers, each with an EOS after it that the inputs leave out.
    """
    wording = WORDINGS["needle"] if rng.random() < _SHARE_IN_FULL else _TERSE
    items, room = list[_Item](), length
    for needle in islice(_random_needles(rng), most):
        if (item := _item(tokenizer, wording, needle)).size > room:
            break
        items.append(item)
        room -= item.size

    *stretches, last = np.split(np.resize(filler, room), sorted(below(rng, room + 1) for _ in items))
    inputs = [token for text, item in zip(stretches, items, strict=True) for token in (*text, *item.statement)]
    inputs += last.tolist()
    targets, end = [IGNORE] * len(inputs), IGNORE if tokenizer.eos_id is None else tokenizer.eos_id
    for _, question, answer in shuffled(rng, items):
        inputs += question + answer
        targets += [*[IGNORE] * (len(question) - 1), *answer, end]
    return Sample(np.array(inputs, np.int64), np.array(targets, np.int64), np.zeros(length, np.int64))


def check_recall_room(tokenizer: Tokenizer, length: int) -> None:
    """Refuse a length at which some samples would have no needle."""
    longest = Needle(("Qx" * _NAME_LENGTHS[-1])[: _NAME_LENGTHS[-1]], 10 ** _DIGITS[-1] - 1)
    if (needed := _item(tokenizer, WORDINGS["needle"], longest).size) > length:
        raise ConfigError(
            f"A length of {length} tokens leaves no room: a needle and its question take {needed}. Use a greater one."
        )


def _item(tokenizer: Tokenizer, wording: Wording, needle: Needle) -> _Item:
    question = f"{wording.question}\n{wording.answer}".format(city=needle.city)
    asked, answered = tokenizer.encode(question), tokenizer.encode(f"{question} {needle.number}.")
    return _Item(tokenizer.encode(wording.needle.format(**needle._asdict())), asked, answered[len(asked) :])


def _random_needles(rng: random.Random) -> Iterator[Needle]:
    """Needles with distinct names, of which a test has neither the name nor the number."""
    names = set[str]()
    while True:
        size, digits = (choices[below(rng, len(choices))] for choices in (_NAME_LENGTHS, _DIGITS))
        initial = string.ascii_letters[below(rng, len(string.ascii_letters))]
        name = initial + "".join(_LETTERS[below(rng, len(_LETTERS))] for _ in range(size - 1))
        needle = Needle(name, 10 ** (digits - 1) + below(rng, 9 * 10 ** (digits - 1)))
        if name not in names and is_for_training(needle):
            names.add(name)
            yield needle

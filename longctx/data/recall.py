"""Training samples that hide many numbers under random names, and then ask for every one.

A model that is shown one needle learns to find a number. Only among similar needles does it learn to match names.
Random needles differ so much that small margins pass, which a long text then overcomes. So a share of them can be
lookalikes, and bring decoys that stand for the numbers of the text itself.
"""

import random
import string
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from longctx.data.draws import below, shuffled
from longctx.data.needles import WORDINGS, Needle, Wording, is_for_training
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
_SHARE_OF_NEW_LETTERS = 0.4  # in a name that resembles another
_BEFORE_A_DECOY, _AFTER_A_DECOY = (" ", "\n", ", ", " in ", " of ", " as ", " was ", " the "), " .,"


class _Item(NamedTuple):
    """The ids that one needle adds to a sample."""

    statement: list[int]
    question: list[int]
    answer: list[int]
    decoy: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self))


def recall_sample(
    tokenizer: Tokenizer, rng: random.Random, filler: Ids, length: int, most: int, lookalikes: float = 0.0
) -> Sample:
    """`length` tokens: as many needles as fit, up to `most`, in the filler, and then a question for each.

    The targets are the answers, each with an EOS after it that the inputs leave out.
    """
    wording = WORDINGS["needle"] if rng.random() < _SHARE_IN_FULL else _TERSE
    items, room = list[_Item](), length
    for needle in islice(_random_needles(rng, lookalikes), most):
        decoy = _decoy(rng, needle) if lookalikes and items and rng.random() < lookalikes else ""
        if (item := _item(tokenizer, wording, needle, decoy)).size > room:
            break
        items.append(item)
        room -= item.size

    hidden = [item.statement for item in items]
    for item in (item for item in items if item.decoy):
        hidden.insert(below(rng, len(hidden) + 1), item.decoy)
    *stretches, last = np.split(np.resize(filler, room), sorted(below(rng, room + 1) for _ in hidden))
    inputs = [token for text, ids in zip(stretches, hidden, strict=True) for token in (*text, *ids)]
    inputs += last.tolist()
    targets, end = [IGNORE] * len(inputs), IGNORE if tokenizer.eos_id is None else tokenizer.eos_id
    for _, question, answer, _ in shuffled(rng, items):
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


def _item(tokenizer: Tokenizer, wording: Wording, needle: Needle, decoy: str = "") -> _Item:
    question = f"{wording.question}\n{wording.answer}".format(city=needle.city)
    asked, answered = tokenizer.encode(question), tokenizer.encode(f"{question} {needle.number}.")
    statement = tokenizer.encode(wording.needle.format(**needle._asdict()))
    return _Item(statement, asked, answered[len(asked) :], tokenizer.encode(decoy))


def _decoy(rng: random.Random, needle: Needle) -> str:
    """A number without a name, as prose has them. It may start as the needle's does."""
    start = str(needle.number)[: below(rng, len(str(needle.number)))]
    before, after = (choices[below(rng, len(choices))] for choices in (_BEFORE_A_DECOY, _AFTER_A_DECOY))
    return f"{before}{start}{below(rng, 10 ** (1 + below(rng, 3)))}{after}"


def _random_needles(rng: random.Random, lookalikes: float) -> Iterator[Needle]:
    """Needles with distinct names, of which a test has neither the name nor the number."""
    drawn = dict[str, Needle]()
    while True:
        size, digits = (choices[below(rng, len(choices))] for choices in (_NAME_LENGTHS, _DIGITS))
        needle = Needle(_random_name(rng, size), 10 ** (digits - 1) + below(rng, 9 * 10 ** (digits - 1)))
        if lookalikes and drawn:
            needle = _confusable(rng, needle, list(drawn.values()), lookalikes)
        if needle.city not in drawn and is_for_training(needle):
            drawn[needle.city] = needle
            yield needle


def _random_name(rng: random.Random, size: int) -> str:
    initial = string.ascii_letters[below(rng, len(string.ascii_letters))]
    return initial + "".join(_LETTERS[below(rng, len(_LETTERS))] for _ in range(size - 1))


def _confusable(rng: random.Random, needle: Needle, others: Sequence[Needle], share: float) -> Needle:
    """Make the number start like another, and the name resemble another, each with probability `share`.

    With half that probability, the number repeats one of its digits.
    """
    name, number = needle.city, str(needle.number)
    if rng.random() < share:
        other = str(others[below(rng, len(others))].number)
        shared = 1 + below(rng, min(len(other), len(number)) - 1)
        number = other[:shared] + number[shared:]
    if rng.random() < share:
        other = others[below(rng, len(others))].city
        letters = zip(_random_name(rng, len(other)), other, strict=True)
        name = "".join(new if rng.random() < _SHARE_OF_NEW_LETTERS else old for new, old in letters)
    if rng.random() < share / 2:
        place = 1 + below(rng, len(number) - 1)
        number = number[:place] + number[below(rng, place)] + number[place + 1 :]
    return Needle(name, int(number))

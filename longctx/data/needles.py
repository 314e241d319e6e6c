"""Prompts that hide numbers in a text and ask for one, to an exact length in tokens."""

import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from longctx.data.draws import below
from longctx.data.samples import Ids
from longctx.errors import ConfigError
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import ready_to_answer

Kind = Literal["needle", "passkey"]

# Tests and training share no city and no number, so what a test asks for is always unseen.
_CITIES = {
    "test": "Accra Baku Cusco Delhi Essen Fez Geneva Hanoi Izmir Jaipur Kyoto Lisbon Manila Nairobi Oslo Porto Quito "
    "Riga Seoul Tunis Utrecht Vienna Warsaw Xiamen York Zagreb Bergen Dublin Havana Madrid Perth Tallinn",
    "train": "Athens Amman Aarhus Berlin Bogota Boston Cairo Cork Chennai Dakar Doha Denver Eugene Erbil Faro Fukuoka "
    "Ghent Graz Harare Houston Ibadan Ipoh Jakarta Jeddah Kigali Kyiv Lima Lagos Lyon Milan Mumbai Munich Nantes Nice "
    "Osaka Ottawa Paris Prague Quebec Rabat Rome Sofia Sydney Taipei Tokyo Turin Ulm Uppsala Venice Vilnius Wuhan "
    "Wichita Xalapa Yangon Yerevan Zurich Zadar",
}
_NUMBERS = {"needle": range(1, 50_001), "passkey": range(10_000, 100_000)}
_ONE_IN_TESTS = 8  # of the numbers
MAX_NEEDLES = len(_CITIES["test"].split())


class Wording(NamedTuple):
    instruction: str
    needle: str
    question: str
    answer: str  # its start


WORDINGS = {
    "needle": Wording(
        "Remember the numbers.\n",
        "\nThe number of {city} is {number}.\n",
        "\nWhat is the number of {city}?",
        "The number of {city} is",
    ),
    "passkey": Wording(
        "A pass key is hidden in this text. Remember it.\n",
        "\nThe pass key is {number}. Keep it in mind: {number} is the pass key.\n",
        "\nWhat is the pass key?",
        "The pass key is",
    ),
}
PASSKEY_FILLER = "The tide comes in. The tide goes out. The gulls fly by. Another day begins. "


class Needle(NamedTuple):
    city: str
    number: int


def numbers_in(text: str) -> set[str]:
    """The numbers of a text, without commas between their thousands."""
    found = re.findall(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+(?:\.[0-9]+)?", text)
    return {each.replace(",", "") for each in found}


def mentions(text: str, number: int) -> bool:
    """Whether the text has the whole number: 4123 and 12.5 do not mention 12, and 4,123 mentions 4123."""
    return str(number) in numbers_in(text)


def _is_for_tests(number: int) -> bool:
    return zlib.crc32(b"%d" % number) % _ONE_IN_TESTS == 0


def is_for_training(needle: Needle) -> bool:
    """Whether no test has this city or this number."""
    return not _is_for_tests(needle.number) and needle.city.title() not in _CITIES["test"].split()


@dataclass(frozen=True)
class Needles:
    tokenizer: Tokenizer
    split: Literal["train", "test"]
    kind: Kind = "needle"
    chat: bool = False

    def draw(self, rng: random.Random, count: int) -> list[Needle]:
        """Draw needles that share no city and no number. The first is the one to ask for."""
        cities, numbers, needles = _CITIES[self.split].split(), _NUMBERS[self.kind], list[Needle]()
        while len(needles) < count:
            number = numbers[below(rng, len(numbers))]
            if _is_for_tests(number) == (self.split == "test") and all(number != other.number for other in needles):
                needles.append(Needle(cities.pop(below(rng, len(cities))), number))
        return needles

    def longest(self) -> Needle:
        city = max(_CITIES[self.split].split(), key=lambda name: len(self.tokenizer.encode(f"of {name} is")))
        return Needle(city, _NUMBERS[self.kind][-2])

    def prompt(self, needles: Sequence[Needle], depths: Sequence[float | None], filler: Ids, length: int) -> Ids:
        """Each needle goes after its share of the filler, or at a depth of None nowhere. `filler` repeats if short."""
        question = self.question(needles[0])
        return np.concatenate([self.context(needles, depths, filler, length, len(question)), question])

    def context(
        self, needles: Sequence[Needle], depths: Sequence[float | None], filler: Ids, length: int, question_length: int
    ) -> Ids:
        """All of `prompt` but its question."""
        wording, encode, head = WORDINGS[self.kind], self.tokenizer.encode, self._instruction()
        placed = sorted(
            (depth, encode(wording.needle.format(**needle._asdict())))
            for depth, needle in zip(depths, needles, strict=True)
            if depth is not None
        )
        if (room := length - len(head) - question_length - sum(len(ids) for _, ids in placed)) < 0:
            raise ConfigError(
                f"A length of {length} tokens leaves no room: the needles and the question take {length - room}. "
                "Use a greater length, or fewer needles."
            )
        stretches = np.split(np.resize(filler, room), [round(depth * room) for depth, _ in placed])
        between = [*(ids for _, ids in placed), []]
        ids = np.concatenate([head, *(part for pair in zip(stretches, between, strict=True) for part in pair)])
        return ids.astype(np.int64)

    def answer(self, needle: Needle) -> list[int]:
        """The ids that should follow the prompt."""
        start, encode = WORDINGS[self.kind].answer.format(city=needle.city), self.tokenizer.encode
        return encode(f"{start} {needle.number}.")[len(encode(start)) :]

    def question(self, needle: Needle) -> list[int]:
        """What comes after the filler. It ends with the start of the answer."""
        wording = WORDINGS[self.kind]
        between = ready_to_answer(self.tokenizer.chat_frame()[1]) if self.chat else "\n"
        question, answer = (part.format(city=needle.city) for part in (wording.question, wording.answer))
        return self.tokenizer.encode(question + between + answer, parse_special=self.chat)

    def _instruction(self) -> list[int]:
        tokenizer, instruction = self.tokenizer, WORDINGS[self.kind].instruction
        if not self.chat:
            return tokenizer.encode_prompt(instruction)
        return tokenizer.encode(tokenizer.chat_frame()[0] + instruction, parse_special=True)

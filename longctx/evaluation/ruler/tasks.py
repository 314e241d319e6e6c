"""The tasks. Each makes a problem whose haystack grows with `size`, and which is otherwise fixed by its seed."""

import math
import random
import string
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, cycle, islice, starmap
from typing import Any, Literal, NamedTuple

from longctx.data.draws import below, shuffled
from longctx.data.needles import PASSKEY_FILLER
from longctx.evaluation.ruler.texts import Question, QuestionSet
from longctx.tokenizers.reasoning import answer_in

_Kind = Literal["word", "number", "code"]
_SYLLABLES = [consonant + vowel for consonant in "bdfghjklmnprstvz" for vowel in "aeiou"]
_NOISE = PASSKEY_FILLER.strip()
_LONGEST_SENTENCE = 64  # in words. Some texts have no full stops


class Query(NamedTuple):
    question: str
    answer_start: str
    references: list[str]


class Problem(NamedTuple):
    instruction: str
    haystack: str
    query: Query
    further: Iterable[Query] = ()  # of the same kind, which the same haystack answers


class Draw(NamedTuple):
    """What a task makes a problem from."""

    rng: random.Random
    size: int  # of the haystack, in the task's own units
    length: int  # of the prompt, in tokens
    text: Any  # the one that the task needs


class RulerTask(NamedTuple):
    make: Callable[[Draw], Problem]
    max_new_tokens: int
    needs: Literal["haystack", "squad", "hotpotqa"] | None = None  # the option that names its text
    any_reference: bool = False
    revision: int = 1  # raised when its prompts change, so that stored samples are run again

    def score(self, reply: str, references: Sequence[str]) -> float:
        """The share of the references that occur in the answer, whatever their case. With `any_reference`, 0 or 1."""
        found = [reference.lower() in answer_in(reply).lower() for reference in references]
        return float(any(found)) if self.any_reference else sum(found) / len(found)


def _needles(
    draw: Draw,
    *,
    among: Literal["noise", "prose", "needles"],
    key: _Kind = "word",
    value: _Kind = "number",
    keys: int = 1,
    values: int = 1,
    asked: int = 1,
) -> Problem:
    rng = draw.rng
    new_keys, new_values = _distinct(rng, key), iter(partial(_random, rng, value), None)
    facts = {name: list(islice(new_values, values)) for name in islice(new_keys, keys)}

    def line(name: str, content: str) -> str:
        return f"The {value} of {name} is {content}."

    def query(*names: str) -> Query:
        references = [each for name in names for each in facts[name]]
        subject, verb = (f"{value}s", "are") if len(references) > 1 else (value, "is")
        subject += f" of {', '.join(names[:-1])} and {names[-1]}" if asked > 1 else f" of {names[0]}"
        return Query(f"What {verb} the {subject}?", f"The {subject} {verb}", references)

    needles = shuffled(rng, [line(name, each) for name in facts for each in facts[name]])
    depths = sorted(rng.random() for _ in needles)
    if among == "prose":
        start = below(rng, len(draw.text))
        words = list(islice(cycle(draw.text), start, start + draw.size))
        haystack = " ".join(_hide(needles, _between_sentences(words, depths), words))
    elif among == "noise":
        haystack = _among_lines(needles, depths, [_NOISE] * draw.size)
    else:
        others = list(islice(zip(new_keys, new_values, strict=False), draw.size))
        haystack = _among_lines(needles, depths, list(starmap(line, others)))
        facts |= {name: [content] for name, content in shuffled(rng, others)}
    names, instruction = list(facts), f"Some {value}s are hidden in this text. Remember them."
    return Problem(instruction, haystack, query(*names[:asked]), map(query, names[asked:]))


def _variable_tracking(draw: Draw) -> Problem:
    rng, value = draw.rng, str(10_000 + below(draw.rng, 90_000))
    names = list(islice(_without_repeats(lambda: _pick(rng, string.ascii_uppercase, 5)), 5))
    chain = [f"Set {name} = {source}." for name, source in zip(names, [value, *names], strict=False)]
    return Problem(
        "Some variables are set in this text. Keep track of their values.",
        _among_lines(chain, sorted(rng.random() for _ in chain), [_NOISE] * draw.size),
        Query(f"Which variables have the value {value}?", f"Five variables have the value {value}. They are", names),
    )


def _common_words(draw: Draw) -> Problem:
    often, seldom = (30, 3) if draw.length >= 4096 else (6, 1)  # as in the original, so that short prompts have room
    words = _distinct(draw.rng, "word")
    common, rare = list(islice(words, 10)), list(islice(words, draw.size))
    entries = shuffled(draw.rng, common * often + rare * seldom)
    return Problem(
        "Some words of this list occur more often than the others. Remember which.",
        " ".join(f"{number}. {word}" for number, word in enumerate(entries, 1)),
        Query("Which 10 words occur most often in the list?", "The 10 words that occur most often are", common),
    )


def _frequent_words(draw: Draw) -> Problem:
    most = 32 + draw.size  # from here up, the first five ranks have distinct counts
    words = ["...", *islice(_distinct(draw.rng, "word"), math.isqrt(most) - 1)]  # as in the original, rank 1 is noise
    text = shuffled(draw.rng, [word for rank, word in enumerate(words, 1) for _ in range(most // rank**2)])
    return Problem(
        "This text is written in made-up words. Count how often each occurs, and ignore the dots.",
        " ".join(text),
        Query(
            "Which three words, apart from the dots, occur most often in the text?",
            "The three words that occur most often are",
            words[1:4],
        ),
    )


def _question_answering(draw: Draw) -> Problem:
    rng = draw.rng
    source: QuestionSet = draw.text
    question = source.questions[below(rng, len(source.questions))]
    # Paragraphs on the same subject distract most, so they come first.
    related = [] if question.article is None else shuffled(rng, source.articles[question.article])
    unrelated = shuffled(rng, [each for each in source.paragraphs if each not in question.paragraphs])
    others = [each for each in dict.fromkeys([*related, *unrelated]) if each not in question.paragraphs] or [_NOISE]
    paragraphs = shuffled(rng, [*question.paragraphs, *islice(cycle(others), draw.size)])

    def query(asked: Question) -> Query:
        return Query(
            f"Answer from the documents, in as few words as you can. {asked.text}", "The answer is", asked.answers
        )

    def further() -> Iterator[Query]:  # a problem is made several times to find its size, and most are never asked
        shown = set(paragraphs)
        answerable = (each for each in source.questions if each is not question and shown.issuperset(each.paragraphs))
        yield from map(query, shuffled(rng, answerable))

    return Problem(
        "Read these documents. A question about them follows.",
        "\n\n".join(f"Document {number}:\n{text}" for number, text in enumerate(paragraphs, 1)),
        query(question),
        further(),
    )


TASKS = {
    "niah_single_1": RulerTask(partial(_needles, among="noise"), 128),
    "niah_single_2": RulerTask(partial(_needles, among="prose"), 128, "haystack", revision=2),
    "niah_single_3": RulerTask(partial(_needles, among="prose", value="code"), 128, "haystack", revision=2),
    "niah_multikey_1": RulerTask(partial(_needles, among="prose", keys=4), 128, "haystack", revision=2),
    "niah_multikey_2": RulerTask(partial(_needles, among="needles"), 128),
    "niah_multikey_3": RulerTask(partial(_needles, among="needles", key="code", value="code"), 128),
    "niah_multivalue": RulerTask(partial(_needles, among="prose", values=4), 128, "haystack", revision=2),
    "niah_multiquery": RulerTask(partial(_needles, among="prose", keys=4, asked=4), 128, "haystack", revision=2),
    "vt": RulerTask(_variable_tracking, 30),
    "cwe": RulerTask(_common_words, 120),
    "fwe": RulerTask(_frequent_words, 50, revision=2),
    "qa_1": RulerTask(_question_answering, 32, "squad", any_reference=True, revision=2),
    "qa_2": RulerTask(_question_answering, 32, "hotpotqa", any_reference=True),
}


def _hide(needles: Sequence[str], places: Sequence[int], filler: Sequence[str]) -> list[str]:
    """Put each needle after as many items of the filler as its place says. The places are in rising order."""
    items = list(filler)
    for needle, place in reversed(list(zip(needles, places, strict=True))):
        items.insert(place, needle)
    return items


def _among_lines(needles: Sequence[str], depths: Sequence[float], lines: Sequence[str]) -> str:
    return "\n".join(_hide(needles, [round(depth * len(lines)) for depth in depths], lines))


def _between_sentences(words: Sequence[str], depths: Sequence[float]) -> list[int]:
    """The end of the sentence at each depth, so that nothing but its meaning gives a needle away."""

    def next_end(start: int) -> int:
        places = range(start, min(start + _LONGEST_SENTENCE, len(words)))
        return next(
            (place + 1 for place in places if words[place].rstrip("\"')\u201d\u2019").endswith((".", "!", "?"))), start
        )

    return sorted(next_end(round(depth * len(words))) for depth in depths)


def _random(rng: random.Random, kind: _Kind, syllables: int = 3) -> str:
    if kind == "word":
        return _pick(rng, _SYLLABLES, syllables)
    if kind == "number":
        return str(1_000_000 + below(rng, 9_000_000))
    return str(uuid.UUID(_pick(rng, "0123456789abcdef", 32), version=4))


def _distinct(rng: random.Random, kind: _Kind) -> Iterator[str]:
    """Endless: before the words of one length run out, they get a further syllable."""
    for syllables in count(3):
        drawn = _without_repeats(partial(_random, rng, kind, syllables))
        yield from islice(drawn, len(_SYLLABLES) ** syllables // 2)


def _without_repeats(draw: Callable[[], str]) -> Iterator[str]:
    seen = set[str]()
    while True:
        if (item := draw()) not in seen:
            seen.add(item)
            yield item


def _pick(rng: random.Random, parts: Sequence[str], size: int) -> str:
    return "".join(parts[below(rng, len(parts))] for _ in range(size))

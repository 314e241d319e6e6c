"""Calibration samples: text with planted codes, a stretch of further text, and then the codes asked for."""

import random
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.data.draws import below
from longctx.data.sources import find_sources
from longctx.errors import ConfigError
from longctx.planning.compression import CONTINUATION
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import split_into_chunks

_FEWEST_CODES, _MOST_CODES, _TOKENS_FOR_A_CODE = 4, 16, 256
_MOST_TOKENS = 1 << 19  # of the data that are read
_NAMES = (
    "anchor badger candle dolphin engine falcon garden hammer island jacket kettle lantern magnet nickel orchard "
    "pencil quartz ribbon saddle tunnel umbrella violin walnut yogurt"
)
_LINE = "The secret code for {name} is"
_QUESTION = "\n\nList the secret codes that are hidden in the text."


class CalibrationSample(NamedTuple):
    ids: Tensor  # [1, T]
    prompt: int  # tokens that are read by prefill
    text: slice  # where the text goes on after the prompt
    answers: list[slice]


def read_tokens(paths: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    """Return the first tokens of the files."""
    documents = (document for source in find_sources(paths) for document in source.documents())
    chunks = (chunk for document in documents for chunk in split_into_chunks(chain(document, "\n"), tokenizer))
    return list(islice(chain.from_iterable(chunk.encode(tokenizer) for chunk in chunks), _MOST_TOKENS))


def calibration_text(tokens: list[int]) -> dict[str, list[int]]:
    """The first three quarters of the tokens calibrate and search. The rest is held out to check the choice."""
    return {"search": tokens[: 3 * len(tokens) // 4], "held-out": tokens[3 * len(tokens) // 4 :]}


def judged_sample(tokens: Sequence[int], tokenizer: Tokenizer, length: int, key: str) -> CalibrationSample:
    """Return a sample whose codes lie outside the tail, and outside any window that is searched."""
    codes = min(max(length // _TOKENS_FOR_A_CODE, _FEWEST_CODES), _MOST_CODES)
    return make_sample(tokens, tokenizer, length, min(CONTINUATION, length // 8), length // 4, key, codes)


def make_sample(
    tokens: Sequence[int],
    tokenizer: Tokenizer,
    length: int,
    continuation: int,
    far: int,
    key: str,
    codes: int = _FEWEST_CODES,
) -> CalibrationSample:
    """A sample of `length` tokens whose codes lie at least `far` before the prompt's end, in a chat if there is one."""
    rng, encode, names = random.Random(key), tokenizer.encode, _NAMES.split()
    head, asking = tokenizer.encode_prompt("Read this text.\n"), encode(_QUESTION + "\n")
    if tokenizer.chat_template is not None:
        before, after = tokenizer.with_fixed_date().chat_frame()
        head, asking = (
            encode(before + "Read this text.\n", parse_special=True),
            encode(_QUESTION + after, parse_special=True),
        )
    lines, answers = [], []
    for _ in range(codes):
        start = _LINE.format(name=names.pop(below(rng, len(names))))
        lines.append(f"{start} {10_000 + below(rng, 90_000)}")
        answers.append(slice(len(asking) + len(encode(start)), len(asking) + len(encode(lines[-1]))))
        asking += encode(lines[-1]) + encode(".\n")
    planted = [encode(f"\n{line}.\n") for line in lines]
    room = length - len(head) - len(asking) - continuation - sum(map(len, planted))
    if room < 1:
        raise ConfigError(
            f"Samples of {length} tokens have no room for text. Raise compress.length, to {length - room + 64}."
        )
    first = below(rng, len(tokens) - room - continuation + 1)
    body = list(tokens[first : first + room])
    for place, line in sorted(((below(rng, max(room - far, 1)), line) for line in planted), reverse=True):
        body[place:place] = line
    prompt = len(head) + len(body)
    ids, end = [*head, *body, *tokens[first + room : first + room + continuation], *asking], prompt + continuation
    return CalibrationSample(
        torch.tensor([ids]), prompt, slice(prompt, end), [slice(end + each.start, end + each.stop) for each in answers]
    )

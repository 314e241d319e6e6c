"""Encoding and decoding a little at a time, with the result of doing it all at once."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from longctx.tokenizers.base import Tokenizer

CONTEXT_CHARS = 64
_CONTEXT_TOKENS = 8
_WORD_END = re.compile(r"(?<=\S)\s")
_CUTS_TO_TRY = 32
_LONG_CHARS = 1 << 16


class TextChunk(NamedTuple):
    """Part of a document, with the text just before it. Some tokenizers treat the start of their input specially."""

    context: str
    text: str

    def encode(self, tokenizer: Tokenizer, parse_special: bool = False) -> list[int]:
        ids = self.encode_after_context(tokenizer, parse_special)
        return tokenizer.encode(self.text, parse_special=parse_special) if ids is None else ids

    def encode_after_context(self, tokenizer: Tokenizer, parse_special: bool) -> list[int] | None:
        """The ids of the text when it follows its context, or None if a token spans the two."""
        before = tokenizer.encode(self.context, parse_special=parse_special) if self.context else []
        ids = tokenizer.encode(self.context + self.text, parse_special=parse_special)
        return ids[len(before) :] if ids[: len(before)] == before else None


def split_into_chunks(chunks: Iterable[str], tokenizer: Tokenizer, parse_special: bool = False) -> Iterator[TextChunk]:
    """Move the edges of a document's chunks to places where a token ends."""
    context = pending = ""
    for chunk in chunks:
        held, pending = len(pending), pending + chunk
        if cut := _token_edge(pending, held, tokenizer, parse_special):
            yield TextChunk(context, pending[:cut])
            context, pending = (context + pending[:cut])[-CONTEXT_CHARS:], pending[cut:]
    if pending:
        yield TextChunk(context, pending)


def long_text_chunks(text: str, tokenizer: Tokenizer, parse_special: bool = False) -> Iterator[TextChunk]:
    """At least one chunk, and none long: in one go, a tokenizer takes a hundred times the text's size."""
    if len(text) <= _LONG_CHARS:
        return iter([TextChunk("", text)])
    slices = (text[start : start + _LONG_CHARS] for start in range(0, len(text), _LONG_CHARS))
    return split_into_chunks(slices, tokenizer, parse_special)


def encode_in_chunks(
    tokenizer: Tokenizer, text: str, *, parse_special: bool = False, as_prompt: bool = False
) -> Iterator[list[int]]:
    """The ids of `encode` or `encode_prompt`, a few at a time."""
    chunks = long_text_chunks(text, tokenizer, parse_special)
    yield (tokenizer.encode_prompt if as_prompt else tokenizer.encode)(next(chunks).text, parse_special=parse_special)
    yield from (chunk.encode(tokenizer, parse_special) for chunk in chunks)


def encode_long(tokenizer: Tokenizer, text: str, *, parse_special: bool = False, as_prompt: bool = False) -> list[int]:
    """`encode` or `encode_prompt`, in little memory."""
    return list(
        chain.from_iterable(encode_in_chunks(tokenizer, text, parse_special=parse_special, as_prompt=as_prompt))
    )


def split_off_end(text: str, tokenizer: Tokenizer, parse_special: bool) -> tuple[str, TextChunk]:
    """Cut where a token ends, whatever may follow the text. A short text is all end."""
    cut = _token_edge(text, len(text), tokenizer, parse_special) or 0
    return text[:cut], TextChunk(text[max(cut - CONTEXT_CHARS, 0) : cut], text[cut:])


def _token_edge(text: str, near: int, tokenizer: Tokenizer, parse_special: bool) -> int | None:
    """Try the ends of words from `near` on, and then any place, as some scripts have no spaces."""
    last = len(text) - CONTEXT_CHARS
    near = min(near, last - _CUTS_TO_TRY)
    if near < CONTEXT_CHARS:
        return None
    word_ends = (found.start() for found in islice(_WORD_END.finditer(text, near, last), _CUTS_TO_TRY))
    for cut in chain(word_ends, range(near, near + _CUTS_TO_TRY)):
        around = TextChunk(text[cut - CONTEXT_CHARS : cut], text[cut : cut + CONTEXT_CHARS])
        if around.encode_after_context(tokenizer, parse_special) is not None:
            return cut
    return None


class IncrementalDecoder:
    """Gives the text that tokens add to `prompt`, as soon as each character is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        # One of four neighbouring tokens starts a character, and the context must not start inside one.
        tails = [list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4)]
        self._context = next((tail for tail in tails if not tokenizer.decode(tail).startswith("\ufffd")), tails[0])
        self._tokenizer, self._pending = tokenizer, list[int]()

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            if not self._tokenizer.token_bytes(token):
                self._pending.pop()
            return self._settled(text) if len(self._pending) > 2 * _CONTEXT_TOKENS else ""
        # Keep what was just decoded whole, so that the context never starts inside a character.
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that `push` has held back."""
        decode = self._tokenizer.decode
        return decode(self._context + self._pending)[len(decode(self._context)) :]

    def _settled(self, text: str) -> str:
        """Let go of the start of a run that keeps ending inside a character, or each token would decode it again."""
        self._context, self._pending = self._pending[:-_CONTEXT_TOKENS], self._pending[-_CONTEXT_TOKENS:]
        return text[: len(text) - len(self.rest())]

"""Where generated text ends."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple, Self

from longctx.data.chat_labels import ChatLabeller
from longctx.models.config import ModelConfig
from longctx.tokenizers import Tokenizer


class Stops(NamedTuple):
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()

    @classmethod
    def of_model(cls, config: ModelConfig, tokenizer: Tokenizer, *, chat: bool = False) -> Self:
        """The end-of-text tokens and, in a chat, whatever ends a reply in the tokenizer's template."""
        ids, strings = {*config.eos_token_ids, tokenizer.eos_id}, []
        if chat:
            ids.add((labeller := ChatLabeller(tokenizer)).end_id)
            strings = labeller.stop_strings
        return cls(frozenset(each for each in ids if each is not None), tuple(strings))

    def including(self, token_ids: Iterable[int] = (), strings: Iterable[str] = ()) -> Self:
        return type(self)(self.token_ids | set(token_ids), (*self.strings, *strings))

    def special_spellings(self, tokenizer: Tokenizer) -> dict[int, str]:
        """The special tokens in the stop strings. They decode as nothing, so the text alone would never match."""
        return {
            token: tokenizer.spelling(token)
            for stop in self.strings
            for token in tokenizer.encode(stop, parse_special=True)
            if not tokenizer.decode([token]) and tokenizer.spelling(token) in stop
        }


class StopStrings:
    """Passes text on up to the first stop string, and holds back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._shown: list[bool] = []  # for each character that is held
        self.found: str | None = None

    @property
    def matched(self) -> bool:
        return self.found is not None

    def push(self, text: str, *, last: bool = False, hidden: str = "") -> str:
        """`hidden` is the spelling of a special token before `text`. It can match, but is never passed on."""
        held, shown = self._held + hidden + text, self._shown + [False] * len(hidden) + [True] * len(text)
        if found := [(held.index(stop), stop) for stop in self._stops if stop in held]:
            start, self.found = min(found)
            return "".join(compress(held[:start], shown))
        starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
        safe = len(held) if last else next(starts, len(held))
        self._held, self._shown = held[safe:], shown[safe:]
        return "".join(compress(held[:safe], shown))

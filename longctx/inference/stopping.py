"""Where generated text ends."""

from collections.abc import Iterable, Sequence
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
        labeller = ChatLabeller(tokenizer) if chat else None
        ids = {*config.eos_token_ids, tokenizer.eos_id, labeller.end_id if labeller else None}
        return cls(
            frozenset(each for each in ids if each is not None), tuple(labeller.stop_strings if labeller else ())
        )

    def including(self, token_ids: Iterable[int] = (), strings: Iterable[str] = ()) -> Self:
        return type(self)(self.token_ids | set(token_ids), (*self.strings, *strings))


class StopStrings:
    """Passes text on up to the first stop string, and holds back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.matched = False

    def push(self, text: str, *, last: bool = False) -> str:
        held = self._held + text
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self.matched = True
            return held[: min(found)]
        starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
        safe = len(held) if last else next(starts, len(held))
        self._held = held[safe:]
        return held[:safe]

"""Telling the parts of a reply apart as it arrives: its reasoning, its text and its tool calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from longctx.inference.engine import GenerationConfig
from longctx.inference.text_generator import Completion
from longctx.tokenizers import Tokenizer

Part = Literal["text", "reasoning", "call"]


class Marks(NamedTuple):
    """The tokens that open and close each part. Ordinary tokens that spell one of them are text."""

    reasoning: tuple[int, int] | None = None
    call: tuple[int, int] | None = None
    is_reasoning: bool = False  # the prompt has opened it
    label: str = ""  # what follows the opening token and is no part of the reasoning


class PartedCompletion(Completion):
    """`push` gives text of the kind that `part` then names. Stop strings cut only the text, and a call comes whole.

    The white space around reasoning and calls is dropped, since a chat template writes its own. Without marks, all is
    text.
    """

    def __init__(self, tokenizer: Tokenizer, config: GenerationConfig, marks: Marks, context: Sequence[int] = ()):
        super().__init__(tokenizer, config, context)
        self._tokenizer, self._marks, self._label = tokenizer, marks, marks.label
        self._within: Part = "reasoning" if marks.is_reasoning else "text"
        self._may_reason = marks.reasoning is not None
        self._drops_space, self._space = marks.is_reasoning, ""  # before the part, and held back after it
        self._call: list[str] = []
        self.part: Part = "text"
        self.is_text = False  # whether the last token belongs to the text

    @property
    def stop_string(self) -> str | None:
        return self._cutter.found

    def _before_stop(self, token: int, text: str, last: bool) -> str:
        self.part, self.is_text = self._within, False
        read = {"text": self._read_text, "reasoning": self._read_reasoning, "call": self._read_call}[self._within]
        return read(token, text, last)

    def _read_text(self, token: int, text: str, last: bool) -> str:
        marks = self._marks
        if marks.reasoning and token == marks.reasoning[0] and self._may_reason:
            self.part = "reasoning"
            self._cutter.push("", last=True)
            self._enter("reasoning")
            return ""
        if marks.call and token == marks.call[0]:
            text = self._trimmed(self._cutter.push(self._without_mark(token, text), last=True))
            self._enter("call")
            return text
        if self._drops_space:
            text = text.lstrip()
        self.is_text = bool(text) or not self._drops_space
        self._drops_space = not self.is_text
        self._may_reason = self._may_reason and not text.strip()
        text = self._trimmed(super()._before_stop(token, text, last))
        if last or self._cutter.matched or not (marks.call or self._may_reason):
            text, self._space = text + self._space, ""
        return text

    def _read_reasoning(self, token: int, text: str, last: bool) -> str:
        assert self._marks.reasoning is not None
        if closes := token == self._marks.reasoning[1]:
            text = self._without_mark(token, text)
        shared = next((n for n in range(len(text), 0, -1) if self._label.startswith(text[:n])), 0)
        self._label, text = "" if text[shared:] else self._label[shared:], text[shared:]
        if self._drops_space:
            text = text.lstrip()
            self._drops_space = not text
        text = self._trimmed(text)
        if closes:
            self._enter("text")
        return text

    def _read_call(self, token: int, text: str, last: bool) -> str:
        assert self._marks.call is not None
        opening, closing = self._marks.call
        if token == closing:
            call, self._call = "".join([*self._call, self._without_mark(token, text)]), []
            self._enter("text")
            return call
        is_control = not (last or text or self._tokenizer.token_bytes(token))  # as Gemma's quotation mark is
        self._call.append((self._tokenizer.spelling(token) or "") if is_control else text)
        if not last:
            return ""
        self.part = "text"  # half a call is none
        return self._tokenizer.spelling(opening) + "".join(self._call)

    def _enter(self, part: Part) -> None:
        self._within, self._may_reason, self._drops_space, self._space = part, False, True, ""

    def _trimmed(self, text: str) -> str:
        """Hold back the white space at the end, until more text follows."""
        text = self._space + text
        self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def _without_mark(self, token: int, text: str) -> str:
        return text.removesuffix(self._tokenizer.spelling(token))

"""Finding the replies in a rendered conversation, by any chat template, so that only they are trained on.

The conversation is rendered a second time with a placeholder for each reply, which shows where the replies stand.
Counting tokens would not do: a token may span an edge.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

from longctx.errors import DataError
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.chat import Message
from longctx.tokenizers.streaming import CONTEXT_CHARS, TextChunk

log = logging.getLogger(__name__)

_PLACEHOLDER = "\ue000reply\ue001"
_QUESTION = {"role": "user", "content": "Why?"}
_ADVICE = "Name another one with data.chat_template."


class ChatLabeller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, messages: Sequence[Message], *, parse_special: bool = False) -> tuple[list[int], list[bool]]:
        """The ids, and which of them are a reply or its end marker. Each prompt has the ids that it has alone."""
        ids: list[int] = []
        scored: list[bool] = []
        context = ""
        for text, is_reply in self._spans(messages if parse_special else self._tokenizer.escape_messages(messages)):
            tokens = TextChunk(context, text).encode_after_context(self._tokenizer, parse_special=True)
            if tokens is None:  # a token would span the edge, and SentencePiece puts a space before a text alone
                tokens = TextChunk("\n", text).encode(self._tokenizer, parse_special=True)
            ids += tokens
            scored += [is_reply] * len(tokens)
            context = (context + text)[-CONTEXT_CHARS:]
        return ids, scored

    @cached_property
    def end_id(self) -> int | None:
        """The special token that ends a reply, if there is one."""
        tokenizer = self._tokenizer
        for token in tokenizer.encode(self._one_turn[1], parse_special=True):
            spelling = tokenizer.spelling(token)
            if tokenizer.encode(spelling, parse_special=True) == [token] != tokenizer.encode(spelling):
                return token
        return None

    @cached_property
    def end_marker(self) -> str:
        """What follows a reply and says that it is over."""
        closing = self._one_turn[1]
        if self.end_id is not None:
            return "".join(closing.partition(self._tokenizer.spelling(self.end_id))[:2])
        marker = closing.rstrip() or closing
        log.warning("The chat template ends a reply with %r, in which this tokenizer has no special token.", marker)
        return marker

    @property
    def stop_strings(self) -> list[str]:
        """Where a reply ends, if no token says so. White space alone would also end it in the middle."""
        return [self.end_marker] if self.end_id is None and self.end_marker.strip() else []

    @cached_property
    def _one_turn(self) -> tuple[str, str]:
        """The text before the reply, and after it."""
        turn = [_QUESTION, {"role": "assistant", "content": _PLACEHOLDER}]
        return self._tokenizer.render_chat(turn, prompt=False).partition(_PLACEHOLDER)[::2]

    @cached_property
    def _reply_prefix(self) -> str:
        """What stands between a prompt and its reply, such as the space after [/INST]. The model has to write it."""
        opening, prompt = self._one_turn[0], self._tokenizer.render_chat([_QUESTION])
        return opening[len(prompt) :] if opening.startswith(prompt) else ""

    def _spans(self, messages: Sequence[Message]) -> Iterator[tuple[str, bool]]:
        text = self._tokenizer.render_chat(messages, prompt=False)
        if messages[0]["role"] == "system" and messages[0]["content"].strip() not in text:
            raise DataError(f"The chat template leaves the system prompt out. {_ADVICE}")
        opening, *afters = self._around_replies(messages)
        replies = (message["content"] for message in messages if message["role"] == "assistant")
        done, position = 0, len(opening)
        for reply, after in zip(replies, afters, strict=True):
            forms = (reply, reply.strip(), reply.lstrip(), reply.rstrip())
            shown = next((form for form in forms if text.startswith(form + after, position)), None)
            if shown is None:
                raise DataError(f"The chat template rewrites the reply {reply[:40]!r}, so it has no labels. {_ADVICE}")
            start = position - len(self._reply_prefix) * text.endswith(self._reply_prefix, done, position)
            stop = position + len(shown) + len(self.end_marker) * after.startswith(self.end_marker)
            yield from ((text[done:start], False), (text[start:stop], True))
            done, position = stop, position + len(shown) + len(after)
        yield text[done:], False

    def _around_replies(self, messages: Sequence[Message]) -> list[str]:
        """The rendered text before the first reply, and after each."""
        marked = [{**each, "content": _PLACEHOLDER} if each["role"] == "assistant" else each for each in messages]
        parts = self._tokenizer.render_chat(marked, prompt=False).split(_PLACEHOLDER)
        if len(parts) != 1 + sum(each["role"] == "assistant" for each in messages):
            raise DataError(f"The chat template does not show each reply exactly once. {_ADVICE}")
        return parts

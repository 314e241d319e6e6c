"""Finding the replies in a rendered conversation, by any chat template, so that only they are trained on.

The conversation is rendered a second time with a placeholder for each reply, which shows where the replies stand.
Counting tokens would not do: a token may span an edge.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from longctx.errors import DataError
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.chat import REASONING_FIELDS, Message, Tool
from longctx.tokenizers.reasoning import CLOSING, OPENING
from longctx.tokenizers.streaming import CONTEXT_CHARS, TextChunk, long_text_chunks

log = logging.getLogger(__name__)

_PLACEHOLDER = "\ue000reply\ue001"
_QUESTION = {"role": "user", "content": "Why?"}
_MARKED_REPLY = {"role": "assistant", "content": _PLACEHOLDER}
_THINK_TAG = re.compile(f"{OPENING}|{CLOSING}")
_ADVICE = "Name another one with data.chat_template."
_TOOL_ADVICE = "Use a model whose own template has tools, with data.chat_template=hf."


class ChatLabeller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._left_out: set[str] = set()  # the fields that a warning has named

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, *, parse_special: bool = False
    ) -> tuple[list[int], list[bool]]:
        """The ids, and which of them are a reply or its end marker. Each prompt has the ids that it has alone."""
        ids: list[int] = []
        scored: list[bool] = []
        context = ""
        tokenizer = self._tokenizer
        for text, is_reply in self._spans(
            *(messages, tools) if parse_special else tokenizer.escape_all([messages, tools])
        ):
            first, *others = long_text_chunks(text, tokenizer, parse_special=True)
            tokens = TextChunk(context, first.text).encode_after_context(tokenizer, parse_special=True)
            if tokens is None:  # a token would span the edge, and SentencePiece puts a space before a text alone
                tokens = TextChunk("\n", first.text).encode(tokenizer, parse_special=True)
            for chunk in others:
                tokens += chunk.encode(tokenizer, parse_special=True)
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
        turn = [_QUESTION, _MARKED_REPLY]
        return self._tokenizer.render_chat(turn, prompt=False).partition(_PLACEHOLDER)[::2]

    @cached_property
    def _reply_prefix(self) -> str:
        """What stands between a prompt and its reply, such as the space after [/INST]. The model has to write it."""
        opening, prompt = self._one_turn[0], self._tokenizer.render_chat([_QUESTION])
        return opening[len(prompt) :] if opening.startswith(prompt) else ""

    def _spans(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> Iterator[tuple[str, bool]]:
        render = partial(self._tokenizer.render_chat, tools=tools, prompt=False)
        text = render(messages)
        self._check_all_shown(messages, tools, text)
        replies = [message for message in messages if message["role"] == "assistant"]
        marked = [_MARKED_REPLY if message["role"] == "assistant" else message for message in messages]
        around = render(marked).split(_PLACEHOLDER)
        if len(around) != 1 + len(replies):
            raise DataError(f"The chat template does not show each reply exactly once. {_ADVICE}")
        if not replies:
            yield text, False
            return

        # What the model writes around each reply, and the text between those.
        prefixes = [self._reply_prefix * before.endswith(self._reply_prefix) for before in around[:-1]]
        markers = [self.end_marker * after.startswith(self.end_marker) for after in around[1:]]
        edges = zip(["", *markers], around, [*prefixes, ""], strict=True)
        opening, *betweens = (part.removeprefix(marker).removesuffix(prefix) for marker, part, prefix in edges)
        yield opening, False
        position = len(opening)
        for index, (reply, prefix, marker, between) in enumerate(
            zip(replies, prefixes, markers, betweens, strict=True)
        ):
            content = reply.get("content", "")
            if _is_laid_out_by_template(reply):
                stop = (text.rfind if index == len(replies) - 1 else text.find)(between, position)
            else:
                forms = (content, content.strip(), content.lstrip(), content.rstrip(), content.lstrip("\n"))
                written = (prefix + form + marker for form in forms)
                stop = next((position + len(each) for each in written if text.startswith(each + between, position)), -1)
            if stop < 0 or not text.startswith(opening):
                raise DataError(
                    f"The chat template rewrites the reply {content[:40]!r}, so it has no labels. {_ADVICE}"
                )
            span, is_target = text[position:stop], bool(reply.get("weight", 1))
            yield self._with_reasoning(reply, span, prefix) if is_target else span, is_target
            yield between, False
            position = stop + len(between)
        yield text[position:], False

    def _with_reasoning(self, reply: Message, span: str, prefix: str) -> str:
        """Put back the reasoning that a template cuts out of earlier replies. Without it, training would unlearn it."""
        thought, end, answer = reply.get("content", "").rpartition(CLOSING)
        if not end:
            if not (thought := next((reply[name] for name in REASONING_FIELDS if name in reply), "")):
                return span
            thought, answer = f"{OPENING}\n{thought}\n", f"\n\n{answer}"
        parts = filter(None, map(str.strip, _THINK_TAG.split(thought)))
        if all(span.count(part) > answer.count(part) for part in parts):
            return span
        if not (end or self._knows_think_tags) and not self._left_out.isdisjoint(REASONING_FIELDS):
            return span  # a field that this model has no use for
        if _THINK_TAG.search(span) or not span.startswith(prefix) or not (end or self._knows_think_tags):
            raise DataError(
                f"The chat template cuts the reasoning out of the reply {answer.strip()[:40]!r}, so it would not be "
                'trained on. Remove the reasoning, give that reply "weight": 0, or change data.chat_template.'
            )
        space = answer[: len(answer) - len(answer.lstrip())]
        return prefix + thought + CLOSING + space + span.removeprefix(prefix).lstrip()

    @cached_property
    def _knows_think_tags(self) -> bool:
        return CLOSING in (self._tokenizer.chat_template or "")

    def _check_all_shown(self, messages: Sequence[Message], tools: Sequence[Tool] | None, text: str) -> None:
        """A template shows a part of the conversation if changing that part changes the text."""

        def ignores(changed: Iterable[Message], tools: Sequence[Tool] | None = tools) -> bool:
            try:
                return self._tokenizer.render_chat(list(changed), tools=tools, prompt=False) == text
            except DataError:
                return False

        first, *others = messages
        fields = {name for message in messages for name in message}
        system_differs = first["role"] == "system" and first["content"].strip() not in text  # some templates edit it
        if system_differs and ignores([{**first, "content": _PLACEHOLDER}, *others]):
            raise DataError(f"The chat template leaves the system prompt out. {_ADVICE}")
        if "tool_calls" in fields and ignores({**each, "tool_calls": None} for each in messages):
            raise DataError(f"The chat template leaves tool_calls out. {_TOOL_ADVICE}")
        if any(each["role"] == "tool" for each in messages):
            for change in ({"content": _PLACEHOLDER}, {"role": "assistant"}):
                if ignores({**each, **change} if each["role"] == "tool" else each for each in messages):
                    raise DataError(f"The chat template has no place for the role tool. {_TOOL_ADVICE}")
        if tools and "tools" not in self._left_out and ignores(messages, None):
            self._report("tools")
        for name in fields & {"name", *REASONING_FIELDS} - self._left_out:
            is_put_back = name in REASONING_FIELDS and self._knows_think_tags
            if not is_put_back and ignores({**each, name: None} for each in messages):
                self._report(name)

    def _report(self, field: str) -> None:
        self._left_out.add(field)
        log.warning("The chat template does not use the field %s, so the model does not see it.", field)


def _is_laid_out_by_template(reply: Message) -> bool:
    """Whether the reply has calls or reasoning, which the template formats, so its text cannot be searched for."""
    return not reply.keys().isdisjoint(("tool_calls", *REASONING_FIELDS)) or CLOSING in reply["content"]

"""What every tokenizer offers, and how one is stored."""

import copy
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsInt

from longctx.errors import DataError
from longctx.files import write_json
from longctx.tokenizers.chat import FIXED_DATE, TEMPLATE_FILE, Message, Tool, current_date, render_chat
from longctx.tokenizers.settings import CLASS_OPTION, TokenizerSettings

MANIFEST = "longctx_tokenizer.json"
FORMAT_VERSION = 1
_ESCAPE = "\ufdd0"  # Unicode sets this aside for a program's own use
_TAG = r"<.+>|\[.+\]"
# Byte-level BPE writes each byte as a printable character: its own, or else the next one from 256 up.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTE_CHARS = {byte: byte for byte in range(256)} | {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer(ABC):
    """A tokenizer is the files that it was read from, kept byte for byte, and a few options."""

    kind: ClassVar[str]
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    starts_with_bos: bool = False  # whether its models expect BOS before a prompt
    _date: datetime | None = None  # for the chat template, in place of the current one

    def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
        self.files, self.options = dict(files), dict(options)
        self.hf_settings = TokenizerSettings(self.files)
        self._named_special = self.hf_settings.special_tokens

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """The ids of `text`, with nothing added. A special token's spelling stays text, unless `parse_special`."""
        if not (parse_special and _ESCAPE in text):
            return self._encode(text, parse_special)
        ids: list[int] = []
        for escaped, parts in groupby(self._control_pattern.split(text), lambda part: _ESCAPE in part):
            piece = "".join(parts).replace(_ESCAPE, "")
            spells_a_mark = escaped and any(mark in piece for mark in self.marks)
            ids += self._encode_unmarked(piece) if spells_a_mark else self._encode(piece, parse_special=not escaped)
        return ids

    @cached_property
    def marks(self) -> frozenset[str]:
        """The chat template's tags, such as `<tool_call>`, that are not special, and so are tokens in any text."""
        templates = "".join(self._chat_templates.values())
        return frozenset(word for word in self._added_words() if re.fullmatch(_TAG, word) and word in templates)

    def escape_special(self, text: str, marks: frozenset[str] = frozenset()) -> str:
        """Make special spellings and these `marks` stay text, even inside a template whose own are parsed."""
        for pattern in (self._special_pattern, *([_any_mark(marks)] if marks else [])):
            text = pattern.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], text)
        return text

    def escape_all(self, value: Any, marks: frozenset[str] = frozenset()) -> Any:
        """`escape_special`, with these `marks`, on every string in messages, tools or any other JSON value."""
        if isinstance(value, Mapping):
            return {self.escape_all(name, marks): self.escape_all(item, marks) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(item, marks) for item in value]
        return self.escape_special(value, marks) if isinstance(value, str) else value

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """The text of `ids`. Control tokens, and ids that have no token, give none."""
        return self._decode([int(token) for token in ids])

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 of a token within a text, with any leading space. It may be part of a character, or empty."""
        text = self.decode([*self._word, token])[len(self.decode(self._word)) :]
        return ("\ufffd" in text and self._raw_bytes(token)) or text.encode()

    @abstractmethod
    def _raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that the vocabulary spells in bytes."""

    @abstractmethod
    def _encode(self, text: str, parse_special: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _all_special(self) -> Iterable[str]:
        """The spellings that `parse_special` turns into tokens."""

    def _added_words(self) -> Iterable[str]:
        """The added tokens that are not special."""
        return ()

    def _encode_unmarked(self, text: str) -> list[int]:
        """Encode the spellings of `marks` as text too."""
        return self._encode(text, parse_special=False)

    @abstractmethod
    def spelling(self, token: int) -> str:
        """How a special token is written."""

    def encode_prompt(self, text: str, *, parse_special: bool = False) -> list[int]:
        """`encode(text, parse_special=...)`, with BOS first if the model expects it or the text is empty."""
        ids = self.encode(text, parse_special=parse_special)
        start = self.eos_id if self.bos_id is None else self.bos_id
        if start is not None and (not ids or (self.starts_with_bos and ids[0] != start)):
            return [start, *ids]
        return ids

    def encode_chat(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] | None = None, parse_special: bool = False
    ) -> list[int]:
        """Return the ids of the prompt for the next reply, by the tokenizer's own chat template.

        Args:
            messages: the conversation so far, each message with a `role` and a `content`.
            tools: the JSON schemas of the functions that the reply may call.
            parse_special: read the spellings of special tokens in the messages as those tokens.
        """
        if not parse_special:
            messages, tools = self.escape_all([messages, tools])
        return self.encode(self.render_chat(messages, tools=tools), parse_special=True)

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        prompt: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of `messages` and `tools` by the chat template. A `prompt` ends where the next reply begins.

        `options` are further variables of the template, such as `enable_thinking`.
        """
        if (template := (tools is not None and self._chat_templates.get("tool_use")) or self.chat_template) is None:
            raise DataError(
                "This tokenizer has no chat template. Name one, such as mistral or qwen: with data.chat_template "
                "in training, and with --chat-template elsewhere."
            )
        now = self._date or current_date()
        return render_chat(
            template, messages, self.special_spellings(), now=now, tools=tools, prompt=prompt, options=options
        )

    @property
    def prints_date(self) -> bool:
        """Whether a chat template asks for the date, so that the same messages give other ids the next day."""
        return any("strftime_now" in template for template in self._chat_templates.values())

    def with_fixed_date(self, date: datetime = FIXED_DATE) -> Self:
        """A copy whose chat template always prints this date. The date is not saved with the tokenizer."""
        fixed = copy.copy(self)
        fixed._date = date
        return fixed

    def chat_frame(self, system: str | None = None) -> tuple[str, str]:
        """What the chat template puts before a user's one message, with any `system` one, and before the reply."""
        mark, opening = "\x00message\x00", [] if system is None else [{"role": "system", "content": system}]
        before, found, after = self.render_chat([*opening, {"role": "user", "content": mark}]).partition(mark)
        if not found:
            raise DataError("The chat template does not pass a message on as it is. Use a plain prompt.")
        return before, after

    def special_spellings(self) -> dict[str, str]:
        """Return how the special tokens are written, by the names that chat templates use."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        own = {name: self.spelling(token) for name, token in ids.items() if token is not None}
        return self._named_special | own

    def hf_files(self) -> dict[str, bytes]:
        """The files with which transformers gives the same ids."""
        return self.files

    def save(self, folder: Path) -> None:
        """Write the files and a manifest into `folder`, which exists."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        manifest = {"format_version": FORMAT_VERSION, "kind": self.kind, "files": sorted(self.files)}
        write_json(folder / MANIFEST, manifest | {"options": self.options})

    @cached_property
    def fingerprint(self) -> str:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        # The class follows from the files, and need not have been recorded.
        options = {name: value for name, value in self.options.items() if name != CLASS_OPTION}
        return hashlib.sha256(json.dumps([self.kind, digests, options], sort_keys=True).encode()).hexdigest()

    @property
    def chat_template(self) -> str | None:
        return self._chat_templates.get("default")

    @cached_property
    def _chat_templates(self) -> dict[str, str]:
        if TEMPLATE_FILE in self.files:
            return {"default": self.files[TEMPLATE_FILE].decode()}
        given = self.hf_settings.values.get("chat_template") or {}
        if isinstance(given, list):
            return {entry["name"]: entry["template"] for entry in given}
        return {"default": given} if isinstance(given, str) else given

    @cached_property
    def _word(self) -> list[int]:
        return self.encode("a")

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self._all_special())

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of([*self._all_special(), *self.marks])


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them that it can, as one group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


_any_mark = lru_cache(maxsize=8)(any_of)

"""Hugging Face tokenizers. transformers says what a folder's is, and the `tokenizers` library runs it."""

import json
import logging
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers.models import BPE

from longctx.errors import DataError
from longctx.tokenizers.base import BYTE_CHARS, Tokenizer
from longctx.tokenizers.export import files_of_backend
from longctx.tokenizers.resolving import GENERIC, resolve
from longctx.tokenizers.settings import CLASS_OPTION, SETTINGS_FILE

log = logging.getLogger(__name__)

_END_OF_TEXT = "<|endoftext|>"  # BOS and EOS, for files that name neither a class nor those
_CLEANS_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_BYTE_OF = {chr(char): byte for byte, char in BYTE_CHARS.items()}
_LOSES_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class HuggingFaceTokenizer(Tokenizer):
    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
        super().__init__(files, options)
        settings, has_class = self.hf_settings.values, CLASS_OPTION in options
        if has_class:
            resolved = resolve(files, options[CLASS_OPTION])
            self._json, self._named_special = resolved.backend.encode(), resolved.special_tokens
        elif "tokenizer.json" in files:
            self._json = files["tokenizer.json"]
        else:  # a vocabulary and merges, to which GPT-2's class must add no token
            end = _END_OF_TEXT if _END_OF_TEXT in self.hf_settings.read_json("vocab.json") else None
            unnamed = {f"{name}_token": end for name in ("bos", "eos", "unk") if f"{name}_token" not in settings}
            self._json = resolve(files, "GPT2Tokenizer", **unnamed).backend.encode()
        self._plain = self._build()
        self._plain.encode_special_tokens = True  # which means: treat their spellings as text
        self.vocab_size = max(self._plain.get_vocab().values()) + 1
        default = None if has_class else _END_OF_TEXT
        self.bos_id, self.eos_id = self._special_id("bos_token", default), self._special_id("eos_token", default)
        self.pad_id = self._special_id("pad_token", None)

        probe = self._plain.encode("a")
        before = probe.ids[: (*probe.special_tokens_mask, 0).index(0)]
        adds_bos = ({} if has_class else settings).get("add_bos_token", before[:1] == [self.bos_id])
        self._prefix = before if has_class else []
        self.starts_with_bos = bool(options.get("starts_with_bos") or (adds_bos and self.bos_id is not None))
        if has_class and sum(probe.special_tokens_mask) > len(before):
            log.warning("In transformers, this tokenizer adds a token after each text. A prompt here gets none.")
        cleans_up = not isinstance(self._plain.model, BPE) or settings.get(_CLEANS_UP_BPE)
        self._cleans_up = has_class and cleans_up and settings.get("clean_up_tokenization_spaces")

    def encode_prompt(self, text: str, *, parse_special: bool = False) -> list[int]:
        if self._prefix in ([], [self.bos_id]):
            return super().encode_prompt(text, parse_special=parse_special)
        ids = self.encode(text, parse_special=parse_special)
        return ids if ids[: len(self._prefix)] == self._prefix else [*self._prefix, *ids]

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        backend = self._parsing if parse_special else self._plain
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _decode(self, ids: list[int]) -> str:
        text = self._plain.decode([token for token in ids if token >= 0], skip_special_tokens=True)
        for spaced in _LOSES_SPACES if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def _raw_bytes(self, token: int) -> bytes | None:
        if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", spelling := self.spelling(token)):
            return bytes.fromhex(fallback[1])
        return bytes(_BYTE_OF[char] for char in spelling) if _BYTE_OF.keys() >= set(spelling) else None

    def _all_special(self) -> list[str]:
        return [token.content for token in self._plain.get_added_tokens_decoder().values() if token.special]

    def _added_words(self) -> list[str]:
        return [token.content for token in self._plain.get_added_tokens_decoder().values() if not token.special]

    def _encode_unmarked(self, text: str) -> list[int]:
        return self._unmarked.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def spelling(self, token: int) -> str:
        return self._plain.id_to_token(token)

    def hf_files(self) -> dict[str, bytes]:
        """Files that name no class are given one, or transformers would choose it by the type of the model."""
        settings = self.hf_settings
        if settings.values.get("tokenizer_class"):
            return self.files
        if (class_name := self.options.get(CLASS_OPTION, GENERIC)) != GENERIC:
            named = settings.read_json(SETTINGS_FILE) | {"tokenizer_class": class_name}
            return self.files | {SETTINGS_FILE: json.dumps(named, indent=2).encode()}
        return self.files | files_of_backend(self, self._build(), settings.read_json(SETTINGS_FILE))

    @cached_property
    def _parsing(self) -> Any:
        return self._plain if self.hf_settings.values.get("split_special_tokens") else self._build()

    @cached_property
    def _unmarked(self) -> Any:
        backend = self._build()
        backend.add_special_tokens(sorted(self.marks))
        backend.encode_special_tokens = True
        return backend

    def _special_id(self, name: str, default: str | None) -> int | None:
        spelling = self._named_special.get(name, None if name in self.hf_settings.values else default)
        return None if spelling is None else self._plain.token_to_id(spelling)

    def _build(self) -> Any:
        try:
            backend = tokenizers.Tokenizer.from_buffer(self._json)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"The tokenizer's files cannot be read ({error}). Fetch them again.") from error
        backend.no_truncation()
        backend.no_padding()
        return backend

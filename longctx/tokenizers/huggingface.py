"""Hugging Face tokenizers, through the `tokenizers` library alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from longctx.errors import DataError
from longctx.tokenizers.base import Tokenizer

_END_OF_TEXT = "<|endoftext|>"  # GPT-2's files name no special token: its tokenizer class supplies this one


class HuggingFaceTokenizer(Tokenizer):
    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
        super().__init__(files, options)
        self._plain = self._build()
        self._plain.encode_special_tokens = True  # which means: treat their spellings as text
        self.vocab_size = max(self._plain.get_vocab().values()) + 1
        self.bos_id = self._special_id("bos_token", _END_OF_TEXT)
        self.eos_id = self._special_id("eos_token", _END_OF_TEXT)
        self.pad_id = self._special_id("pad_token", None)
        adds_bos = self.bos_id is not None and self._plain.encode("").ids[:1] == [self.bos_id]
        self.starts_with_bos = bool(options.get("starts_with_bos") or self.hf_settings.get("add_bos_token", adds_bos))

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        backend = self._parsing if parse_special else self._plain
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _decode(self, ids: list[int]) -> str:
        return self._plain.decode([token for token in ids if token >= 0], skip_special_tokens=True)

    def _all_special(self) -> list[str]:
        return [token.content for token in self._plain.get_added_tokens_decoder().values() if token.special]

    def spelling(self, token: int) -> str:
        return self._plain.id_to_token(token)

    @cached_property
    def _parsing(self) -> Any:
        return self._build()

    def _special_id(self, name: str, default: str | None) -> int | None:
        spelling = self._hf_special(name) if name in self.hf_settings else default
        return None if spelling is None else self._plain.token_to_id(spelling)

    def _build(self) -> Any:
        try:
            if "tokenizer.json" in self.files:
                backend = tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])
            else:
                backend = self._from_vocab_and_merges()
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"The tokenizer's files cannot be read ({error}). Fetch them again.") from error
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _from_vocab_and_merges(self) -> Any:
        """GPT-2's byte-level BPE in its older files, which are all that OPT has."""
        if "Qwen" in str(self.hf_settings.get("tokenizer_class")):
            raise ValueError("Qwen's splitting rules are only in its tokenizer.json, which is missing")
        lines = self.files["merges.txt"].decode().splitlines()
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self._json("vocab.json"), merges))
        prefix_space = self.hf_settings.get("add_prefix_space", False)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.decoder = tokenizers.decoders.ByteLevel()
        named = [self._hf_special(f"{name}_token") or _END_OF_TEXT for name in ("bos", "eos", "pad", "unk")]
        backend.add_special_tokens([token for token in named if backend.token_to_id(token) is not None])
        backend.add_special_tokens(list(added := self._hf_added()))
        if any(backend.token_to_id(name) != token for name, token in added.items()):
            raise ValueError("the ids of the added tokens do not follow on from the vocabulary")
        return backend

"""SentencePiece models, with their own ids."""

import io
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import sentencepiece

from longctx.errors import ConfigError, DataError
from longctx.tokenizers.base import Tokenizer, any_of
from longctx.tokenizers.export import sentencepiece_as_hf
from longctx.tokenizers.settings import MODEL_FILE


class SentencePieceTokenizer(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, files: Mapping[str, bytes], options: Mapping[str, Any]) -> None:
        super().__init__(files, options)
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=self.files[MODEL_FILE])
        except RuntimeError as error:
            raise DataError(
                "The tokenizer is not a SentencePiece model, tiktoken ranks or a tokenizer.json."
            ) from error
        self._piece_count = self._model.vocab_size()
        added = {index: token for index, token in self.hf_settings.added_tokens.items() if index >= self._piece_count}
        self._added = {index: token["content"] for index, token in added.items()}
        # Added tokens that are not special are tokens wherever they stand, and decode as their text.
        self._words = {token["content"]: index for index, token in added.items() if not token.get("special", True)}
        self._word_pattern = any_of(self._words)
        self.vocab_size = max(self._added, default=self._piece_count - 1) + 1
        own_ids = self._model.bos_id(), self._model.eos_id(), self._model.pad_id()
        self.bos_id, self.eos_id, self.pad_id = (
            self._special_id(name, own) for name, own in zip(("bos", "eos", "pad"), own_ids, strict=True)
        )
        from_hf = self.hf_settings.values.get("add_bos_token", bool(self.hf_settings.values))
        self.starts_with_bos = bool(options.get("starts_with_bos") or from_hf)

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        if not parse_special:
            return self._encode_plain(text)
        parts = self._special_pattern.split(text)
        encoded = ([self._controls[part]] if part in self._controls else self._encode_plain(part) for part in parts)
        return [token for ids in encoded for token in ids]

    def _encode_plain(self, text: str) -> list[int]:
        if not self._words:
            return self._model.encode(text)
        parts = self._word_pattern.split(text)
        encoded = ([self._words[part]] if part in self._words else self._model.encode(part) for part in parts)
        return [token for ids in encoded for token in ids]

    def _decode(self, ids: list[int]) -> str:
        shown = (token for token in ids if 0 <= token < self._piece_count or self._added.get(token) in self._words)
        return "".join(
            "".join(map(self.spelling, run)) if added else self._model.decode(list(run))
            for added, run in groupby(shown, self._added.__contains__)
        )

    def _raw_bytes(self, token: int) -> bytes | None:
        is_byte = token < self._piece_count and self._model.is_byte(token)
        return bytes.fromhex(self.spelling(token)[3:5]) if is_byte else None  # it is spelled <0xF0>

    def _all_special(self) -> list[str]:
        return list(self._controls)

    def _added_words(self) -> list[str]:
        return list(self._words)

    def _encode_unmarked(self, text: str) -> list[int]:
        return self._model.encode(text)

    def spelling(self, token: int) -> str:
        return self._added.get(token) or self._model.id_to_piece(token)

    def hf_files(self) -> dict[str, bytes]:
        return self.files if self.hf_settings.values else sentencepiece_as_hf(self, self._model)

    @cached_property
    def _controls(self) -> dict[str, int]:
        tokens = [*(token for token in range(self._piece_count) if self._model.is_control(token)), *self._added]
        return {self.spelling(token): token for token in tokens if self.spelling(token) not in self._words}

    def _special_id(self, name: str, own: int) -> int | None:
        return self._controls.get(self._named_special.get(f"{name}_token", ""), own if own >= 0 else None)


def train_sentencepiece(texts: Sequence[str], vocab_size: int) -> bytes:
    """Train a BPE model that keeps white space and spells unknown characters in bytes."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,  # a very small corpus has fewer pieces to offer
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=4 * max(map(len, texts), default=0) + 16,
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            minloglevel=2,
        )
    except RuntimeError as error:
        needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        if needed is None:
            raise DataError(f"SentencePiece cannot train on this data ({error}). Try tokenizer=bytes.") from error
        raise ConfigError(
            f"tokenizer.vocab_size={vocab_size} is below the {needed[1]} bytes and characters of this data. Raise it."
        ) from error
    return model.getvalue()

"""The JSON files beside a Hugging Face tokenizer: its special tokens, its added tokens and its options."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from longctx.errors import DataError
from longctx.tokenizers.hf_classes import CLASSES, END_OF_TEXT, GENERIC

MODEL_FILE = "tokenizer.model"
SETTINGS_FILE = "tokenizer_config.json"
CLASS_OPTION = "hf_class"
_STANDARD = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

Token = dict[str, Any]  # the arguments of a `tokenizers.AddedToken`


class HfSettings:
    """With a `class_name`, the files mean what they do to that class of transformers. Without, all of them count."""

    def __init__(self, files: Mapping[str, bytes], class_name: str | None = None) -> None:
        self._files, self.class_name = files, class_name
        own, older = self.read_json(SETTINGS_FILE), self.read_json("special_tokens_map.json")
        if class_name is None:
            self.values = older | own
        else:
            self.values = {**_default_tokens(files, class_name), **own, **({} if self.lists_added else older)}

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise DataError(f"The tokenizer's {name} is not valid JSON ({error}). Fix or replace it.") from error

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The spellings by name, such as `eos_token`. Chat templates have each as a variable."""
        return {name: token["content"] for name, token in self._named.items()}

    @property
    def declared_special(self) -> list[Token]:
        """The named special tokens and then the others, in the order in which new ones get ids."""
        unnamed = [] if self.class_name else [END_OF_TEXT]  # GPT-2's files leave it to its class
        return [*self._named.values(), *self.extra_special, *map(_token, unnamed)]

    @property
    def extra_special(self) -> list[Token]:
        """Those that have no name."""
        extra = self.values.get("extra_special_tokens") or self.values.get("additional_special_tokens")
        return list(map(_token, extra)) if isinstance(extra, list) else []

    @cached_property
    def added_tokens(self) -> dict[int, Token]:
        """By id, in order."""
        special = {token["content"] for token in self.declared_special}
        older = {} if self.class_name and self.lists_added else self.read_json("added_tokens.json")
        tokens = {
            index: {"content": content, "special": content in special or not self.class_name}
            for content, index in older.items()
        }
        tokens |= {int(index): _token(token) for index, token in self.values.get("added_tokens_decoder", {}).items()}
        return dict(sorted(tokens.items()))

    @cached_property
    def lists_added(self) -> bool:
        return "added_tokens_decoder" in self.read_json(SETTINGS_FILE)

    @cached_property
    def _named(self) -> dict[str, Token]:
        extra = self.values.get("extra_special_tokens")
        given: dict[str, Any] = dict.fromkeys(_STANDARD) | self.values | (extra if isinstance(extra, dict) else {})
        names = [name for name in given if name.endswith("_token") or name not in self.values]
        return {name: _token(given[name]) for name in names if isinstance(given[name], str | dict)}


def read_sentencepiece(content: bytes) -> Any:
    """All of a `tokenizer.model`. SentencePiece's own class does not show its settings."""
    from sentencepiece import sentencepiece_model_pb2

    try:
        return sentencepiece_model_pb2.ModelProto.FromString(content)
    except Exception as error:  # protobuf's, which is not ours to import
        raise DataError(f"The tokenizer's {MODEL_FILE} is not a SentencePiece model. Fetch it again.") from error


def _default_tokens(files: Mapping[str, bytes], class_name: str) -> Mapping[str, str]:
    if class_name != GENERIC or "tokenizer.json" in files or MODEL_FILE not in files:
        return CLASSES[class_name].special_tokens
    model = read_sentencepiece(files[MODEL_FILE]).trainer_spec
    names = [name for name in ("bos", "eos", "unk") if getattr(model, f"{name}_id") >= 0]
    return {f"{name}_token": getattr(model, f"{name}_piece") for name in names}


def _token(given: str | Mapping[str, Any]) -> Token:
    return {"content": given} if isinstance(given, str) else {name: given[name] for name in _FLAGS if name in given}

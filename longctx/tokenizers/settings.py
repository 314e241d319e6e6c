"""What the JSON files beside a tokenizer say, taken as it stands."""

import json
from collections.abc import Mapping
from typing import Any

from longctx.errors import DataError

MODEL_FILE = "tokenizer.model"
SETTINGS_FILE = "tokenizer_config.json"
CLASS_OPTION = "hf_class"


class TokenizerSettings:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self.values = self.read_json("special_tokens_map.json") | self.read_json(SETTINGS_FILE)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise DataError(f"The tokenizer's {name} is not valid JSON ({error}). Fix or replace it.") from error

    @property
    def special_tokens(self) -> dict[str, str]:
        """The spellings by name, such as `eos_token`. Chat templates have each as a variable."""
        extra = self.values.get("extra_special_tokens")
        named = {name: token for name, token in self.values.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        spellings = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}

    @property
    def added_tokens(self) -> dict[int, Mapping[str, Any]]:
        """Each one's `content` and flags, by id."""
        older = {index: {"content": content} for content, index in self.read_json("added_tokens.json").items()}
        return older | {int(index): token for index, token in self.values.get("added_tokens_decoder", {}).items()}

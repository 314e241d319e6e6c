"""Lists and dicts that were stored as text: in JSON, or as Python and NumPy print them, which is how pandas does."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# NumPy prints ['a' 'b'] without commas, which `ast.literal_eval` would take for ['ab'].
_TOKEN = re.compile(
    r"""array\((?=\[) | ,\s*(?:dtype=[\w'<]+|shape=\([\d, ]*\)) | [\s,:)]+
    | ( '(?:[^'\\\n]|\\.)*+' | "(?:[^"\\\n]|\\.)*+" | [\w.+-]+ | . )""",
    re.VERBOSE,
)
_WORDS = {"None": None, "nan": None, "True": True, "False": False}


def parse_printed(text: str) -> Any:
    """The list or dict that `text` spells, or else `text`."""
    if not text.startswith(("[", "{")) or not text.rstrip().endswith(("]", "}")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        tokens = (found[1] for found in _TOKEN.finditer(text) if found[1])
        (value,) = (_value(token, tokens) for token in tokens)
        return value
    return text


def _value(token: str, rest: Iterator[str]) -> Any:
    if token in ("[", "{"):
        items = [_value(each, rest) for each in iter(lambda: next(rest, ""), "]" if token == "[" else "}")]
        return items if token == "[" else dict(zip(items[::2], items[1::2], strict=True))
    if token in _WORDS:
        return _WORDS[token]
    if token.startswith(("'", '"')):
        return ast.literal_eval(token)
    return float(token) if "." in token or "e" in token else int(token)

"""From a request's schemas and tools to the grammar of its reply, in llguidance's dialect of Lark."""

import json
import re
import threading
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from longctx.inference.parts import Marks
from longctx.runtime.sampling.grammar import CallAfterAnswer, Grammar
from longctx.serving.limits import MAX_SCHEMA_CHARS, count_characters
from longctx.serving.schema_trial import first_problem
from longctx.serving.syntax import AFTER_ARGUMENTS, BEFORE_ARGUMENTS, BEFORE_NAME
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import TextChunk

Schema = Mapping[str, Any]
ANY_OBJECT: Schema = {"type": "object"}

# With free white space, a model can go on writing it for ever. This is also how chat templates write JSON.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# Otherwise a model that starts to write "\u00f3" has to end it as a control character.
_LAYOUT["json_allow_general_unicode_escapes"] = True
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "default", "$defs", "$schema"}
_CONTROL = b"\xff"  # to llguidance, a token that starts so is no text


class SchemaError(ValueError):
    """Why a schema cannot be followed, and the `function` that has it, if one is to blame."""

    def __init__(self, reason: str, function: str = "") -> None:
        super().__init__(reason.strip().rstrip("."))
        self.function = function


class Shape(NamedTuple):
    """What may follow the reasoning: an answer, or calls. Calls may also follow a free text."""

    schema: Schema | None  # of the answer. None is free text
    functions: Mapping[str, Schema]  # those that may be called, with the schemas of their arguments
    must_call: bool = False
    parallel: bool = True
    free_calls: bool = False  # the model writes them in its own form, and not in JSON
    repeated: Collection[str] = ()  # the functions that the model has just called twice alike


class Grammars:
    """Compiles grammars for a model with `size` logits, whose replies end with one of `ends`.

    `tags` are the tokens that no text may hold, besides the special ones.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int], tags: Collection[int]) -> None:
        self._tokenizer, self._size, self._ends, self._tags = tokenizer, size, ends, tags
        self._first_use = threading.Lock()

    def compile(self, shape: Shape, marks: Marks) -> Grammar:
        """This may take seconds, but llguidance lets go of the GIL."""
        _check({"": ANY_OBJECT if shape.schema is None else shape.schema, **shape.functions})
        others = {name: schema for name, schema in shape.functions.items() if name not in shape.repeated}
        if not (shape.must_call and shape.schema is None and 0 < len(others) < len(shape.functions)):
            return Grammar(self._matcher(self._source(shape, marks)))
        # A small model that is done with its results, and is made to call at once, repeats its last call for ever.
        assert marks.call is not None
        free = self._source(shape._replace(must_call=False), marks)
        forced = self._source(shape._replace(functions=others), marks._replace(reasoning=None))
        return CallAfterAnswer(self._matcher(free), self._matcher(forced), marks.call[0], self._ends)

    def _matcher(self, source: str) -> LLMatcher:
        with self._first_use:
            vocabulary = self._vocabulary
        matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise SchemaError(matcher.get_error().partition("\n")[0])
        return matcher

    def _source(self, shape: Shape, marks: Marks) -> str:
        rules, start, bodies = [r"TEXT: /(?s:.+)/", r"GAP: /[ \n]{1,2}/"], "", list[str]()
        if marks.reasoning:
            opening, closing = marks.reasoning
            rest = f"TEXT? <[{closing}]> GAP?"
            start = rest if marks.is_reasoning else f"(<[{opening}]> {rest})?"
        if not shape.must_call:
            bodies.append("TEXT?" if shape.schema is None else "answer")
            rules += [] if shape.schema is None else [f"answer: %json {_json(shape.schema)}"]
        if shape.functions:
            assert marks.call is not None
            text = "" if shape.must_call or shape.schema is not None else "TEXT?"
            bodies.append(f"{text} call {'(GAP? call)*' if shape.parallel else ''}")
            rules += self._call_rules(shape, *marks.call)
        return "\n".join(["%llguidance {}", f"start: {start} ({' | '.join(bodies)})", *rules])

    def _call_rules(self, shape: Shape, opening: int, closing: int) -> list[str]:
        if shape.free_calls:
            return [f"call: <[{opening}]> <[^{','.join(map(str, sorted({closing, *self._ends})))}]>* <[{closing}]>"]
        numbers: dict[str, int] = {}  # functions with the same schema share its rule
        choices = [
            f"{json.dumps(name + BEFORE_ARGUMENTS)} arguments_{numbers.setdefault(_json(schema), len(numbers))}"
            for name, schema in shape.functions.items()
        ]
        body = f"{json.dumps(BEFORE_NAME)} ({' | '.join(choices)}) {json.dumps(AFTER_ARGUMENTS)}"
        return [
            f"call: <[{opening}]> {body} <[{closing}]>",
            *(f"arguments_{n}: %json {rule}" for rule, n in numbers.items()),
        ]

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        wrapped = TokenizerWrapper(_Vocabulary(self._tokenizer, self._size, self._ends, self._tags))
        return LLTokenizer(wrapped, eos_token=sorted(self._ends))


def _json(schema: Schema) -> str:
    is_combined = re.search('"(allOf|oneOf)"', json.dumps(schema))  # its parts could then not be closed one by one
    return json.dumps({**(schema if is_combined else _closed(schema)), "x-guidance": _LAYOUT})


def _closed(schema: Any) -> Any:
    """Allow a plain object only the properties that it lists. A small model would add others without end."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for name in ("properties", "$defs"):
        if isinstance(schema.get(name), dict):
            closed[name] = {key: _closed(part) for key, part in schema[name].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if isinstance(schema.get("anyOf"), list) and not schema.keys() & {"properties", "required"}:
        closed["anyOf"] = list(map(_closed, schema["anyOf"]))
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_OBJECT and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and listed and all(str(name) in listed for name in required):
        closed["additionalProperties"] = False
    return closed


def _check(schemas: Mapping[str, Schema]) -> None:
    """Refuse what llguidance cannot take, without letting it try in this process. The keys are functions' names."""
    count_characters(schemas)
    texts = {name: _json(schema) for name, schema in schemas.items() if schema != ANY_OBJECT}
    if sum(map(len, texts.values())) > MAX_SCHEMA_CHARS:
        raise SchemaError(f"the schemas of a reply may have {MAX_SCHEMA_CHARS:,} characters in all")
    if texts:
        _try(tuple(texts.items()))


@lru_cache(maxsize=64)  # an agent sends the same schemas in every turn
def _try(schemas: tuple[tuple[str, str], ...]) -> None:
    if problem := first_problem([text for _, text in schemas]):
        index, reason = problem
        raise SchemaError(reason, schemas[index][0])


class _Vocabulary:
    """Any kind of tokenizer, as llguidance's `TokenizerWrapper` takes one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int], tags: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(ends)
        self.tokens = [b""] * size
        for token in range(min(size, tokenizer.vocab_size)):
            text = b"" if token in ends or token in tags else tokenizer.token_bytes(token)
            self.tokens[token] = text if text and _CONTROL not in text else b"%b<%d>" % (_CONTROL, token)
        self._of_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of a text that the grammar dictates. A tokenizer may add a space to it, or normalise it."""
        escaped = self._tokenizer.escape_special(text.decode(errors="replace"), self._tokenizer.marks)
        for context in ("", "\n"):
            tokens = TextChunk(context, escaped).encode(self._tokenizer, parse_special=True)
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]

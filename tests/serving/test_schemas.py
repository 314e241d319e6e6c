"""A reply that ends by itself matches its schema, and a schema that cannot be followed is refused with the reason."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch

from longctx.inference.parts import Marks
from longctx.runtime.sampling import Sampler, Sampling
from longctx.runtime.sampling.grammar import Grammar
from longctx.serving import grammars
from longctx.serving.grammars import Grammars, Shape
from tests.data.test_tokenizers import tokenizer  # noqa: F401
from tests.serving.scripted import scripted
from tests.serving.servers import wait_for
from tests.tuning import chat

NAMES = ["a", "Å b", 'q"', "<tool_call>", "<|im_end|>", "x-guidance"]


def random_schema(rng, depth=2):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": rng.choice(["boolean", "null", ["boolean", "null"]])},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(5, 500), "multipleOf": rng.randint(1, 5)},
        {"type": "number", "minimum": low, "maximum": low + 0.5},
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
        {"type": "string", "pattern": rng.choice(["^[a-c]{2}-[0-9]$", "^(yes|no)$"])},
        {"enum": rng.sample([*NAMES, 1, None, [2]], 3)},
        {"$ref": "#/$defs/flag"},
    ]
    if not depth:
        return rng.choice(leaves)
    inner = {name: random_schema(rng, depth - 1) for name in rng.sample(NAMES, 2)}
    required = list(inner)[: rng.randint(0, 2)]
    branches = [
        {"type": "object", "properties": inner, "required": required},
        {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randint(0, 1), "maxItems": 2},
        {"anyOf": list(inner.values())},
    ]
    return rng.choice([*branches, rng.choice(leaves)])


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("schemas")) as server:
        yield server


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_a_random_model_keeps_to_random_schemas(server, count):
    def ends(seed):
        schema = random_schema(random.Random(seed)) | {"$defs": {"flag": {"type": "boolean"}}}
        options = {"temperature": 1, "seed": seed, "max_tokens": 120, "reasoning_effort": "none"}
        choice = server.chat(chat("a"), **options, **as_format(schema)).choices[0]
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), schema)
        return choice.finish_reason == "stop"

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(ends, range(count))) >= 0.9 * count


def test_every_kind_of_tokenizer_can_be_held(tokenizer):  # noqa: F811
    schema = {"type": "array", "items": {"enum": ["a whale", " 🦈é", "</s>"]}, "minItems": 4, "maxItems": 4}
    size, end, tokens = tokenizer.vocab_size + 3, tokenizer.eos_id, []
    grammar = Grammars(tokenizer, size, {end}, ()).compile(Shape(schema, {}), Marks())
    sample = Sampler(Sampling(temperature=1, seed=0), torch.device("cpu"), processors=[grammar])
    while end not in tokens and not grammar.error:
        tokens.append(sample(torch.zeros(1, size)).item())
    jsonschema.validate(json.loads(tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    ("more", "keys"),
    [({}, ["a"]), ({"additionalProperties": True}, ["a", "b"]), ({"required": ["a", "b"]}, ["a", "b"])],
)
def test_an_object_has_unlisted_properties_only_if_its_schema_speaks_of_them(server, more, keys):
    server.says('{"a": null, "b": 2}')
    schema = {"type": "object", "properties": {"a": {"type": "null"}}} | more
    assert (
        list(json.loads(server.chat(chat("a"), max_tokens=40, **as_format(schema)).choices[0].message.content)) == keys
    )


@pytest.mark.parametrize("text", ["Kraków 🦈", "a\x00\n\\"])
def test_a_string_may_have_escapes(server, text):
    server.says(json.dumps(text))
    assert (
        json.loads(server.chat(chat("a"), max_tokens=40, **as_format({"type": "string"})).choices[0].message.content)
        == text
    )


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2500)} | {"2500": {}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "whale"}, "Invalid type: whale"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#"}, "no value matches it"),
        ({"const": "a" * 100_000}, "100,000 characters"),
        (nested(300), "100 levels deep"),
        (CHAIN, "nests too deeply"),  # llguidance overflows its stack
        pytest.param({"properties": {str(i): {} for i in range(8000)}}, "2 seconds", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_with_the_reason(server, schema, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.chat(chat("a"), **as_format(schema))


def test_a_tools_schema_is_refused_by_its_name_if_it_is_to_be_held(server):
    functions = [{"name": "good", "parameters": {"required": ["a"]}}, {"name": "bad", "parameters": {"not": {}}}]
    tools = [{"type": "function", "function": function} for function in functions]
    server.chat(chat("a"), tools=tools, max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="the tool bad cannot be followed") as refusal:
        server.chat(chat("a"), tools=tools, tool_choice="required")
    assert refusal.value.param == "tools"


def test_slow_schemas_hold_up_no_other_request(server, monkeypatch):
    begun, over = threading.Event(), threading.Event()
    monkeypatch.setattr(grammars, "first_problem", lambda _: (begun.set(), over.wait(), (0, "too slow"))[-1])
    with ThreadPoolExecutor(40) as pool:  # more than the event loop has threads
        asked = {"messages": chat("a"), **as_format({"const": "slow"})}
        slow = [pool.submit(server.post, "chat/completions", json=asked) for _ in range(40)]
        try:
            wait_for(begun.is_set)
            assert server.chat(chat("a"), max_tokens=1).choices
        finally:
            over.set()
    assert {each.result().status_code for each in slow} == {400}


def test_a_grammar_that_gives_up_ends_its_own_reply(server, monkeypatch):
    monkeypatch.setattr(Grammar, "error", "too complex")
    with pytest.raises(openai.InternalServerError, match="any further: too complex"):
        server.chat(chat("a"), response_format={"type": "json_object"})
    assert server.chat(chat("a"), max_tokens=1).choices

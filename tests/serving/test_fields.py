"""The types of the `openai` and `anthropic` packages, field by field."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Literal, Required, Union, get_args, get_origin, get_type_hints

import openai
import pytest
from anthropic.types import message_create_params
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import is_typeddict

from longctx.inference import GenerationConfig, Stops
from longctx.inference.jobs import Finished, Job, NewToken, TokenScore
from longctx.inference.parts import Marks, PartedCompletion
from longctx.runtime.sampling import Sampling
from longctx.serving.api_error import ApiError
from longctx.serving.protocols.chat import ChatAnswer, ChatRequest
from longctx.serving.protocols.messages import MessagesRequest
from longctx.serving.protocols.responses import ResponsesRequest
from tests.data.test_tokenizers import tokenizer  # noqa: F401
from tests.helpers import saved, tiny_model
from tests.serving.servers import running
from tests.tuning import CHATML, chat, chat_tokenizer

ROUTES = {
    "completions": (completion_create_params.CompletionCreateParamsStreaming, {"prompt": "A whale"}),
    "chat/completions": (chat_create_params.CompletionCreateParamsStreaming, {"messages": chat("A whale")}),
}
PLAIN = {"model": "tiny", "seed": 1, "max_tokens": 2}
SAMPLES = {str: ["", "a"], int: [-1, 0, 1, 2, 10**30], float: [-1.0, 0.0, 0.5, 1.0, 2.0], bool: [False, True]}

# For each field, the values that are answered, as null is wherever it is allowed. Any other is refused by name.
ALL, NONE = (lambda _: True), (lambda _: False)
# With these the reply is that of a request without the field.
WITHOUT_EFFECT = {
    **dict.fromkeys(("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"), ALL),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ALL),
    **dict.fromkeys(("parallel_tool_calls", "stream_options", "reasoning_effort"), ALL),  # with this chat template
    **dict.fromkeys(("audio", "moderation", "web_search_options"), NONE),
    **dict.fromkeys(("tools", "functions", "suffix"), lambda x: not x),
    "best_of": lambda n: n == 1,
    **dict.fromkeys(("tool_choice", "function_call"), lambda choice: choice in ("none", "auto")),
    "modalities": lambda kinds: "audio" not in kinds,
    "verbosity": lambda level: level == "medium",
    "model": lambda name: name == "tiny",
    "top_logprobs": lambda count: count == 0,  # as `logprobs` is off
}
# What these do is tested in the other files of this folder, and below.
HONOURED = {
    **dict.fromkeys(("seed", "stop", "echo", "stream", "frequency_penalty", "presence_penalty"), ALL),
    "response_format": ALL,
    "logit_bias": lambda bias: all(abs(each) <= 100 for each in bias.values()),
    "n": lambda n: 1 <= n <= 256,
    **dict.fromkeys(("max_tokens", "logprobs"), lambda count: 0 <= count <= 20),
    "max_completion_tokens": lambda count: count == PLAIN["max_tokens"],
    "temperature": lambda value: value >= 0,
    "top_p": lambda value: 0 <= value <= 1,
    "prompt": lambda prompt: prompt == "" or (prompt and all(map(is_prompt, prompt))),
    "messages": lambda messages: messages and all(map(is_text, messages)),
}


def is_prompt(part):
    return isinstance(part, str) or (part != [] and all(0 <= x < 9 for x in (part if type(part) is list else [part])))


def is_text(message):
    parts = message["content"] if isinstance(message.get("content"), list) else []
    is_call = message["role"] in ("tool", "function") or any(map(message.get, ("tool_calls", "function_call", "audio")))
    return not is_call and all(part["type"] in ("text", "refusal") for part in parts)


def values_of(kind):
    """Each literal and each member of a union, a few numbers and strings, and objects that vary one field at a time."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return list(arguments)
    if origin in (Union, Required, type(int | None)):
        return [value for each in arguments for value in values_of(each)]
    if is_typeddict(kind):
        hints = get_type_hints(kind, vars(sys.modules[kind.__module__]), include_extras=True)
        fields = {name: values_of(hint) for name, hint in hints.items()}
        least = {name: fields[name][0] for name, hint in hints.items() if get_origin(hint) is Required}
        return [least, *(least | {name: x} for name, xs in fields.items() for x in xs if least.get(name, ...) != x)]
    if origin is dict:
        return [{}, *({"5": value} for value in values_of(arguments[1]))]
    if origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        return [[], *([value] for value in values_of(arguments[0]))]
    return [None] if kind is type(None) else SAMPLES.get(kind, ["a"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    named = chat_tokenizer("{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{% endfor %}" + CHATML)
    model = tiny_model("llama", vocab_size=named.vocab_size, n_layers=1)
    with running(saved(model, tmp_path_factory.mktemp("fields") / "base", named)) as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_each_value_of_each_field_is_honoured_or_refused_by_name(server, route):
    kind, plain = ROUTES[route]
    expected, wrong = server.post(route, json=PLAIN | plain).json()["choices"], []
    for name, hint in get_type_hints(kind).items():
        is_answered = (WITHOUT_EFFECT | HONOURED)[name]
        for value in ["tiny", "a"] if name == "model" else values_of(hint):
            response = server.post(route, json=PLAIN | plain | {name: value})
            if value is None or is_answered(value):
                is_right = response.ok and (name in HONOURED or response.json()["choices"] == expected)
            else:
                error = response.json().get("error", {})
                is_right = response.status_code in (400, 404) and (error["param"] or "").partition(".")[0] == name
            wrong += [] if is_right else [f"{name}={value!r}: {response.text[:200]}"]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("types", "kind", "plain", "followed", "without_effect"),
    [
        (
            response_create_params.ResponseCreateParamsStreaming,
            ResponsesRequest,
            {"input": "a"},
            "input instructions max_output_tokens temperature top_p tools tool_choice parallel_tool_calls text "
            "reasoning model stream stream_options prompt_cache_key include",
            "metadata prompt_cache_options prompt_cache_retention safety_identifier service_tier store user "
            "background context_management top_logprobs truncation",
        ),
        (
            message_create_params.MessageCreateParamsStreaming,
            MessagesRequest,
            {"messages": chat("a")},
            "messages system max_tokens stop_sequences tools tool_choice thinking output_config model stream",
            "cache_control inference_geo metadata service_tier speed",
        ),
    ],
    ids=["responses", "messages"],
)
def test_each_value_of_the_other_protocols_is_taken_or_refused_by_name(types, kind, plain, followed, without_effect):
    expected, taken = kind.parse(json.dumps(plain).encode()), set()
    for name, hint in get_type_hints(types).items():
        for value in (value for value in values_of(hint) if value is not None):
            try:
                asked = kind.parse(json.dumps(plain | {name: value}).encode())
            except ApiError as error:
                assert (error.status, error.param.partition(".")[0]) == (400, name)  # noqa: PT017
            else:
                assert asked.turn if name in followed.split() else asked == expected
                taken.add(name)
    assert taken == {*followed.split(), *without_effect.split()}


def test_the_ends_of_the_sampling_ranges(server):
    def reply(**options):
        return server.post("completions", json={"prompt": "a", "seed": 1, "max_tokens": 6} | options).json()["choices"]

    assert reply(top_k=0) == reply(top_k=-1) == reply(top_k=10**30) == reply(temperature=1)
    assert reply(stop="") == reply(stop=[""]) == reply(temperature=0.7, top_p=0.9) == reply()
    assert reply(top_p=0) == reply(temperature=1e-320) == reply(temperature=1, min_p=1) == reply(temperature=0)
    assert reply(temperature=0) != reply()
    assert all(reply(**{name: x}) for name in ("repetition_penalty", "temperature") for x in (1e-300, 1e300, 10**30))


def test_all_of_a_message_reaches_the_template(server):
    def length(**message):
        return server.chat([*chat("a"), {"role": "assistant"} | message, *chat("b")], max_tokens=0).usage.prompt_tokens

    assert length(content=None) == length() == (empty := length(content=""))
    assert length(name="Ann") == length(reasoning_content="Hm.") == length(refusal="No.") == empty + 3
    assert length(content=[{"type": "refusal", "refusal": "No."}]) == empty + 3


def test_responses_are_of_the_packages_types(server):
    asked = {"messages": chat("a"), "logprobs": True, "top_logprobs": 2} | PLAIN
    ChatCompletion.model_validate(server.post("chat/completions", json=asked).json())
    Completion.model_validate(server.post("completions", json={"prompt": "a", "logprobs": 0} | PLAIN).json())
    stream = server.post("chat/completions", json=asked | {"stream": True, "stream_options": {"include_usage": True}})
    chunks = [json.loads(event.removeprefix("data: ")) for event in stream.text.split("\n\n")[:-2]]
    assert all(map(ChatCompletionChunk.model_validate, chunks))
    assert [chunk["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]


@pytest.mark.parametrize(("text", "stops"), [("Fish 🦈 swim", ()), ("Fish 🦈 swim far away", (" far", " swimming"))])
def test_the_bytes_of_a_chats_logprobs_join_to_its_text(tokenizer, text, stops):  # noqa: F811
    config = GenerationConfig(99, Sampling(), Stops(frozenset([tokenizer.eos_id]), stops))
    answer = ChatAnswer("tiny", tokenizer, [Job([9], config, top_logprobs=1)], ChatRequest(messages=chat("a")), str)
    reply = PartedCompletion(tokenizer, config, Marks())
    chunks = []
    for token in [*tokenizer.encode(text), tokenizer.eos_id]:
        if reply.finish_reason is None:
            answer.push(0, NewToken(reply.push(token), TokenScore(token, -1.0, {token: -1.0})))
            chunks += answer.chunks(0)
    answer.push(0, Finished("stop", 0, 0, reply.stop_string))
    entries = [entry for chunk in (*chunks, *answer.chunks(0)) for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == reply.text.encode() == "Fish 🦈 swim".encode()
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)


def test_the_client_does_not_retry_when_the_memory_runs_out(server):
    calls = []

    def fail(*_):
        calls.append(1)
        raise MemoryError

    hook = server.service.scheduler.model.embedding.register_forward_hook(fail)
    with hook, pytest.raises(openai.InternalServerError, match="memory has run out"):
        server.client.with_options(max_retries=2).chat.completions.create(model="tiny", messages=chat("Why?"))
    assert len(calls) == 1

"""A request past a limit is refused before it costs much, and one below costs in proportion to its size."""

import json
import socket
import threading
import tracemalloc
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.serving import limits
from longctx.serving.api_error import ApiError
from longctx.serving.protocols.chat import ChatRequest
from longctx.serving.protocols.completions import CompletionAnswer, CompletionRequest
from longctx.serving.turns import Turns
from tests.inference.test_sharing import lines_run
from tests.serving.servers import running, wait_for
from tests.tuning import base_model

MESSAGE = b'{"role":"user","content":"a"}'


def listing(name, item, count):
    return b'{"%s":[%s%s]}' % (name, (item + b",") * (count - 1), item)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited") / "base"
    with running(base_model("llama", folder, max_position_embeddings=20_000)) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "item", "count", "words"),
    [
        (b"messages", MESSAGE, 10**6, "at most 10,000 messages"),
        (b"messages", MESSAGE, 10_001, "at most 10000 items"),
        (b"messages", b'{"role":"user","content":"%s"}' % (b" " * 10**6), 30, "first 640,000 characters"),
        (b"prompt", b"[]", 10**7, "250,000 objects"),
        (b"prompt", b"0", 15 * 10**6, "2,020,000 values"),
        (b"prompt", b'"%s"' % (b" " * 10**6), 30, "first 640,000 characters"),
        (b"prompt", b"9" * 4000, 100, "more than 300 digits"),
        (b"prompt", b"0", 17 * 10**6, "larger than 32"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_takes_little_memory(server, name, item, count, words):
    body = listing(name, item, count)
    tracemalloc.start()
    response = server.post("completions" if name == b"prompt" else "chat/completions", data=body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words in response.json()["error"]["message"]
    assert peak < 128 * 2**20


@given(st.lists(st.text('\\"{[,a', max_size=6), max_size=5))
def test_what_a_string_holds_is_not_counted(strings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_NODES", 1 + len(strings))
        patch.setattr(limits, "MAX_JSON_VALUES", len(strings))
        limits.check_json(json.dumps(strings).encode(), 0)
        with pytest.raises(ApiError):
            limits.check_json(json.dumps([*strings, {}]).encode(), 0)


@pytest.mark.parametrize(
    ("kind", "name", "item", "count"),
    [(ChatRequest, b"messages", MESSAGE, 100), (CompletionRequest, b"prompt", b'"a"', 25)],
)
def test_ten_times_the_input_is_ten_times_the_work(server, kind, name, item, count):
    bodies = [listing(name, item, n) for n in (1, count, 10 * count)]
    _, few, many = (lines_run(lambda body=body: kind.parse(body).jobs(Turns(server.service))) for body in bodies)
    assert many <= 10.5 * few


def test_an_echo_of_control_tokens_is_decoded_a_token_at_a_time_and_outside_the_event_loop(server, monkeypatch):
    tokenizer, decoded, threads = server.service.tokenizer, [], set()
    decode, logprobs = tokenizer.decode, CompletionAnswer._logprobs

    def watched(self, index, scores):
        threads.update(threading.current_thread().name for _ in scores)
        return logprobs(self, index, scores)

    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    monkeypatch.setattr(CompletionAnswer, "_logprobs", watched)
    chunks = list(server.complete([tokenizer.eos_id] * 1000, echo=True, logprobs=1, max_tokens=0, stream=True))
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks) == 1000
    assert sum(decoded) < 10 * 1000
    assert "http" not in threads


def test_a_client_that_does_not_take_its_log_probabilities_is_dropped(server, monkeypatch):
    released, release = [], server.service.scheduler.release
    monkeypatch.setattr("longctx.serving.guard.BODY_SECONDS", 0.5)
    monkeypatch.setattr(server.service.scheduler, "release", lambda jobs: release(jobs) or released.append(jobs))
    monkeypatch.setattr(CompletionAnswer, "whole", lambda _: {"large": "a" * 2**25})
    body = b'{"prompt": "a", "logprobs": 0}'
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
        client.sendall(body)
        wait_for(lambda: released)
        assert 0 < sum(map(len, iter(lambda: client.recv(2**20), b""))) < 2**25

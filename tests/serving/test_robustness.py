"""Limits, hang-ups, kills and full disks."""

import http.client
import json
import os
import random
import resource
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import requests
import torch

from longctx.checkpoints import cache_file
from longctx.planning.work import cache_bytes
from longctx.serving import service
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose, saved, tiny_model
from tests.inference.scheduling import job_for, submitted, text
from tests.processes import run_command
from tests.serving.servers import command, running, wait_for
from tests.tuning import base_model, chat

DOCUMENT = prose(70)
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
LONG = {"max_position_embeddings": 2**21}


@contextmanager
def connection(server, body):
    """A request that is sent, and hung up on when the block ends."""
    client = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=300)
    try:
        client.request("POST", "/v1/completions", json.dumps(body))
        yield client
    finally:
        client.close()


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def test_the_key_guards_everything_but_health():
    with command("--checkpoint", base_model(), environment={"LONGCTX_API_KEY": "sesame"}) as (server, _):
        assert urlsplit(server.url).hostname == "127.0.0.1"
        assert requests.get(f"{server.root}/health").json() == {"status": "ok"}
        for path in ("/metrics", "/v1/models", "/nowhere"):
            for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sésame"}):
                assert requests.get(server.root + path, headers=headers).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.complete("a")
        server.client.api_key = "sesame"
        assert server.complete("a").usage.completion_tokens


def test_the_body_and_the_queue_have_limits_and_a_hang_up_frees_its_place():
    with running(base_model("yoco", **LONG), http={"max_body": 1000, "max_requests": 2}) as server:
        for body in (b" " * 1001, iter([b" " * 600] * 2)):  # the second has no stated length
            assert server.post("completions", data=body).json()["error"]["code"] == "body_too_large"
        with connection(server, ENDLESS), connection(server, ENDLESS | {"stream": True}):
            wait_for(lambda: server.metric("longctx_jobs_running") == 2)
            with pytest.raises(openai.RateLimitError, match="2 requests already"):
                server.complete("a")
        server.wait_until_idle()
        assert server.metric("longctx_cancelled_jobs_total") == 2
        assert server.complete("a").usage.completion_tokens


def test_a_body_that_never_ends_gives_up_its_place(monkeypatch):
    monkeypatch.setattr("longctx.serving.guard.BODY_SECONDS", 0.05)
    with running(base_model()) as server, socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert client.recv(99).startswith(b"HTTP/1.1 408")


def test_a_long_prefill_sends_keep_alives_and_a_failure_ends_the_stream(monkeypatch):
    monkeypatch.setattr("longctx.serving.app.KEEP_ALIVE_SECONDS", 0.01)
    release = threading.Event()

    def stall(*_):
        release.wait(300)
        raise MemoryError

    with running(base_model()) as server:
        server.service.scheduler.model.embedding.register_forward_hook(stall)
        with connection(server, {"prompt": "a", "stream": True}) as client:
            response = client.getresponse()
            first = response.readline()
            release.set()
            assert first == b": keep-alive\n"
            assert b"MemoryError" in response.read()
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="MemoryError"):
                list(server.complete("a", stream=stream))


def test_clients_at_once_share_steps_and_get_the_replies_that_they_get_alone():
    prompts, options = [prose(5 + 9 * i, i) for i in range(4)], {"max_tokens": 150, "extra_body": {"ignore_eos": True}}
    with running(base_model()) as server, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: server.complete(prompt, **options).choices, prompts))
        assert server.metric("longctx_decoding_steps_total") < 4 * 149
        assert together == [server.complete(prompt, **options).choices for prompt in prompts]


def mixed_request(server, expected, number):
    """Return what became of it."""
    rng = random.Random(number)
    kind = rng.choice(["whole", "whole", "stream", "new", "new", "score", "hang up", "malformed", "too long"])
    prompt, text = rng.choice(list(expected.items()))
    if kind == "whole":
        assert server.complete(prompt).choices[0].text == text
    elif kind == "stream":
        assert "".join(chunk.choices[0].text for chunk in server.complete(prompt, stream=True)) == text
    elif kind == "new":
        assert server.chat(chat(prose(rng.randrange(150), number)), temperature=1).choices[0].finish_reason
    elif kind == "score":
        assert server.complete([prompt, "a b"], echo=True, logprobs=1, max_tokens=1).choices[1].logprobs.tokens
    elif kind == "hang up":
        stream = rng.random() < 0.5
        with connection(server, ENDLESS | {"prompt": prompt, "max_tokens": 1000, "stream": stream}) as client:
            assert not stream or client.getresponse().readline()
    else:
        body = json.dumps({"prompt": prompt * (1 if kind == "malformed" else 1000)})
        response = server.post("completions", data=body[: rng.randrange(len(body))] if kind == "malformed" else body)
        wanted = "invalid_json" if kind == "malformed" else "context_length_exceeded"
        assert (response.status_code, response.json()["error"]["code"]) == (400, wanted)
    return kind


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_mixed_requests_from_sixteen_clients(count):
    bounds = ["--cache-dir", "cache", "--cache-memory", "2MB", "--cache-disk", "4MB"]
    with command("--checkpoint", base_model("yoco", max_position_embeddings=2048), *bounds) as (server, process):
        prompts = [DOCUMENT[: 40 * i] + prose(3, i) for i in range(1, 7)]
        expected, kinds, sizes = {prompt: server.complete(prompt).choices[0].text for prompt in prompts}, Counter(), []
        for first in range(0, count, count // 5):
            with ThreadPoolExecutor(16) as pool:
                numbers = range(first, first + count // 5)
                kinds.update(pool.map(lambda number: mixed_request(server, expected, number), numbers))
            server.wait_until_idle()
            sizes.append(process.memory_info().rss / 2**20)
        print(dict(kinds), "MiB:", [round(size) for size in sizes])
        assert len(kinds) == 7
        assert sizes[-1] - sizes[2] < 30
        assert server.metric("longctx_cache_memory_bytes") <= 2e6
        process.terminate()
        errors = process.communicate()[1]
        assert (process.returncode, "Traceback" in errors) == (0, False), errors
    assert 0 < sum(file.stat().st_size for file in Path("cache").iterdir()) <= 4e6


def test_a_signal_ends_running_requests_clearly_and_a_restart_finds_the_cache():
    arguments = ["--checkpoint", base_model("yoco", **LONG), "--cache-dir", "cache"]
    with command(*arguments) as (server, process):
        first = server.chat(chat(DOCUMENT + " Who?"))
        with connection(server, ENDLESS) as client:
            wait_for(lambda: server.metric("longctx_jobs_running"))
            process.send_signal(signal.SIGINT)
            assert "stopping" in json.load(client.getresponse())["error"]["message"]
        process.communicate()
        assert process.returncode == 0
    with command(*arguments) as (server, _):
        assert cached(server.chat(chat(DOCUMENT + " And where?"))) > first.usage.prompt_tokens - 50
        assert server.chat(chat(DOCUMENT + " Who?")).choices == first.choices


def killed_in_its_third_write(*arguments):
    writes, whole = iter([False, False, True]), cache_file.write_weights

    def write(path, *content):
        whole(path, *content)
        if next(writes):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    cache_file.write_weights = write
    run_command(*arguments)


def on_a_disk_with_little_room(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    run_command(*arguments)


@pytest.mark.parametrize("fault", [killed_in_its_third_write, on_a_disk_with_little_room])
def test_a_fault_while_the_cache_is_written_costs_only_a_miss(fault):
    with running(base := base_model("yoco")) as server:
        expected = server.complete(DOCUMENT)
    with command("--checkpoint", base, "--cache-dir", "cache", function=fault) as (server, process):
        if fault is killed_in_its_third_write:
            with connection(server, {"prompt": DOCUMENT}):
                process.communicate()
            assert list(Path("cache").glob(".*/new"))
        else:
            assert [server.complete(DOCUMENT).choices for _ in range(2)] == [expected.choices] * 2
            process.terminate()
            assert "will not outlast this process" in process.communicate()[1]
    with running(base, cache_dir=Path("cache")) as server:
        again = server.complete(DOCUMENT)
    assert again.choices == expected.choices
    assert cached(again) < again.usage.prompt_tokens - 1
    assert not list(Path("cache").glob(".*/new"))


def test_mistakes_on_the_command_line(cli):
    serve = ["serve", "--checkpoint", base_model("gpt2"), "--port"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in cli(*serve, taken.getsockname()[1]).error
    assert "guard nothing" in cli(*serve, 0, "--api-key", "").error
    assert "not a size" in cli(*serve, 0, "--cache-memory", "lots").error
    assert "table of 512 positions" in cli(*serve, 0, "--max-context", 513).error
    assert "base/config.json" in cli(*serve, 0, "--cache-dir", "base/config.json").error


def test_short_of_memory_it_still_batches_within_a_context_that_fits(monkeypatch):
    saved(model := tiny_model("llama", vocab_size=264, max_position_embeddings=4096), "short", open_tokenizer("bytes"))
    warned = []
    weights, row = sum(each.nbytes for each in model.parameters()), cache_bytes(model, 4000, torch.float32)
    monkeypatch.setattr(service.log, "warning", lambda message, *_: warned.append(message.split()[0]))
    monkeypatch.setattr(service, "available_memory", lambda _: weights + 2 * row)
    with service.open_service("short", [], service.ServiceConfig()) as opened:
        assert (opened.max_context, warned) == (4000, ["--cache-memory", "--max-context"])
        for seed in range(4):
            submitted(opened.scheduler, job_for(text(10, seed)))
        opened.scheduler.step()
        assert opened.scheduler.jobs_running == 4

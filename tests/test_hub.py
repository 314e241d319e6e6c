"""The Hub's client against a server here that behaves as bad networks do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from longctx.errors import CheckpointError
from longctx.files import hub

COMMIT, CONTENT = "a" * 40, b'{"dim": 1}'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, fault, headers = self.server, self.server.fault, {"ETag": '"b"', "X-Repo-Commit": COMMIT}
        server.requests += 1
        server.asked.set()
        if fault == "silent":
            server.closing.wait()
            return
        status, body = 200, CONTENT
        if fault == "portal":
            body, headers = b"<html>Sign in</html>", {}
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(CONTENT), "oid": "b"}]).encode()
        elif "/api/" in self.path:
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}).encode()
        elif fault == "gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request awaits a review."}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if fault == "cut" and body == CONTENT else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests = None, 0
        server.asked, server.closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_silent_until", 0)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's tries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.closing.set()
        server.shutdown()


def fetch():
    return (hub.Hub(cache_dir=Path("cache")).fetch("owner/name", ["config.json"]) / "config.json").read_bytes()


@pytest.mark.parametrize(("fault", "requests"), [("silent", 1), ("portal", 3)])
def test_a_cached_model_opens_on_a_bad_network(server, fault, requests, monkeypatch):
    assert fetch() == CONTENT
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1 if fault == "silent" else 10)
    server.fault, server.requests = fault, 0
    server.asked.clear()
    assert [fetch() for _ in range(3)] == [CONTENT] * 3
    assert server.asked.wait(10)  # the client may have given up before the server read the request
    assert server.requests == requests


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("silent", "timed out"),
        ("portal", "wants you to sign in"),
        ("cut", "did not give it"),
        ("gated", "awaits a review"),
    ],
)
def test_otherwise_the_cause_is_named_and_a_later_try_works(server, fault, words, monkeypatch):
    server.fault = fault
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1 if fault == "silent" else 10)
        with pytest.raises(CheckpointError, match=words):
            fetch()
    server.fault = None
    assert fetch() == CONTENT

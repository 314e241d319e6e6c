"""With the defaults, nobody gets at what is not theirs."""

import os
import shutil
from pathlib import Path

import pytest
import requests

import longctx
from longctx.errors import ConfigError
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.prefix_files import open_folder
from longctx.serving.access import Access
from tests.compatibility.test_caches_1 import CACHES
from tests.inference.scheduling import PLENTY, answered, drain, job_for, model_of, scheduler_for, submitted, text
from tests.serving.servers import running
from tests.tuning import base_model, chat

PAGE = "http://pages.example"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_model("llama", tmp_path_factory.mktemp("guarded") / "base")


def status(server, **headers):
    return server.post("completions", data='{"prompt": "a", "max_tokens": 0}', headers=headers).status_code


def cached(server, key, pin, **options):
    server.client.api_key = key
    usage = server.chat(chat(f"My PIN is {pin}"), max_tokens=0, extra_body=options).usage
    return usage.prompt_tokens_details.cached_tokens


def test_a_web_page_cannot_use_a_server_without_a_key(base):
    with running(base) as server:
        for origin in (PAGE, "null", "", "http://localhost:3000"):
            assert status(server, Origin=origin) == 403
        for host in ("pages.example:8000", "localhost.pages.example", "127.0.0.1.pages.example", "a@localhost", "["):
            assert status(server, Host=host) == 403
        assert "--allow-host" in requests.get(f"{server.root}/metrics", headers={"Host": "pages.example"}).text
        assert server.metric("longctx_prompt_tokens_total") == 0
        for host in ("localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:8000"):
            assert status(server, Host=host) == 200


@pytest.mark.parametrize("keys", [[], ["sesame"]])
def test_pages_and_hosts_that_are_named_get_cors(base, keys):
    access = Access(api_keys=keys, origins=["HTTP://pages.example:80/"], hosts=["LLM.example:8000"])
    with running(base, http={"access": access}) as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for origin, allowed in ((PAGE, PAGE), ("http://other.example", None)):
            preflight = requests.options(f"{server.url}/completions", headers=asking | {"Origin": origin})
            error = server.post("completions", headers={"Origin": origin})
            assert preflight.ok == bool(allowed)
            assert [each.headers.get("Access-Control-Allow-Origin") for each in (preflight, error)] == [allowed] * 2
        key = {"Authorization": "Bearer sesame"}
        assert status(server, Origin=PAGE, Host="llm.example", **key) == 200
        assert status(server, Host="proxy.example", **key) == (200 if keys else 403)


def test_guesses_at_another_clients_prompt_look_alike_after_a_restart_too(base):
    settings = {"http": {"access": Access(api_keys=["ann", "bob"])}, "cache_dir": Path("cache")}
    with running(base, **settings) as server:
        cached(server, "ann", 4711)
        assert cached(server, "bob", 4711) == 0
        for name in ("cache_salt", "prompt_cache_key"):
            assert [cached(server, "ann", pin, **{name: str(pin)}) for pin in (9999, 4999, 4799, 4711)] == [0] * 4
        assert cached(server, "bob", 4711, cache_salt="4711") == 0
    with running(base, **settings) as server:
        assert cached(server, "ann", 4711) == cached(server, "ann", 4711, cache_salt="4711") == 20
    with running(base, cache_dir=Path("cache")) as server:
        assert cached(server, "ann", 4711) == 0


@pytest.mark.parametrize("kind", ["llama", "yoco"])
def test_another_scope_neither_waits_for_a_prompt_nor_finds_it_or_its_reply(kind):
    scheduler = scheduler_for(model_of(kind))

    def submit(prompt, scope):
        (job := job_for(prompt)).cache_scope = scope
        return submitted(scheduler, job)

    ann, bob = submit(text(100), "ann"), submit(text(100), "bob")
    scheduler.step()
    assert scheduler.jobs_running == 2
    drain(scheduler)
    later = [submit(text(100) + answered(ann).tokens, scope) for scope in ("ann", "")]
    drain(scheduler)
    assert [answered(events).cached for events in (ann, bob, *later)] == [0, 0, 104, 0]


def test_old_files_are_in_no_keys_cache_and_become_private():
    path = shutil.copytree(CACHES / "llama/prefixes", Path("prefixes"))
    with open_folder(path) as folder:
        prefixes = PrefixCache(longctx.load(CACHES / "llama/model"), PLENTY, folder, PLENTY)
        first = next(file for files in prefixes._older._files.values() for file in files if not file.start)
        found = [prefixes.within(scope).find(first.tokens).shared for scope in ("ann", "")]
    assert found == [0, len(first.tokens)]
    assert {file.stat().st_mode & 0o777 for file in path.glob("*.prefix")} == {0o600}


def test_only_their_owner_reads_caches(base, request):
    before = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(before))
    for folder in ("own", "mixed", "mixed/other"):
        Path(folder).mkdir()
    for folder in ("own", "mixed"):
        with running(base, cache_dir=Path(folder)) as server:
            server.complete("My PIN is 4711")
    longctx.save_cache(model := longctx.load(base), model.new_cache(), "saved")
    paths = ["own", "mixed", "saved", next(Path("own").glob("*.prefix")), next(Path("mixed").glob("*.prefix"))]
    assert [Path(path).stat().st_mode & 0o777 for path in paths] == [0o700, 0o755, 0o600, 0o600, 0o600]


def test_beyond_the_loopback_address_a_key_is_needed_or_waived(cli, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It has begun to listen."))
    assert "--no-api-key" in cli("serve", "--host", "0.0.0.0").error
    with pytest.raises(ConfigError, match="Anyone who can reach ::"):
        Access().check_address("::")
    Access().check_address("::1")
    Access(no_api_key=True).check_address("0.0.0.0")
    Access(api_keys=["sesame"]).check_address("0.0.0.0")


def test_the_flags_and_the_variable(cli, monkeypatch):
    given = []
    monkeypatch.setattr("longctx.serving.server.serve", lambda *arguments: given.append(arguments[-1].access))
    monkeypatch.setenv("LONGCTX_API_KEY", "open sesame\r\n\r\nbob\n")
    cli("serve", "--allow-origin", "*", "--allow-host", "llm")
    cli("serve", "--api-key", "a", "--api-key", "b")
    assert given == [Access(api_keys=["open sesame", "bob"], origins=["*"], hosts=["llm"]), Access(api_keys=["a", "b"])]
    assert "at odds" in cli("serve", "--no-api-key").error
    assert "not an origin" in cli("serve", "--allow-origin", "pages.example").error
    assert "not a host's name" in cli("serve", "--allow-host", PAGE).error

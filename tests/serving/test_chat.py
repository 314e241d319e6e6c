import gzip
import io
import signal
import tarfile
from pathlib import Path

import pytest

from longctx.inference.prefill import ChunkedPrefill
from longctx.runtime.sampling import Sampling
from longctx.serving.conversation import ChatConfig, Conversation
from longctx.serving.service import ServiceConfig, open_service
from tests.data.test_dates import dated_model, set_day  # noqa: F401
from tests.helpers import prose
from tests.serving.servers import running
from tests.tuning import base_model, chat


@pytest.fixture
def talk(cli, monkeypatch):
    def run(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(line + "\n" for line in lines)))
        return cli("chat", "base", "--exact", "--temperature", 0, "--max-new-tokens", 12, *arguments)

    return run


def test_a_conversation_is_the_servers_and_shares_its_cache(talk):
    base_model("yoco")
    Path("a.txt").write_text(prose(30))
    Path("b.txt").write_text(prose(9, 1), encoding="utf-16")
    lines = ["Who?", "", "Why?", "/clear", "Who?", "/exit", "Unread"]
    outcome = talk(lines, "--file", "a.txt", "--file", "b.txt", "--system", "Be brief.", "--cache-dir", "cache")
    opening = f"a.txt:\n{prose(30)}\n\nb.txt:\n{prose(9, 1)}\n\nWho?"
    with running("base", cache_dir=Path("cache")) as server:
        first = server.chat(chat(opening, system="Be brief."))
        reply = first.choices[0].message.content
        second = server.chat(chat(opening, reply, "Why?", system="Be brief.")).choices[0].message.content
    assert (outcome.status, outcome.out) == (0, f"{reply}\n{second}\n{reply}\n")
    assert first.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    ("published", "given", "used"),
    [({}, {}, (0.7, 0.9)), ({"temperature": 0.5}, {}, (0.5, None)), ({}, {"temperature": 1.5}, (1.5, None))],
)
def test_sampling_follows_the_flags_then_the_model_then_a_default(published, given, used, monkeypatch):
    with open_service(base_model(), [], ServiceConfig()) as service:
        jobs, submit = [], service.scheduler.submit
        monkeypatch.setattr(service, "_published", published)
        monkeypatch.setattr(service.scheduler, "submit", lambda new, notify: jobs.extend(new) or submit(new, notify))
        Conversation(service, [], ChatConfig((), None, 1, Sampling(**given))).ask("Who?", lambda _: None)
    assert [(job.config.sampling.temperature, job.config.sampling.top_p) for job in jobs] == [used]


def test_ctrl_c_ends_the_reply_and_keeps_the_conversation(monkeypatch):
    shown, before = [], signal.getsignal(signal.SIGINT)

    def write(text):
        shown.append(text)
        if len(shown) == 5:
            signal.raise_signal(signal.SIGINT)

    with open_service(base_model(), [], ServiceConfig(prefill_chunk_size=8)) as service:
        conversation = Conversation(service, [], ChatConfig((), None, 100, Sampling(temperature=0)))
        conversation.ask("Who?", write)
        assert len(shown) == 5
        assert conversation.turns == chat("Who?", "".join(shown))
        with monkeypatch.context() as patch:  # while it reads, there is no reply to keep
            read = ChunkedPrefill.next_chunk
            patch.setattr(ChunkedPrefill, "next_chunk", lambda self: signal.raise_signal(signal.SIGINT) or read(self))
            conversation.ask(prose(20), write)
        conversation.ask("Why?", write)
        assert [turn["content"] for turn in conversation.turns[::2]] == ["Who?", "Why?"]
    assert signal.getsignal(signal.SIGINT) is before


def test_a_question_that_does_not_fit_is_refused_and_the_next_is_answered(talk):
    base_model()
    outcome = talk(["x" * 600, "Who?"])
    assert "context of 512" in outcome.err
    assert "1 of 2 questions got no reply" in outcome.err
    assert (outcome.status, outcome.out) == (2, talk(["Who?"]).out)


def test_a_piped_line_that_is_not_utf8_is_lost_alone(cli, talk, monkeypatch):
    base_model()
    expected = talk(["Who?", "Why?"])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfWho?\r\ncaf\xe9?\nWhy?"), "utf-8"))
    outcome = cli("chat", "base", "--exact", "--temperature", 0, "--max-new-tokens", 12)
    assert (outcome.status, outcome.out, outcome.err.count("not valid UTF-8")) == (2, expected.out, 1)
    assert (expected.status, expected.err.count("cut off after 12 tokens")) == (0, 2)
    assert "as the context is full" in talk(["Who?"], "--max-context", 23).err


def test_a_dated_template_is_explained_and_a_fixed_date_keeps_the_cache(talk, request, monkeypatch):
    go_to_day, model = map(request.getfixturevalue, ("set_day", "dated_model"))
    assert "set LONGCTX_DATE=2027-03-09" in talk([]).err
    monkeypatch.setenv("LONGCTX_DATE", "2027-03-09")
    assert "LONGCTX_DATE" not in talk([]).err
    with running(model) as server:
        server.chat(chat(prose(20)))
        go_to_day(10)
        usage = server.chat(chat(prose(20))).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    monkeypatch.setenv("LONGCTX_DATE", "yesterday")
    assert "not a date" in talk([]).error


def test_files_that_cannot_be_talked_about(talk):
    base_model()
    Path("empty.txt").write_text("\n")
    Path("long.txt").write_text("x" * 600)
    assert "Cannot read missing.txt" in talk([], "--file", "missing.txt").error
    assert "has no text" in talk([], "--file", "empty.txt").error
    assert "--max-context" in talk([], "--file", "long.txt", "--read-all").error


def test_archives_and_huge_files_are_refused_before_the_model_is_looked_for(talk):
    Path("cyrillic.txt").write_text("\u041a\u0438\u0442 \u0438", encoding="utf-16-le")
    Path("latin.txt").write_text("A whale", encoding="utf-16-be")
    with tarfile.open("notes.tar.gz", "w:gz") as archive:
        archive.add("latin.txt")
    # Its end is damaged, so reading on to it would give another error.
    Path("huge.txt.gz").write_bytes(gzip.compress(b"whale " * 2**16) * 430 + b"\x1f\x8b")
    for name in ("cyrillic.txt", "latin.txt", "notes.tar.gz"):
        assert "as UTF-8" in talk([], "--file", name).error
    assert "over 33,554,432 characters" in talk([], "--file", "huge.txt.gz").error

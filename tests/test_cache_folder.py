"""What longctx keeps on disk is private, and can be listed and cleared."""

import stat
from pathlib import Path

import pytest

from tests.helpers import prose


@pytest.fixture
def prepare(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    Path("book.txt").write_text(prose(300))
    return lambda: cli("prepare", "data.path=book.txt", "tokenizer.vocab_size=300", "data.seq_len=16", "--json").json


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_only_its_owner_can_enter_the_default_folder_although_it_was_open(prepare, monkeypatch, tmp_path):
    monkeypatch.delenv("LONGCTX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Path("longctx").mkdir()
    Path("longctx").chmod(0o755)
    prepare()
    assert {mode(each) for each in ("longctx", "longctx/tokens", "longctx/tokenizers")} == {0o700}


def test_clearing_frees_what_is_listed_and_leaves_the_users_own(cli, prepare, monkeypatch):
    monkeypatch.setenv("LONGCTX_CACHE", "team")
    Path("team/tokens").mkdir(parents=True)
    Path("team/tokens").chmod(0o775)
    Path("team/tokens/mine.txt").write_text("Keep this.")
    before = prepare()
    assert (mode("team/tokens"), mode("team/tokenizers")) == (0o775, 0o700)
    listed = cli("cache", "list", "--json").json
    sizes = {each["kind"]: each["bytes"] for each in listed["kinds"]}
    assert listed["total_bytes"] == sizes["tokens"] + sizes["tokenizers"]
    assert "Did you mean tokens?" in cli("cache", "clear", "tokenizers", "token").error
    assert cli("cache", "clear", "tokens", "--json").json["freed_bytes"] == sizes["tokens"] > 0
    assert cli("cache", "clear", "--json").json["freed_bytes"] == sizes["tokenizers"] > 0
    assert [each.name for each in Path("team").rglob("*") if each.is_file()] == ["mine.txt"]
    assert prepare() == before

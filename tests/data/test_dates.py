"""A chat template that prints today's date, as SmolLM3's does."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest

import longctx
from longctx.errors import ConfigError
from tests.helpers import saved, tiny_model
from tests.tuning import CHATML, QUICK, chat, chat_tokenizer, chats, curve, write_records

DATED = "{{ strftime_now('%d %B %Y') }}" + CHATML


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        clock = type("Clock", (datetime,), {"now": staticmethod(lambda: datetime(2027, 3, day))})
        monkeypatch.setattr("longctx.tokenizers.chat.datetime", clock)

    set_day(9)
    return set_day


@pytest.fixture
def dated_model():
    tokenizer = chat_tokenizer(DATED)
    return saved(tiny_model("llama", vocab_size=tokenizer.vocab_size), "base", tokenizer)


def test_needle_trials_of_an_unknown_date_are_run_again(cli, dated_model):
    command = "eval", "needle", "--checkpoint", dated_model, "--length", 300, "--depth", 0, "--trials", 1, "--json"
    header = Path(cli(*command).json["out"], "needle.json")
    assert "0 of 1 trials" in cli(*command).err
    header.write_text(json.dumps(json.loads(header.read_text()) | {"date": None}))
    header.parent.rename("needle/earlier")
    assert "1 of 1 trials" in cli(*command).err


def test_a_prompt_has_todays_date_unless_the_user_fixes_one(set_day, monkeypatch):
    tokenizer = chat_tokenizer(DATED)
    assert (tokenizer.prints_date, chat_tokenizer().prints_date) == (True, False)
    assert tokenizer.with_fixed_date().render_chat(chat("q")).startswith("01 January 2026")
    assert tokenizer.render_chat(chat("q")).startswith("09 March 2027")
    monkeypatch.setenv("LONGCTX_DATE", "2026-07-04")
    assert tokenizer.render_chat(chat("q")).startswith("04 July 2026")
    monkeypatch.setenv("LONGCTX_DATE", "04/07/2026")
    with pytest.raises(ConfigError, match="LONGCTX_DATE=04/07/2026 is not a date"):
        tokenizer.render_chat(chat("q"))


def test_a_run_resumes_the_next_day_without_its_token_cache(cli, set_day, dated_model):
    data = [f"data.path={write_records('chats.jsonl', chats())}", "data.cache_dir=cache", "data.seq_len=128"]
    tune = ["train", *QUICK, "task=finetune", f"checkpoint={dated_model}", *data]
    assert cli(*tune, "run_dir=straight").status == cli(*tune, "run_dir=stopped", "trainer.stop_at=1").status == 0
    shutil.rmtree("cache")
    set_day(10)
    assert cli("train", "--resume", "stopped").status == 0
    assert curve("stopped", "train_loss") == curve("straight", "train_loss")
    assert longctx.load_tokenizer("stopped").render_chat(chat("q")).startswith("10 March 2027")


@pytest.mark.parametrize(
    "command",
    [
        ["ruler", "--task", "niah_single_1", "--length", 500, "--samples", 1],
        ["needle", "--length", 300, "--depth", 0, "--trials", 1],
        ["generation", "--method", "perplexity", "--data", "chats.jsonl"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")
def test_an_evaluation_is_the_same_the_next_day(cli, set_day, dated_model, command, monkeypatch):
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    write_records("chats.jsonl", chats(2))

    def outcome():
        result = cli("eval", *command, "--checkpoint", dated_model, "--json").json
        shutil.rmtree("cache", ignore_errors=True)
        return result.get("metrics"), {path: path.read_text() for path in Path().rglob("trials.jsonl")}

    first = outcome()
    set_day(10)
    assert any(first)
    assert outcome() == first

"""No command, with --force or without, changes a file of the user's own."""

import json
from pathlib import Path

import pytest

import longctx
from tests.helpers import prose, tiny_model
from tests.test_files import contents
from tests.tuning import QUICK, base_model, chats, write_records

SCORE = "eval perplexity --checkpoint base --data book.txt --max-tokens 40"
TRAIN = f"train {' '.join(QUICK)} task=finetune checkpoint=base data.path=chats.jsonl"


@pytest.fixture(autouse=True)
def _files():
    base_model()
    write_records("chats.jsonl", chats())
    write_records("timed.jsonl", [{"time": "noon", "text": prose(30)}])
    for name, text in {"book.txt": prose(99), "papers/thesis.tex": "Chapter 1", "mine/c.yaml": "seed: 1"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("site").mkdir()
    Path("site/config.json").write_text("{}")
    Path(base_model(folder="annotated"), "notes.md").write_text("It works.")


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("init --out mine --config mine/c.yaml tokenizer=bytes", "holds the source mine/c.yaml"),
        ("convert hf-to-native base papers", "holds thesis.tex"),
        ("convert hf-to-native base papers/thesis.tex", "is a file"),
        ("convert native-to-hf base annotated", "holds notes.md"),
        ("convert quantize base site model.quantization=int8", "holds config.json"),
        ("shard --world-size 2 --checkpoint base --out papers", "holds thesis.tex"),
        ("compress base papers", "holds thesis.tex"),
        (f"{TRAIN} run_dir=papers", "holds thesis.tex"),
        (f"{TRAIN} eval.log_path=chats.jsonl", "other than a log"),
        (f"{SCORE} --log-path book.txt", "other than a log"),
        ("eval perplexity --checkpoint base --data timed.jsonl --log-path timed.jsonl", "other than a log"),
        ("eval generation --checkpoint base --data chats.jsonl --log-path chats.jsonl", "other than a log"),
        (f"{SCORE} --plot book.txt", "other than a plot"),
        ("generate --checkpoint base --prompt-file book.txt --save-cache book.txt", "other than a saved cache"),
        ("generate --checkpoint base --prompt a --save-cache base/model.safetensors", "other than a saved cache"),
    ],
)
def test_the_users_files_are_as_they_were(cli, command, named):
    before = contents(".")
    assert named in cli(*command.split(), "--force").error
    assert contents(".") == before


def test_saving_from_python_spares_them_too():
    model, before = tiny_model("llama"), contents(".")
    with pytest.raises(longctx.LongctxError, match=r"holds thesis\.tex"):
        longctx.save(model, "papers", force=True)
    with pytest.raises(longctx.LongctxError, match="other than a saved cache"):
        longctx.save_cache(model, model.new_cache(), "book.txt", force=True)
    assert contents(".") == before


def test_force_replaces_each_kind_of_result(cli):
    base_model("yoco", "yoco")
    for command in (
        "convert hf-to-native base out",
        "convert native-to-hf yoco out",
        "shard --world-size 2 --checkpoint base --out out",
        f"{TRAIN} task=lora logger=csv eval.method=generation eval.max_new_tokens=1 run_dir=out",
        "init --out out tokenizer=bytes model.dim=32",
        *["generate --checkpoint base --prompt-file book.txt --save-cache book.cache --max-new-tokens 0"] * 2,
        *[f"{SCORE} --plot plot.svg --log-path log"] * 2,
    ):
        outcome = cli(*command.split(), "--force")
        assert outcome.status == 0, outcome.err
    assert [json.loads(line)["step"] for line in Path("log").read_text().splitlines()] == [None, None]

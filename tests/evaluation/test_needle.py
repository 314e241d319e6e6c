import json
import re
from pathlib import Path

import pytest
import torch

from longctx.evaluation.replies import greedy_reply
from longctx.models.base import LanguageModel
from longctx.tokenizers import open_tokenizer
from tests.helpers import VARIANTS, prose, saved, tiny_model
from tests.tuning import base_model, read_lines

BYTES = open_tokenizer("bytes")
SMALL = ["eval", "needle", "--checkpoint", "model", "--depth", 0, "--depth", 1, "--trials", 2, "--json"]


@pytest.fixture
def reader(monkeypatch):
    """A stand-in that looks up the number asked for in the last 400 tokens. It lists the prompts that it has read."""
    saved(tiny_model("yoco", vocab_size=BYTES.vocab_size), "model", BYTES)
    prompts, reply, real_prefill = [], [], LanguageModel.prefill

    def speak(*_, **__):
        logits = torch.zeros(1, 1, BYTES.vocab_size)
        logits[..., BYTES.pad_id], logits[..., reply.pop(0)] = 2, 1  # PAD is banned
        return logits

    def prefill(model, ids, *_, cache, **__):
        real_prefill(model, ids[:, :1], cache=cache)
        prompts.append(ids[0].tolist())
        seen, _, start = BYTES.decode(ids[0, -400:]).rpartition("\n")
        found = re.search(rf"{start}( \d+)", seen)
        reply[:] = [*BYTES.encode(found[1] if found else " unknown"), BYTES.eos_id]
        return speak()[0]

    monkeypatch.setattr(LanguageModel, "prefill", prefill)
    monkeypatch.setattr(LanguageModel, "forward", speak)
    return prompts


@pytest.mark.parametrize("task", [[], ["--needles", 3], ["--passkey"], ["--haystack", "book.txt"]])
def test_the_table_shows_where_a_model_stops_finding(cli, reader, task):
    Path("book.txt").write_text(prose(40))
    result = cli(*SMALL, "--length", 900, "--length", 300, "--length", 400, *task).json
    assert result["by_length"] == [
        {"length": 300, "accuracy": 1, "0%": 1, "100%": 1},
        {"length": 400, "accuracy": 1, "0%": 1, "100%": 1},
        {"length": 900, "accuracy": 0.5, "0%": 0, "100%": 1},
    ]
    assert result["effective_length"] == 400
    assert list(map(len, reader)) == [300] * 4 + [400] * 4 + [900] * 4
    assert json.loads(Path(result["out"], "results.json").read_text()) == result
    assert Path(result["out"], "heatmap.png").read_bytes().startswith(b"\x89PNG")
    assert ("whale" in BYTES.decode(reader[-1])) == ("--haystack" in task)


def test_other_settings_get_the_same_prompts_and_are_compared(cli, reader, monkeypatch):
    def reply(model, *arguments, **options):
        answer = greedy_reply(model, *arguments, **options)
        return "" if len(reader) in (5, 7) else answer  # trial 0 of the second model, at both depths

    monkeypatch.setattr("longctx.evaluation.needle.greedy_reply", reply)
    result = cli(*SMALL, "--length", 300, "--versus", "model.cache_dtype=int8").json
    (other,) = result["versus"]
    assert reader[:4] == reader[4:]
    assert (result["accuracy"], result["standard_error"], other["accuracy"]) == (1, 0, 0.5)
    assert [other[name] for name in ("standard_error", "difference", "difference_error")] == pytest.approx(
        [0.5, -0.5, 0.5]
    )
    assert json.loads(Path(result["out"], "results.json").read_text()) == result


def test_without_the_needle_nothing_is_found(cli, reader):
    result = cli(*SMALL, "--length", 300, "--needles", 3, "--remove-needle").json
    assert (result["accuracy"], result["effective_length"], len(reader[0])) == (0, 0, 300)


def test_an_interrupted_test_goes_on_and_a_seed_fixes_the_prompts(cli, reader):
    command = [*SMALL, "--length", 300, "--out", "out"]
    whole, lines = cli(*command).json, Path("out/trials.jsonl").read_text()
    Path("out/trials.jsonl").write_text(lines[: lines.index("\n") + 20])
    assert cli(*command).json == whole
    assert (reader[4:], Path("out/trials.jsonl").read_text()) == (reader[1:4], lines)
    assert "differs in its seed" in cli(*command, "--seed", 1).error
    assert "differs in its model" in cli(*command, "model.rope_theta=5").error
    assert "differs in its model" in cli(*command, "model.cache_dtype=int8").error
    assert "differs in its decoding" in cli(*command, "model.attend_top_k=8").error
    assert cli(*command, "--seed", 1, "--force").status == 0
    assert not {line["number"] for line in read_lines("out/trials.jsonl")} & {
        json.loads(x)["number"] for x in lines.splitlines()
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_takes_it(cli, variant):
    base_model(variant, "model")
    result = cli(
        "eval", "needle", "--checkpoint", "model", "--length", 200, "--depth", 0.5, "--trials", 1, "--json"
    ).json
    assert (result["accuracy"], result["task"]["chat"]) == (0, True)


def test_tests_that_cannot_run(cli):
    base_model("gpt2", "model")
    Path("empty.txt").write_text(" ")
    assert "leaves no room" in cli(*SMALL, "--length", 20).error
    assert "table of 512 positions" in cli(*SMALL, "--length", 512).error
    assert "one pass key" in cli(*SMALL, "--passkey", "--needles", 2).error
    assert "no text" in cli(*SMALL, "--haystack", "empty.txt").error
    assert "depths.2=50" in cli(*SMALL, "--depth", 50).error
    assert not Path("needle").exists()


def test_questions_that_share_a_reading_get_the_replies_of_whole_prompts(cli, monkeypatch):
    saved(model := tiny_model("yoco_recall", vocab_size=BYTES.vocab_size), "model", BYTES)
    read, prefill = [], LanguageModel.prefill
    monkeypatch.setattr(
        LanguageModel, "prefill", lambda self, ids, *a, **k: read.append(ids[0].tolist()) or prefill(self, ids, *a, **k)
    )
    command = ["eval", "needle", "--checkpoint", "model", "--length", 400, "--trials", 1, "--needles", 5, "--json"]
    assert list(cli(*command, "--questions", 3, "--out", "out").json["by_length"][0])[2:] == ["25%", "50%", "75%"]
    (context, *questions), trials = read, read_lines("out/trials.jsonl")
    assert len(context) + max(map(len, questions)) == 400
    places = []
    for question, trial in zip(questions, trials, strict=True):
        assert trial["reply"] == greedy_reply(model, BYTES, context + question, 20)
        places.append(BYTES.decode(context).index(f"{BYTES.decode(question).splitlines()[-1]} {trial['number']}."))
    assert places == sorted(set(places))

    Path("out/trials.jsonl").write_text(json.dumps(trials[0]) + "\n")
    assert cli(*command, "--questions", 3, "--out", "out").status == 0
    assert read_lines("out/trials.jsonl") == trials

    read.clear()
    assert cli(*command, "--questions", 3, "--remove-needle").status == 0
    assert BYTES.decode(read[0]).count("The number of") == 2
    assert "needs as many needles" in cli(*command, "--questions", 6).error
    assert "even depths" in cli(*command, "--questions", 2, "--depth", 0.5).error


def test_force_never_replaces_what_is_not_a_needle_test(cli, reader):
    assert "something other" in cli(*SMALL, "--length", 300, "--out", "model", "--force").error
    assert Path("model/config.json").is_file()

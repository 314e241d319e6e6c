import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import longctx
from longctx.evaluation.replies import greedy_reply
from longctx.evaluation.ruler import run
from longctx.evaluation.ruler.prompts import Prompts
from longctx.evaluation.ruler.tasks import TASKS, Draw
from longctx.evaluation.ruler.texts import read_hotpotqa, read_squad
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose, saved, tiny_model
from tests.tuning import base_model, chat_tokenizer, read_lines

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")

BYTES, CHAT = open_tokenizer("bytes"), chat_tokenizer(bos=True)
SYNTHETIC = [name for name in TASKS if not name.startswith("qa")]
RULER = ["eval", "ruler", "--checkpoint", "model", "--samples", 2, "--json"]
QA_FILES = ["--squad", "squad.json", "--hotpotqa", "hotpot.json"]


def oracle(prompt):
    """Answers from the prompt's text alone."""
    text, question, _ = prompt.rsplit("\n", 2)
    if asked := re.search(r"What (?:is|are) the \w+ of (.*)\?", question):
        keys = re.split(", | and ", asked[1])
        return " ".join(value for key, value in re.findall(r"The \w+ of (\S+) is (\S+)\.", text) if key in keys)
    if asked := re.search(r"have the value (\d+)", question):
        values = {}
        for name, source in re.findall(r"Set (\w+) = (\w+)\.", text):
            values[name] = values.get(source, source)
        return " ".join(name for name, value in values.items() if value == asked[1])
    if asked := re.search(r"Who keeps tower (\d+)", question):
        return " ".join(re.findall(rf"(\w+) keeps tower {asked[1]}\.", text)).upper()
    counts = Counter(re.findall("[a-z]+", text.partition("\n")[2]))
    return " ".join(word for word, _ in counts.most_common(10 if "10" in question else 3))


@pytest.fixture
def asked(monkeypatch):
    """The oracle stands in for the model, and sees the last 2,000 tokens per layer. This lists its prompts."""
    prompts = []

    def reply(model, tokenizer, ids, *_, **__):
        prompts.append(ids)
        return oracle(tokenizer.decode(ids[-2000 * model.config.n_layers :]))

    monkeypatch.setattr(run, "greedy_reply", reply)
    saved(tiny_model("yoco", vocab_size=BYTES.vocab_size), "model", BYTES)
    facts = [(f"Keeper{n}x", f"Keeper{n}x keeps tower {n}.", f"Who keeps tower {n}?") for n in range(50)]
    unanswerable = {"question": "Who keeps tower 99?", "answers": [], "is_impossible": True}
    paragraphs = [
        {
            "context": fact,
            "qas": [{"question": question, "answers": [{"text": "Nobody"}, {"text": name}]}, unanswerable],
        }
        for name, fact, question in facts
    ]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    hotpot = [
        {
            "question": question,
            "answer": name,
            "context": [["Towers", ["Some stand.", f" {fact}"]], ["Sea", [prose(5)]]],
        }
        for name, fact, question in facts
    ]
    Path("hotpot.json").write_text(json.dumps(hotpot))
    return prompts


def scores(result, length):
    return {row["task"]: row[str(length)] for row in result["by_task"]}


def test_an_oracle_scores_100_on_all_13_tasks_and_0_without_the_haystack(cli, asked):
    result = cli(*RULER, *QA_FILES, "--length", 1200, "--length", 4200).json
    assert len(TASKS) == 13
    assert scores(result, 1200) == scores(result, 4200) == dict.fromkeys(TASKS, 100)
    assert result["models"][0]["effective_length"] is None  # the paper's threshold is for its own prompts
    assert json.loads(Path("ruler/results.json").read_text()) == result
    assert Path("ruler/ruler.png").read_bytes().startswith(b"\x89PNG")

    blind = cli(*RULER, *QA_FILES, "--length", 1200, "--remove-haystack").json
    assert scores(blind, 1200) == dict.fromkeys(TASKS, 0)


@settings(max_examples=30)
@given(name=st.sampled_from(SYNTHETIC), length=st.integers(1200, 4095), chat=st.booleans(), seed=st.integers(0, 99))
def test_a_prompt_fills_its_length_and_only_its_haystack_holds_the_answer(name, length, chat, seed):
    prompts = Prompts(CHAT, {"haystack": prose(50).split()}, chat, seed, remove_haystack=False)
    ((ids, references),) = prompts.make(name, length, 0)
    assert length - 110 < len(ids) + TASKS[name].max_new_tokens <= length  # the longest unit is a line of two UUIDs
    assert TASKS[name].score(CHAT.decode(ids), references) == 1
    assert ("assistant\n" in CHAT.decode(ids)) == chat
    blind = Prompts(CHAT, prompts.texts, chat, seed, remove_haystack=True).make(name, length, 0)[0]
    assert (blind.references, TASKS[name].score(CHAT.decode(blind.ids), references)) == (references, 0)


def test_the_words_have_rulers_counts():
    def ranked(name):
        ids, references = Prompts(BYTES, {}, False, 0, False).make(name, 6000, 0)[0]
        found = re.findall(r"[a-z]+|\.\.\.", BYTES.decode(ids).splitlines()[1])
        return *zip(*Counter(found).most_common(), strict=True), references

    _, counts, _ = ranked("cwe")
    assert (counts[:10], set(counts[10:])) == ((30,) * 10, {3})
    words, counts, references = ranked("fwe")
    assert list(counts[:9]) == [counts[0] // rank**2 for rank in range(1, 10)]
    assert words[:4] == ("...", *references)


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.needs == "haystack"])
def test_a_needle_in_prose_is_one_more_sentence(name):
    words = ("It was a dark night. " * 9).split()
    haystack = TASKS[name].make(Draw(random.Random(0), 200, 4096, words)).haystack
    assert "\n" not in haystack
    assert set(re.findall(r"(\S+) The (?:number|code) of", re.sub(r" is \S+\.", " night.", haystack))) == {"night."}


def test_squads_distractors_come_from_the_same_article_first():
    def paragraph(text):
        return {"context": text, "qas": [{"question": text, "answers": [{"text": text}]}]}

    articles = [{"paragraphs": [paragraph(f"{subject}{n}") for n in range(6)]} for subject in "abcde"]
    Path("squad.json").write_text(json.dumps({"data": articles}))
    for size, same in (3, 4), (5, 6), (12, 6):
        problem = TASKS["qa_1"].make(Draw(random.Random(size), size, 4096, read_squad(Path("squad.json"))))
        shown = set(re.findall(r"[a-e]\d", problem.haystack))
        assert (len(shown), sum(each[0] == problem.query.references[0][0] for each in shown)) == (size + 1, same)


def test_a_reply_scores_its_share_of_the_references_or_in_qa_any_one():
    assert [TASKS[name].score("ABC, or else d", ["abc", "D", "x", "y"]) for name in ("vt", "qa_1")] == [0.5, 1]


def test_several_models_get_the_same_prompts_and_each_its_effective_length(cli, asked):
    saved(tiny_model("yoco", vocab_size=BYTES.vocab_size, n_layers=2), "short", BYTES)
    lengths = ["--length", 2000, "--length", 8000]
    result = cli(*RULER, "--checkpoint", "short", "--task", "vt", *lengths, "--threshold", 80).json
    assert [(each["model"], each["effective_length"]) for each in result["models"]] == [
        ("model", 8000),
        ("short", 2000),
    ]
    assert asked[:4] == asked[4:]


@pytest.mark.parametrize("name", TASKS)
def test_further_questions_are_new_and_the_same_haystack_answers_them(asked, name):
    texts = {"haystack": prose(50).split(), "squad": read_squad(Path("squad.json"))}
    texts["hotpotqa"] = read_hotpotqa(Path("hotpot.json"))
    one, many = (Prompts(BYTES, texts, False, 0, False, questions).make(name, 2500, 0) for questions in (1, 5))
    assert many[:1] == one
    assert len(many) == {"niah_multikey_1": 4}.get(name, 5 if name.startswith(("niah_multikey", "qa")) else 1)
    prompts = [BYTES.decode(each.ids) for each in many]
    assert (len(set(prompts)), len({each.rsplit("\n", 2)[0] for each in prompts})) == (len(many), 1)
    assert all(TASKS[name].score(oracle(text), each.references) == 1 for text, each in zip(prompts, many, strict=True))


def test_a_question_of_a_shared_reading_gets_the_reply_of_its_whole_prompt(cli):
    model = tiny_model("llama", vocab_size=BYTES.vocab_size)
    saved(model, "model", BYTES)
    result = cli(*RULER, "--task", "niah_multikey_2", "--length", 600, "--questions", 3, "--samples", 1).json
    (trial,) = read_lines(Path(result["models"][0]["trials"], "trials.jsonl"))
    whole = Prompts(BYTES, {}, False, 0, False, 3).make("niah_multikey_2", 600, 0)
    expected = [greedy_reply(model, BYTES, ids, min(128, 600 - len(ids))) for ids, _ in whole]
    assert [trial["reply"], *(reply for _, reply in trial["further"])] == expected


def test_settings_are_compared_on_the_same_samples_with_the_errors_of_their_means(cli, asked, monkeypatch):
    def reply(model, tokenizer, ids, *_, **__):
        asked.append(ids)
        return "" if len(asked) in (1, 5, 6, 7) else oracle(tokenizer.decode(ids))

    monkeypatch.setattr(run, "greedy_reply", reply)
    options = ["--task", "vt", "--length", 900, "--samples", 4, "--versus", "model.cache_dtype=int8 model.dtype=bf16"]
    result = cli(*RULER, *options).json
    assert asked[:4] == asked[4:]
    assert [(row["900"], row["900_error"]) for row in result["by_task"]] == [(75, 25), (25, 25)]
    assert result["models"][1]["approximations"] == ["bf16 weights", "int8 cache"]
    name = "model model.cache_dtype=int8 model.dtype=bf16"
    assert result["differences"] == [{"model": name, "900": -50, "900_error": 28.9}]


def test_an_interrupted_run_goes_on_and_another_text_is_not_taken_for_the_old(cli, asked):
    command = [*RULER, "--length", 900, "--task", "niah_single_1", "--task", "niah_single_2"]
    whole = cli(*command).json
    log = Path(whole["models"][0]["trials"], "trials.jsonl")
    lines = log.read_text()
    log.write_text(lines[: lines.index("\n") + 20])
    assert cli(*command).json == whole
    assert (asked[4:], log.read_text()) == (asked[1:4], lines)

    Path("book.txt").write_text(prose(40))
    assert "2 of 4 samples to run" in cli(*command, "--haystack", "book.txt").err
    assert "0 of 4 samples to run" in cli(*command, "--haystack", "book.txt").err
    assert "whale" in BYTES.decode(asked[-1])
    assert "4 of 4 samples to run" in cli(*command, "--seed", 1).err
    assert "4 of 4 samples to run" in cli(*command, "--force").err


@pytest.mark.parametrize("variant", ["yoco", "gpt2", "beacon"])
def test_real_models_take_it(cli, variant):
    base_model(variant, "model")
    result = cli(*RULER, "--task", "vt", "--samples", 1).json
    (trial,) = read_lines(Path(result["models"][0]["trials"], "trials.jsonl"))
    assert trial["length"] == longctx.load("model").config.trained_length  # which is under 4,096
    assert (trial["score"], bool(trial["reply"])) == (0, True)


def test_runs_that_cannot_start(cli, asked):
    Path("empty.txt").write_text(" ")
    Path("none.json").write_text("[]")
    for arguments, message in [
        (["--task", "niah_single"], "Did you mean"),
        (["--task", "qa_2"], "--hotpotqa"),
        (["--task", "vt", "--squad", "squad.json"], "reads --squad"),
        (["--squad", "hotpot.json"], "not laid out as SQuAD"),
        (["--hotpotqa", "none.json"], "no question"),
        (["--haystack", "empty.txt"], "no text"),
        (["--versus", "model.dtype='bf16"], "left open"),
        (["--length", 300], "leaves no room"),
        (["--length", 2000, "--out", "model", "--force"], "something other"),
    ]:
        assert message in cli(*RULER, *arguments).error
    assert (asked, Path("ruler").exists()) == ([], False)
    assert "qa_1 is left out" in cli(*RULER, "--length", 1200).err

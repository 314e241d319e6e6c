"""Every command scores a reply's answer, and counts the replies that never got to one."""

import json
from pathlib import Path

import pytest
import tokenizers

from longctx.inference import GenerationConfig, NativeEngine, Stops, TextGenerator
from longctx.runtime.sampling import Sampling
from longctx.tokenizers import open_tokenizer
from longctx.tokenizers.huggingface import HuggingFaceTokenizer
from longctx.tokenizers.reasoning import answer_in
from tests.helpers import saved, tiny_model
from tests.tuning import CHATML, chat_tokenizer, read_lines, write_records

OPENING_TEMPLATE = CHATML.replace("assistant\n'", "assistant\n<think>\n'")


def tokenizer_with(template=CHATML, special=False, marks=("<think>", "</think>")):
    files = chat_tokenizer(template).files
    backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    (backend.add_special_tokens if special else backend.add_tokens)(list(marks))
    return HuggingFaceTokenizer(files | {"tokenizer.json": backend.to_str().encode()}, {})


@pytest.fixture
def replying(monkeypatch):
    """Save a model whose reply is a function of its prompt's text."""

    def save(tokenizer, reply):
        def stream(engine, prompts, config, progress=None):
            (prompt,) = prompts
            ids = tokenizer.encode(reply(tokenizer.decode(prompt)), parse_special=True)
            return ([token] for token in [*ids, tokenizer.eos_id])

        monkeypatch.setattr(NativeEngine, "stream", stream)
        saved(model := tiny_model("yoco", vocab_size=tokenizer.vocab_size), "model", tokenizer)
        return model

    return save


def test_gemmas_thought_channel_is_reasoning_too(cli, replying):
    replies = {"France": "Lyon or Nice? <channel|>Paris", "Italy": "maybe Rome"}
    tokenizer = tokenizer_with(special=True, marks=("<|channel>", "<channel|>"))
    replying(tokenizer, lambda prompt: "<|channel>thought\n" + replies[prompt.split("?")[1]])
    write_records("qa.jsonl", [{"question": "?France?", "answer": "Paris"}, {"question": "?Italy?", "answer": "Rome"}])
    result = cli("eval", "generation", "--checkpoint", "model", "--data", "qa.jsonl", "--metric", "f1", "--json").json
    assert (result["metrics"], result["ended_while_thinking"]) == ({"f1": 0.5}, 1)


@pytest.mark.parametrize("special", [False, True], ids=["plain marks", "special marks"])
@pytest.mark.parametrize(("template", "start"), [(CHATML, "<think>"), (OPENING_TEMPLATE, "")], ids=["reply", "prompt"])
def test_generation(cli, replying, template, start, special):
    replies = {"France": "Lyon or Nice?</think>\n\nParis", "Italy": "Rome " * 99}
    replying(tokenizer_with(template, special), lambda prompt: start + replies[prompt.split("?")[1]])
    answers = {"France": "<think>So</think>Paris", "Italy": "Rome"}
    write_records("qa.jsonl", [{"question": f"?{name}?", "answer": answer} for name, answer in answers.items()])
    options = ["--data", "qa.jsonl", "--metric", "f1", "--result-dir", "out", "--json"]
    outcome = cli("eval", "generation", "--checkpoint", "model", *options)
    assert (outcome.json["metrics"], outcome.json["ended_while_thinking"]) == ({"f1": 0.5}, 1)
    assert "(index 1). Raise --max-new-tokens" in " ".join(outcome.err.split())
    rows = read_lines("out/qa.result.jsonl")
    assert [(row["prediction"], row["ended_while_thinking"]) for row in rows] == [("Paris", False), ("", True)]
    assert rows[0]["reply"] == f"<think>{replies['France']}"


@pytest.mark.parametrize(
    ("reply", "found", "unanswered"),
    [("<think>no</think>{}", 1, 0), ("<think>{}</think>no", 0, 0), ("<think>{} or", 0, 1)],
)
def test_needle_and_ruler(cli, replying, reply, found, unanswered):
    def read(prompt):
        *text, start = prompt.splitlines()
        return reply.format("\n".join(text).partition(start)[2].partition(".")[0])

    replying(tokenizer_with(), read)
    common = ["--checkpoint", "model", "--length", 450, "--json"]
    needle = cli("eval", "needle", *common, "--depth", 0.5, "--trials", 1)
    assert (needle.json["accuracy"], needle.json["ended_while_thinking"]) == (found, unanswered)
    assert ("length 450, depth 0.5, trial 0" in " ".join(needle.err.split())) == unanswered
    (ruler,) = cli("eval", "ruler", *common, "--task", "niah_single_1", "--samples", 1).json["models"]
    assert (ruler["450"], ruler["ended_while_thinking"]) == (100 * found, unanswered)


def test_the_start_of_an_answer_stands_outside_the_reasoning_that_a_template_opens(cli, replying):
    prompts = []
    replying(tokenizer_with(OPENING_TEMPLATE), lambda prompt: prompts.append(prompt) or " 1")
    common = ["--checkpoint", "model", "--length", 450]
    assert cli("eval", "needle", *common, "--depth", 0.5, "--trials", 1).status == 0
    assert cli("eval", "ruler", *common, "--task", "niah_single_1", "--samples", 1).status == 0
    assert [prompt.count("<think>\n\n</think>\n\nThe number of") for prompt in prompts] == [1, 1]
    assert json.loads(next(Path("needle").glob("*/needle.json")).read_text())["closed_think"]


def test_a_stop_string_cuts_the_answer_and_not_the_reasoning(replying):
    tokenizer = open_tokenizer("bytes")
    model = replying(tokenizer, lambda _: "<think>\nLyon?\n</think>\n\nParis\nRome")
    config = GenerationConfig(99, Sampling(), Stops(strings=("\n",)))
    (row,) = TextGenerator(NativeEngine(model), tokenizer).generate([[9]], config, mark_reasoning=True)
    assert answer_in(row.text) == "Paris"

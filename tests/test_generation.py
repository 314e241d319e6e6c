from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longctx
from longctx.inference import GenerationConfig
from longctx.inference.stopping import Stops, StopStrings
from longctx.inference.text_generator import Completion
from longctx.runtime.sampling import Sampling
from tests.tuning import chat_tokenizer

PROMPT = "[red]${x} café"


@pytest.fixture
def generate(cli):
    assert cli("init", "--out", "model", "tokenizer=bytes", "model.dim=32").status == 0
    return lambda *options: cli(
        "generate", "--checkpoint", "model", "--max-new-tokens", 30, "--no-stop-at-eos", *options
    )


def test_stdout_is_the_continuation_alone(generate):
    Path("prompt.txt").write_text(PROMPT, encoding="utf-16")
    outcome, tokenizer = generate("--prompt-file", "prompt.txt"), longctx.load_tokenizer("model")
    expected = longctx.load("model").generate(torch.tensor([tokenizer.encode(PROMPT)]), max_new_tokens=30)[0]
    assert outcome.out == tokenizer.decode(expected)
    assert generate("--prompt", PROMPT, "--json").json["token_ids"] == expected.tolist()


def test_sampling_and_stopping(generate):
    sampled = ["--prompt", "", "--temperature", 1.5, "--top-k", 200, "--top-p", 0.99, "--json", "--seed"]
    free = generate(*sampled, 1).json
    assert generate(*sampled, 1).json["token_ids"] == free["token_ids"] != generate(*sampled, 2).json["token_ids"]
    stop = next(character for character in free["text"][3:] if character.isascii() and character.isalnum())
    for option in (["--stop", stop], ["--stop-id", ord(stop) + 4]):
        stopped = generate(*sampled, 1, *option).json
        assert (stopped["text"], stopped["finish_reason"]) == (free["text"].partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("stop", "text", "count"), [("<|im_start|>", "ab", 3), ("b<|im_start|>c", "a", 4), ("<|im_start|>x", "abcd", 6)]
)
def test_a_stop_string_may_hold_a_special_token(stop, text, count):
    tokenizer = chat_tokenizer()
    tokens = [
        token
        for part in ("a", "b", "<|im_start|>", "c", "<|im_end|>", "d")
        for token in tokenizer.encode(part, parse_special=True)
    ]
    completion = Completion(tokenizer, GenerationConfig(len(tokens), Sampling(), Stops(strings=(stop,))))
    while completion.finish_reason is None:
        completion.push(tokens[len(completion.token_ids)])
    assert (completion.text, len(completion.token_ids)) == (text, count)


def test_a_published_setting_that_is_not_applied_is_named():
    with pytest.warns(UserWarning, match="settings min_p, bad_words_ids are not applied"):
        GenerationConfig.with_defaults(
            {"min_p": 0.1, "num_beams": 1, "bad_words_ids": [[3]]}, 1, Sampling(), True, Stops()
        )


def test_a_huge_limit_allocates_nothing_ahead(generate):
    first = generate("--prompt", "a", "--json").json["token_ids"][0]
    assert generate("--prompt", "a", "--max-new-tokens", 10**11, "--stop-id", first, "--json").json["token_ids"] == [
        first
    ]


def test_mistakes(generate):
    assert "not valid UTF-8" in generate("--prompt", "caf\udce9").error
    assert "for Llama-style models" in generate("--prompt", "a", "model.rope_method=yarn").error
    assert "--prompt TEXT" in generate().error
    assert "no chat template" in generate("--prompt", "a", "--chat").error
    assert "both choose the model" in generate("--prompt", "a", "model=gpt2").error


@given(st.lists(st.text("abc", max_size=3), max_size=8), st.text("abc", min_size=1, max_size=4))
def test_nothing_of_a_stop_string_gets_out(parts, stop):
    cutter = StopStrings([stop])
    passed = "".join(cutter.push(part) for part in parts if not cutter.matched)
    assert passed + ("" if cutter.matched else cutter.push("", last=True)) == "".join(parts).partition(stop)[0]


@pytest.mark.parametrize(
    "mode", [[], ["--chat-template", "mistral"], ["--chat-template", "mistral", "--save-cache", "c"]]
)
def test_a_special_spelling_in_a_prompt_stays_text_unless_asked(generate, mode):
    counts = [
        generate("--prompt", "a</s>" * 50, *mode, *more, "--force", "--json").json["prompt_tokens"]
        for more in ([], ["--parse-special"])
    ]
    assert counts[0] - counts[1] == 50 * (len("</s>") - 1)

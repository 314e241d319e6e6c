import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.config.schema import DataConfig
from longctx.data.needles import Needles, mentions
from longctx.data.retrieval import WithRetrieval
from longctx.data.samples import Sample
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose
from tests.tuning import chat_tokenizer

BYTES, CHAT = open_tokenizer("bytes"), chat_tokenizer(bos=True)


@given(
    length=st.integers(400, 900),
    depths=st.lists(st.floats(0, 1), min_size=1, max_size=4),
    kind=st.sampled_from(["needle", "passkey"]),
    chat=st.booleans(),
)
def test_a_prompt_has_its_exact_length_and_each_needle_on_a_line(length, depths, kind, chat):
    maker = Needles(CHAT, "test", kind, chat)
    needles = maker.draw(random.Random(length), len(depths))
    ids = maker.prompt(needles, depths, np.array(CHAT.encode(prose(30))), length)
    text = CHAT.decode(ids)
    assert len(ids) == length
    assert all(re.search(rf"^The .* is {needle.number}\.", text, re.MULTILINE) for needle in needles)
    assert ("assistant\nThe" in text) == chat
    assert CHAT.decode([*ids, *maker.answer(needles[0])]).endswith(f" is {needles[0].number}.")


@pytest.mark.parametrize("depth", [0, 0.25, 1])
def test_depth_is_the_share_of_filler_before_the_needle(depth):
    maker = Needles(BYTES, "test")
    (needle,) = maker.draw(random.Random(0), 1)
    text = BYTES.decode(maker.prompt([needle], [depth], np.array(BYTES.encode("#")), 600))
    assert text[: text.index(str(needle.number))].count("#") == round(depth * text.count("#"))
    with pytest.raises(ConfigError, match="leaves no room"):
        maker.prompt([needle], [depth], np.array([9]), 60)


def test_keys_are_distinct_and_tests_use_none_that_training_does():
    rng = random.Random(0)
    train, test = ([Needles(BYTES, split).draw(rng, 32) for _ in range(300)] for split in ("train", "test"))
    for field in (0, 1):
        assert all(len({needle[field] for needle in draw}) == 32 for draw in train + test)
        assert not {n[field] for draw in train for n in draw} & {n[field] for draw in test for n in draw}


@pytest.mark.parametrize(
    ("text", "number", "found"),
    [
        *((" 12.", 12, True), ("is 4,123!", 4123, True), ("7, 12,15", 12, True), ("no. 12th", 12, True)),
        *(("4123", 12, False), ("12.5", 12, False), ("3.12", 12, False), ("12,000", 12, False), ("012", 12, False)),
    ],
)
def test_only_a_whole_number_matches(text, number, found):
    assert mentions(text, number) == found


def test_a_share_of_samples_ask_for_a_number_and_score_the_answer_alone():
    ids = np.array(BYTES.encode(prose(12)))
    text, config = Sample(ids, ids, ids), DataConfig(seq_len=250, retrieval={"share": 0.25, "needles": 3})
    samples = [WithRetrieval([text] * 40, config, BYTES, "0")[index] for index in range(40)]
    asking = [sample for sample in samples if sample is not text]
    assert len(asking) == 10
    for inputs, targets, _ in asking:
        scored = targets != IGNORE
        answer, prompt = BYTES.decode(targets[scored]), BYTES.decode(inputs)
        assert (len(inputs), prompt[-len(answer) + 1 :]) == (250, answer[:-1])
        assert f"{prompt.rpartition(chr(10))[2]}.\n" in prompt  # the needle is the question's last line, answered
    assert len({BYTES.decode(sample.input_ids).count(" is ") for sample in asking}) == 3

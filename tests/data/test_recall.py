import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.data.needles import Needle, is_for_training
from longctx.data.recall import check_recall_room, recall_sample
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.tokenizers import open_tokenizer

BYTES = open_tokenizer("bytes")
FILLER = np.array(BYTES.encode("#"))


@given(seed=st.integers(0, 999), length=st.integers(103, 1500), most=st.integers(1, 32), alike=st.sampled_from([0, 1]))
def test_every_needle_is_asked_for_once_and_only_answers_are_scored(seed, length, most, alike):
    inputs, targets, _ = recall_sample(BYTES, random.Random(seed), FILLER, length, most, alike)
    assert len(inputs) == len(targets) == length
    needles = re.findall(r"(\w+) is (\d+)\.", text := BYTES.decode(inputs))
    stated, asked = needles[: len(needles) // 2], needles[len(needles) // 2 :]
    assert sorted(stated) == sorted(asked)
    assert len(dict(stated)) == len(stated) <= most
    assert len(stated) == most or text.count("#") < 103 + 15 * alike  # as many as fit
    assert all(is_for_training(Needle(name, int(number))) for name, number in stated)

    answers = [token for _, number in asked for token in (*BYTES.encode(f" {number}."), BYTES.eos_id)]
    assert targets[targets != IGNORE].tolist() == answers
    predicts_input = np.flatnonzero(~np.isin(targets, [IGNORE, BYTES.eos_id]))
    assert (inputs[predicts_input + 1] == targets[predicts_input]).all()


def test_the_order_of_the_questions_tells_nothing():
    needles = re.findall(
        r"\w+ is \d+", BYTES.decode(recall_sample(BYTES, random.Random(0), FILLER, 4000, 32).input_ids)
    )
    assert needles[32:] not in (needles[:32], needles[31::-1])


def test_lookalikes_leave_a_numbers_first_digits_ambiguous():
    def ambiguous(share):
        text = BYTES.decode(recall_sample(BYTES, random.Random(0), FILLER, 4000, 32, share).input_ids)
        starts = [number[:2] for number in dict(re.findall(r"(\w+) is (\d+)\.", text)).values()]
        return len(starts) - len(set(starts))

    assert ambiguous(1) > 2 * ambiguous(0)


def test_what_tests_ask_for_is_kept_from_training():
    assert [is_for_training(Needle(name, 1)) for name in ("Fez", "fez", "Fex")] == [False, False, True]


def test_a_length_that_the_longest_needle_would_not_fit_is_refused():
    check_recall_room(BYTES, 103)
    with pytest.raises(ConfigError, match="take 103"):
        check_recall_room(BYTES, 102)

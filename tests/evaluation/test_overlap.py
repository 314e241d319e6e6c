import sys

import pytest

from longctx.errors import ResourceError
from longctx.evaluation.overlap import mean_scores, rouge, word_f1


def test_rouge_by_hand():
    # Of 4 and 5 words, 4 are shared, as is 1 of 3 and 4 pairs. The longest common subsequence has 3.
    scores = rouge("The CAT,  sat down.", "down the cat quietly sat")
    assert scores == pytest.approx({"rouge-1": 8 / 9, "rouge-2": 2 / 7, "rouge-l": 6 / 9})


def test_rouge_of_nothing_and_of_more_words_than_python_recurses():
    assert set(rouge("...", "cat").values()) == set(rouge("cat", "").values()) == {0}
    words = " ".join(map(str, range(sys.getrecursionlimit())))
    assert rouge(words, "0")["rouge-l"] > 0


def test_word_f1_counts_repeats_and_no_articles():
    assert word_f1("The cat, a cat!", "cat sat on an old mat") == pytest.approx(2 * 1 / (2 + 5))
    assert word_f1("", "") == word_f1("dog", "cat") == 0
    assert word_f1("caf\u00e9", "cafe\u0301") == 1


def test_each_prediction_takes_its_best_answer():
    assert mean_scores(["a cat", "dog"], [["dog", "the cat"], ["big dog"]], ["f1"]) == pytest.approx({"f1": 5 / 6})


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge", None)
    with pytest.raises(ResourceError, match=r"longctx\[finetune\]"):
        rouge("a", "b")


def test_an_answer_may_be_an_article():
    assert (word_f1("A.", "a"), word_f1("the", "A"), word_f1("", "")) == (1, 0, 0)

"""How much of an answer a prediction has: ROUGE and word F1, each from 0 to 1."""

import string
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from longctx.config.schema import Metric
from longctx.system.extras import import_extra

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = ("a", "an", "the")
_ROUGE = ("rouge-1", "rouge-2", "rouge-l")


def mean_scores(
    predictions: Sequence[str], answers: Sequence[Sequence[str]], metrics: Sequence[Metric]
) -> dict[str, float]:
    """Each score takes a prediction's best answer, and then the mean over the predictions."""
    rows = [
        [_scores(prediction, answer, metrics) for answer in right]
        for prediction, right in zip(predictions, answers, strict=True)
    ]
    names = _scores("", "", metrics)
    return {name: fmean(max(scores[name] for scores in row) for row in rows) for name in names}


def word_f1(prediction: str, answer: str) -> float:
    bags = [Counter(word for word in _words(text) if word not in _ARTICLES) for text in (prediction, answer)]
    # A choice may be called A.
    predicted, wanted = bags if any(bags) else (Counter(_words(text)) for text in (prediction, answer))
    return 2 * (predicted & wanted).total() / max(predicted.total() + wanted.total(), 1)


def rouge(prediction: str, answer: str) -> dict[str, float]:
    """The F scores of the `rouge` package, which counts a repeated word or pair once."""
    scorer = import_extra("rouge", "finetune", "The metric rouge").Rouge(list(_ROUGE))
    predicted, wanted = _words(prediction), _words(answer)
    if not predicted or not wanted:
        return dict.fromkeys(_ROUGE, 0.0)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(predicted) + len(wanted))  # it recurses once for each word
    try:
        (scores,) = scorer.get_scores(" ".join(predicted), " ".join(wanted))
    finally:
        sys.setrecursionlimit(limit)
    return {name: scores[name]["f"] for name in _ROUGE}


def _scores(prediction: str, answer: str, metrics: Sequence[Metric]) -> dict[str, float]:
    scores = rouge(prediction, answer) if "rouge" in metrics else {}
    return scores | ({"f1": word_f1(prediction, answer)} if "f1" in metrics else {})


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION).split()

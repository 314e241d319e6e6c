import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longctx.evaluation.windows import slide
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose, saved, tiny_model

BYTES = open_tokenizer("bytes")


@pytest.fixture
def model():
    model = tiny_model("yoco", vocab_size=264)
    saved(model, "model", BYTES)
    return model


@pytest.fixture
def score(model, cli):
    return lambda *options: cli("eval", "perplexity", "--checkpoint", "model", "--json", *options)


def losses(model, ids):
    ids = torch.tensor(ids)
    return torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none").tolist()


@given(st.integers(0, 60), st.integers(1, 12), st.integers(1, 12), st.integers(1, 20))
def test_every_token_but_the_first_is_scored_once(length, a, b, piece):
    tokens, stride, window = list(range(length)), min(a, b), max(a, b)
    windows = list(slide((tokens[i : i + piece] for i in range(0, length, piece)), 0, window, stride))
    assert [token for each in windows for token in each.tokens[-each.scored :]] == tokens[1:]
    assert [each.tokens for each in windows] == [tokens[i * stride :][: window + 1] for i in range(len(windows))]


@pytest.mark.parametrize(("stride", "batch_size"), [(100, 1), (100, 4), (256, 3)])
def test_a_thousand_tokens_give_999_targets(model, score, stride, batch_size):
    text = "The " + prose(400)
    Path("book.txt").write_text(text)
    ids, first_scores = BYTES.encode(text)[:1000], {}
    for start in range(0, 999, stride):
        first_scores = dict(enumerate(losses(model, ids[start : start + 257]), start)) | first_scores
    options = ["--window", 256, "--stride", stride, "--max-tokens", 1000, "--batch-size", batch_size]
    result = score("--data", "book.txt", *options).json
    assert (result["scored_tokens"], result["protocol"]["stride"]) == (999, stride)
    assert result["perplexity"] == pytest.approx(math.exp(sum(first_scores.values()) / 999), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(sum(first_scores.values()) / math.log(2) / 999, rel=1e-5)


def test_documents_are_scored_apart_and_averaged_either_way(model, score):
    texts = ["short", "The " + prose(30)]
    Path("data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in [*texts, "x"]))
    short, long = (losses(model, BYTES.encode(text)) for text in texts)
    by_token = score("--data", "data.jsonl")
    assert by_token.json["loss"] == pytest.approx(sum(short + long) / len(short + long), rel=1e-5)
    assert "1 documents of one token" in by_token.err
    by_document = score("--data", "data.jsonl", "--average", "document").json
    assert by_document["loss"] == pytest.approx((sum(short) / len(short) + sum(long) / len(long)) / 2, rel=1e-5)
    with_bos = score("--data", "data.jsonl", "--add-bos").json
    assert with_bos["scored_tokens"] == with_bos["scored_bytes"] == len(short + long) + 3


def test_a_loss_too_large_for_a_perplexity_is_still_given(model, cli):
    model.head.weight.data *= 1e4
    scoring = ["--checkpoint", saved(model, "ruined", BYTES), "--data", "book.txt", "--json"]
    Path("book.txt").write_text(prose(9))
    of_records = cli("eval", "generation", "--method", "perplexity", *scoring).json["metrics"]
    for result in (of_records, cli("eval", "perplexity", *scoring).json):
        assert (result["perplexity"], result["loss"] > 1000) == (None, True)  # JSON has no infinity


def test_mistakes(score):
    Path("empty.txt").touch()
    assert "Pass --data" in score().error
    assert "would skip text" in score("--data", "empty.txt", "--window", 8, "--stride", 9).error
    assert "nothing to score" in score("--data", "empty.txt").error

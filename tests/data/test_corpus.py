import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.config.schema import DataConfig
from longctx.data import readers, token_cache
from longctx.data.batches import TrainingBatches, shuffled
from longctx.data.corpus import open_corpus
from longctx.data.mixture import BLOCK, Mixture, permute
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers import open_tokenizer
from tests.helpers import prose

BYTES = open_tokenizer("bytes")


def corpus_of(texts, folder=Path(), **settings):
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return open_corpus(DataConfig(**{"path": str(folder / "data.jsonl"), "val_fraction": 0} | settings), BYTES)


@given(st.lists(st.text("abc\n", min_size=1, max_size=30), min_size=1, max_size=6), st.integers(1, 12), st.booleans())
def test_every_token_is_a_target_exactly_once(texts, seq_len, packing):
    with TemporaryDirectory() as folder:
        corpus = corpus_of(texts, Path(folder), seq_len=seq_len, packing=packing)
    samples = list(corpus.samples(corpus.train[0]))
    targets = [token for sample in samples for token in sample.targets if token != IGNORE]
    assert targets == [token for text in texts for token in [*BYTES.encode(text), BYTES.eos_id]]
    for inputs, targets, documents in samples:
        assert len(inputs) <= seq_len
        assert all(target in (following, IGNORE) for following, target in zip(inputs[1:], targets, strict=False))
        assert (documents[1:] != documents[:-1]).tolist() == (inputs[1:] == BYTES.bos_id).tolist()
        assert packing or len(set(documents)) == 1


@pytest.mark.parametrize("texts", [["abcdefghij" * 20], [f"document {i}" for i in range(30)]])
def test_validation_is_the_end_of_the_text_and_is_not_trained_on(texts):
    corpus = corpus_of(texts, val_fraction=0.2)
    held = list(corpus.validation_texts())
    assert "".join([*map(BYTES.decode, corpus.train[0].documents()), *held]) == "".join(texts)
    assert 0.1 < len("".join(held)) / len("".join(texts)) <= 0.21
    assert len(texts) == 1 or held == texts[-len(held) :]


def test_given_validation_text_takes_nothing_from_training():
    Path("valid.txt").write_text("held out")
    corpus = corpus_of(["abc"], val_path="valid.txt", val_fraction=0.5)
    assert (list(corpus.validation_texts()), len(corpus.train[0])) == (["held out"], 5)


def test_long_documents_stream_through_in_order(monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_CHARS", 200)
    monkeypatch.setattr(token_cache, "CHUNK_CHARS", 200)
    texts = [prose(words, seed=words) for words in (900, 2, 400)]
    assert list(corpus_of(texts).train[0].documents()) == [[0, *BYTES.encode(text), 2] for text in texts]


def test_the_cache_follows_content_and_mends_itself():
    first = corpus_of(["one"]).train[0].cache.folder
    written = (first / "tokens.bin").stat().st_mtime_ns
    assert corpus_of(["two"]).train[0].cache.folder != first
    assert (corpus_of(["one"]).train[0].cache.folder / "tokens.bin").stat().st_mtime_ns == written
    (first / "tokens.bin").write_bytes(b"\0\0")
    assert list(corpus_of(["one"]).train[0].documents()) == [[0, *BYTES.encode("one"), 2]]


def test_a_failed_pass_leaves_no_cache():
    with pytest.raises(DataError, match=r"data\.jsonl:2"):
        corpus_of(["fine", 7], cache_dir="cache")
    assert not [path for path in Path("cache/tokens").iterdir() if path.is_dir()]


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_sources_come_in_proportion_and_finish_an_epoch_before_repeating():
    sources = [range(50), range(1000)]
    mixture = Mixture(sources, [1, 3], seed=0)
    drawn = [mixture.locate(index) for index in range(BLOCK + 2000)]
    assert Counter(source for source, _ in drawn[:2000])[0] == pytest.approx(500, abs=60)
    own = [place for source, place in drawn if source == 0]
    epochs = [own[start : start + 50] for start in range(0, len(own) - 50, 50)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert epochs[0] != epochs[1] != sorted(epochs[1])
    assert Mixture(sources, [1, 3], seed=0).locate(BLOCK + 7) == drawn[BLOCK + 7]
    assert [Mixture(sources, [1, 3], seed=1).locate(index) for index in range(9)] != drawn[:9]


def test_a_step_has_the_same_samples_from_any_start_and_in_any_micro_batches():
    def rows(start, micro_batch_size):
        corpus = corpus_of([prose(300)], seq_len=8, global_batch_size=5, micro_batch_size=micro_batch_size)
        per_step = corpus.config.micro_batches_per_step()
        batches = list(TrainingBatches(corpus.config, shuffled(corpus, 0), (8 - start) * per_step, start))
        return [row for batch in batches[-per_step:] for row in batch["targets"].tolist()]

    assert rows(0, 5) == rows(6, 2)


def test_no_file_is_read_twice_or_trained_on_while_it_validates():
    Path("books/test").mkdir(parents=True)
    Path("books/a.txt").write_text("train")
    Path("books/test/b.txt").write_text("test")
    corpus = open_corpus(DataConfig(path=["books", "./books/a.txt"], val_path="books/test"), BYTES)
    assert ([BYTES.decode(ids) for ids in corpus.train[0].documents()], list(corpus.validation_texts())) == (
        ["train"],
        ["test"],
    )


def test_a_shard_is_json_lines_under_any_name():
    Path("mix/json").mkdir(parents=True)
    Path("mix/json/train.json").write_text('[{"name": "web", "weight": 1, "source": ["part-00000"]}]')
    Path("mix/part-00000").write_text('{"text": "a"}\n{"text"\n')
    with pytest.raises(DataError, match="part-00000:2"):
        open_corpus(DataConfig(path="mix"), BYTES)

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from longctx.errors import ConfigError, DataError
from longctx.tokenizers import open_tokenizer
from longctx.tokenizers.sentencepiece import train_sentencepiece
from longctx.tokenizers.streaming import IncrementalDecoder, split_into_chunks
from tests.helpers import prose

TEXT = prose(1500) + "  def f():\n\t\treturn 🦇" + "世界" * 200 + "ab" * 150 + " " * 90 + prose(300, seed=1)


@pytest.fixture(scope="module", params=["bytes", "trained", "byte_level", "cl100k", "mistral"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "trained":
        (folder / "tokenizer.model").write_bytes(train_sentencepiece([prose(300, seed) for seed in range(9)], 350))
    elif request.param == "byte_level":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(
            [prose(2000)], vocab_size=320, special_tokens=["<|endoftext|>"], show_progress=False
        )
        backend.save_model(str(folder))
    elif request.param == "bytes":
        return open_tokenizer("bytes")
    else:
        file = "cl100k_base.tiktoken" if request.param == "cl100k" else "mistral-v1/tokenizer.model"
        return open_tokenizer(str(request.getfixturevalue("real_data") / "tokenizers" / file))
    return open_tokenizer(str(folder))


@pytest.fixture(scope="module")
def exported(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for name, content in tokenizer.hf_files().items():
        (folder / name).write_bytes(content)
    return open_tokenizer(str(folder))


def test_text_comes_back_whole_also_after_saving(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    reopened = open_tokenizer(str(tmp_path))
    assert reopened.fingerprint == tokenizer.fingerprint
    assert reopened.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_special_tokens_spelling_stays_text_unless_asked(tokenizer):
    text = f"a{tokenizer.spelling(tokenizer.eos_id)}b <|endoftext|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.eos_id not in tokenizer.encode(text)
    assert tokenizer.eos_id in tokenizer.encode(text, parse_special=True)


def test_ids_without_a_token_decode_to_nothing(tokenizer):
    assert tokenizer.decode([tokenizer.eos_id, *tokenizer.encode("sea"), tokenizer.vocab_size + 5]) == "sea"


@pytest.mark.parametrize("size", [1, 97, 1000])
def test_pieces_encode_as_the_whole_does(tokenizer, size):
    pieces = list(split_into_chunks((TEXT[i : i + size] for i in range(0, len(TEXT), size)), tokenizer))
    assert len(pieces) > 5
    assert [token for piece in pieces for token in piece.encode(tokenizer)] == tokenizer.encode(TEXT)


@given(text=st.text("ab 世界🦇é\n", max_size=30))
def test_streamed_text_equals_one_decode(tokenizer, text):
    prompt, ids = tokenizer.encode("the sea"), tokenizer.encode(f"the sea {text}")
    assert streamed(tokenizer, ids, prompt) == f" {text}"


def test_streaming_decodes_few_tokens_at_a_time_though_no_character_ends(tokenizer, monkeypatch):
    prompt, decode, sizes = tokenizer.encode("the sea"), tokenizer.decode, []
    broken = next(token for token in tokenizer.encode("a🦈") if decode([token]).endswith("\ufffd"))
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    for length in range(60, 70):
        for run in ([tokenizer.eos_id] * length, [broken] * length, tokenizer.encode("\ufffd" * length)):
            ids = prompt + run + tokenizer.encode("🦈 ok")
            assert streamed(tokenizer, ids, prompt) == decode(ids).removeprefix("the sea")
    assert max(sizes) < 40


def test_exported_files_give_the_same_ids_and_bytes(tokenizer, exported):
    assert exported.encode(TEXT) == tokenizer.encode(TEXT)
    assert (exported.decode(exported.encode(TEXT)), exported.eos_id) == (TEXT, tokenizer.eos_id)
    for each in (tokenizer, exported):
        ids = [*each.encode(text := "Fish 🦈 swim, 世界 é\ufffd"), each.eos_id, each.vocab_size + 5]
        assert b"".join(map(each.token_bytes, ids)).removeprefix(b" ") == text.encode()


def test_cl100k_has_yocos_ids(real_data):
    tokenizer = open_tokenizer(str(real_data / "tokenizers" / "cl100k_base.tiktoken"))
    assert (tokenizer.bos_id, tokenizer.pad_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, 1, 2, 100_288)
    assert tokenizer.encode("hello world") == [15339 + 4, 1917 + 4]
    assert tokenizer.encode("<fim_prefix><jupyter_code><commit_after>") == [100_268, 100_280, 100_285]


def test_the_vocabulary_is_padded_to_a_multiple():
    assert [open_tokenizer("bytes", pad_to_multiple=n).vocab_size for n in (1, 8, 128)] == [260, 264, 384]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(DataError, match="Did you mean cl100k_base"):
        open_tokenizer("cl100k")
    (tmp_path / "notes.txt").write_text("not a tokenizer")
    with pytest.raises(DataError, match="not a SentencePiece model"):
        open_tokenizer("notes.txt")
    with pytest.raises(ConfigError, match=r"vocab_size=100 is below the \d+"):
        train_sentencepiece([prose(200)], 100)


def test_streaming_after_a_prompt_that_ends_in_bytes(exported):
    prompt, ids = exported.encode("good 🦇🦇\n"), exported.encode("good 🦇🦇\n🦇 ok")
    assert streamed(exported, ids, prompt) == "🦇 ok"


def test_tokens_added_beside_a_sentencepiece_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece([prose(900)], 320))
    (tmp_path / "added_tokens.json").write_text('{"<|im_end|>": 320}')
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    tokenizer = open_tokenizer(str(tmp_path))
    assert (tokenizer.eos_id, tokenizer.vocab_size, tokenizer.encode("<|im_end|>", parse_special=True)) == (
        320,
        321,
        [320],
    )


@pytest.mark.parametrize("kind", ["sentencepiece", "merges"])
def test_an_added_token_that_is_not_special_is_a_word_though_no_class_is_named(kind, tmp_path):
    if kind == "sentencepiece":
        (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece([prose(900)], 320))
    else:
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator([prose(2000)], vocab_size=320, show_progress=False)
        backend.save_model(str(tmp_path))
    size = open_tokenizer(str(tmp_path)).vocab_size
    added = {"added_tokens_decoder": {size: {"content": "<plan>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(added))
    tokenizer = open_tokenizer(str(tmp_path))
    assert tokenizer.encode("go<plan>") == [*tokenizer.encode("go"), size]
    assert tokenizer.decode(tokenizer.encode("go<plan> on")) == "go<plan> on"


def streamed(tokenizer, ids, prompt):
    decoder = IncrementalDecoder(tokenizer, prompt)
    return "".join(map(decoder.push, ids[len(prompt) :])) + decoder.rest()

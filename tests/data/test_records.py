import json
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow
import pytest
import torch

from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.data import record_cache, token_cache
from longctx.data.batches import collate
from longctx.data.corpus import StreamCorpus
from longctx.data.records import records_of
from longctx.data.sources import find_sources
from longctx.errors import LongctxError
from longctx.kernels import IGNORE
from longctx.tasks import task_for
from longctx.tokenizers import open_tokenizer
from tests.helpers import assert_close, prose, tiny_model
from tests.tuning import chat, chat_tokenizer, chats, write_records

BYTES = open_tokenizer("bytes")


def opened(*overrides, tokenizer=BYTES):
    defaults = ["task=finetune", "data.path=data.jsonl", "data.val_fraction=0", "data.chat_template=no"]
    return task_for(compose(parse_overrides([*defaults, *overrides]))).open_corpus(None, tokenizer)


def corpus_of(records, *overrides, **options):
    write_records("data.jsonl", records)
    return opened(*overrides, **options)


def shown(samples):
    """Each sample's targets, with _ for no loss and $ for EOS."""
    marks = {IGNORE: "_", BYTES.eos_id: "$"}
    return ["".join(marks.get(token) or BYTES.decode([token]) for token in each.targets) for each in samples]


def texts(*contents):
    return [{"text": text} for text in contents]


def test_texts_are_dropped_ended_or_cut_and_that_is_counted(logged):
    corpus = corpus_of(texts("", "ab", "abc", "abcd", "abcde", "abcdefg"), "data.min_length=3", "data.seq_len=5")
    assert shown(corpus.train[0]) == ["bc$", "bcd$", "bcde", "bcde"]
    assert corpus.train[0].lengths.tolist() == [4, 5, 5, 5]
    assert "kept 4 of 6 records; dropped 2 shorter than data.min_length=3; cut 2 tokens from 1 texts" in logged.text


def test_a_text_has_the_tokenizers_bos_and_one_eos():
    tokenizer = open_tokenizer("bytes", starts_with_bos=True)
    corpus = corpus_of(texts("a", "b</s>"), "tokenizer.parse_special=true", tokenizer=tokenizer)
    assert shown(corpus.train[0]) == ["a$", "b$"]
    assert corpus.train[0][0].input_ids[0] == tokenizer.bos_id


def test_conversations_are_dropped_and_never_cut(logged):
    records = [{"messages": chat(*turns)} for turns in (["q", "a"], ["q?", "ans"], ["q?", "answ"], ["just it"])]
    assert shown(corpus_of(records, "data.min_length=5", "data.seq_len=7").train[0]) == ["_ ans$"]
    assert "dropped 1 longer than data.seq_len=7; dropped 1 with nothing to predict" in logged.text


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": chat("q", "a", system="s")},
        {"Messages ": chat("q", "a"), "system": "s", "text": None},
        {"conversations": [{"from": a, "value": b} for a, b in (("system", "s"), ("human", "q"), ("gpt", "a"))]},
        {"messages": chat([{"type": "text", "text": "q"}], "a", system="s")},
        {"prompt": "q", "completion": "a", "system": "s"},
        {"instruction": "s", "input": "q", "output": "a"},
        {"context": "s", "input": "q", "answers": ["a", "b"]},
        {"instruction": "s\n\nq", "context": "", "response": "a"},
        {"question": "s", "input": "q", "answer": "a"},
        {"text": "", "prompt": "", "question": "q", "system": "s", "answer": "", "output": "a"},
    ],
)
def test_the_ways_to_write_a_conversation(record):
    (sample,) = corpus_of([record]).train[0]
    assert (BYTES.decode(sample.input_ids), shown([sample])) == ("s\n\nq a", ["___ a$"])


def test_a_history_is_earlier_turns_and_part_of_the_question():
    record = {"instruction": "And now?", "output": "Gone.", "history": [["Where is the box?", "On the shelf."]]}
    messages = chat("Where is the box?", "On the shelf.", "And now?", "Gone.")
    first, second = shown(corpus_of([record, {"messages": messages}], "data.chat_template=mistral").train[0])
    assert first == second
    assert "On the shelf." in first
    (_, parsed), _ = records_of(*find_sources(["data.jsonl"]))
    assert (parsed.question, parsed.answers) == (messages[:3], ["Gone."])
    ((_, again),) = records_of(*find_sources([write_records("kept.jsonl", [parsed._asdict()])]))
    assert again == parsed


def test_a_reply_of_weight_0_is_context_and_no_target():
    messages = chat("q", "wrong", "no", "right")
    weighted = [messages[0], messages[1] | {"weight": 0}, messages[2], messages[3] | {"weight": 1}]
    samples = corpus_of([{"messages": messages}, {"messages": weighted}], "data.chat_template=mistral").train[0]
    assert samples[0].input_ids.tolist() == samples[1].input_ids.tolist()
    assert [text.replace("_", "") for text in shown(samples)] == [" wrong$ right$", " right$"]


def test_each_unused_field_is_named_once(logged):
    messages = [chat("q")[0] | {"mood": "calm"}]
    records = [{"prompt": "q", "output": "a", "id": n} for n in range(3)] + [{"messages": messages, "id": 3, "url": ""}]
    corpus = corpus_of([*records, {"text": "abc", "prompt": "lost"}], "data.val_fraction=0.3")
    list(corpus.held_out_records())
    said = " ".join(record.message for record in set(logged.records))
    assert [said.count(f"'{name}") for name in ("id", "url", "mood", "prompt", "output")] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("field", ["text", "prompt"])
def test_a_long_record_reaches_the_tokenizer_in_chunks(field, monkeypatch):
    tokenizer, text, sizes = chat_tokenizer(), prose(60_000), []
    expected, encode = tokenizer.encode(text), type(tokenizer)._encode
    monkeypatch.setattr(type(tokenizer), "_encode", lambda *given: sizes.append(len(given[1])) or encode(*given))
    corpus = corpus_of([{field: text}, {"text": "abc"}], tokenizer=tokenizer)
    assert max(sizes) < len(text) / 2
    assert corpus.train[0].cache.tokens[: len(expected)].tolist() == expected


def test_a_long_text_takes_only_the_memory_of_its_line_and_its_value(monkeypatch):
    monkeypatch.setattr(token_cache, "_THREADS", 1)
    monkeypatch.setattr(record_cache, "_ITEMS_IN_A_JOB", 2)
    text = "some words " * 300_000
    write_records("data.jsonl", [{"text": "a"}, {"text": text}, {"text": "b"}])
    tracemalloc.start()
    cache = record_cache.cached_records(*find_sources(["data.jsonl"]), BYTES, Path("cache"), None, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.7 * len(text)  # its tokens and labels alone would be 3 times its size
    assert cache.tokens.tolist() == BYTES.encode(f"a{text}b")
    assert cache.offsets.tolist() == [0, 1, len(text) + 1, len(text) + 2]


def test_a_record_that_parses_but_is_too_deep_for_a_template_is_named():
    Path("data.jsonl").write_text('{"prompt": "a", "answer": "b", "tools": [' + '{"a":' * 600 + "1" + "}" * 600 + "]}")
    with pytest.raises(LongctxError, match=r"data.jsonl:1: .* nested too deeply"):
        opened()


def test_text_wins_over_a_conversation_and_a_json_array_is_read():
    Path("data.json").write_text(json.dumps([{"text": "abc", "conversations": chat("q", "a")}], indent=1))
    assert shown(opened("data.path=data.json").train[0]) == ["bc$"]


def test_ready_ids_pass_the_limits(logged):
    a, b, c, d = BYTES.encode("abcd")
    records = [
        {"input_ids": [a, b]},
        {"input_ids": [1, a, b, c, d], "labels": [IGNORE, a, IGNORE, c, d], "attention_mask": [0, 1, 1, 1, 1]},
    ]
    assert shown(corpus_of(records, "data.min_length=3", "data.seq_len=3").train[0]) == ["b", "_cd"]
    assert "kept 1 input_ids whole" in logged.text


def test_a_folder_that_the_datasets_library_saved():
    Path("saved").mkdir()
    names = [f"data-0000{shard}-of-00002.arrow" for shard in range(2)]
    for name, text in zip(names, ("abc", "de"), strict=True):
        table = pyarrow.table({"input_ids": [BYTES.encode(text)], "length": [len(text)]})
        with pyarrow.ipc.new_stream(f"saved/{name}", table.schema) as file:
            file.write_table(table)
    Path("saved/state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    Path("saved/dataset_info.json").write_text("{}")
    assert shown(opened("data.path=saved").train[0]) == ["bc", "e"]
    Path("saved", names[0]).write_text("damaged")
    with pytest.raises(LongctxError, match="not an Arrow stream"):
        opened("data.path=saved")


def test_sources_are_concatenated_and_a_count_draws_from_those_that_pass():
    write_records("a/1.jsonl", texts("x", *(f"-a{i}" for i in range(10))))
    write_records("a/2.jsonl", texts("x", *(f"-a{i}" for i in range(10, 20))))
    write_records("b.jsonl", texts("-b0", "-b1"))

    def epochs(seed):
        corpus = opened("data.path=[a/*.jsonl[5], b.jsonl[9]]", "data.min_length=2", f"seed={seed}")
        mixture = corpus.mixture(seed)
        return [shown(mixture[i] for i in range(start, start + 7)) for start in (0, 7)]

    first, second = epochs(0)
    assert Counter(text[0] for text in set(first)) == {"a": 5, "b": 2}
    assert first != second
    assert set(first) == set(second) != set(epochs(1)[0])
    assert epochs(0) == [first, second]


def test_held_out_records_are_the_last_and_have_limits_of_their_own():
    records = texts(*(f"-{i}" + "x" * (i % 2) for i in range(10)))
    corpus = corpus_of(records, "data.val_fraction=0.4", "eval.max_samples=3", "eval.min_length=3")
    assert [text[0] for text in shown(corpus.train[0])] == list("012345")
    assert shown(corpus.validation[0]) == ["7x$"]
    assert [record.text for _, record in corpus.held_out_records()] == ["-6", "-7x", "-8"]
    assert shown(corpus_of(records, "data.val_fraction=0.4", "data.val_max_tokens=3").validation[0]) == ["9x$"]


def test_records_are_tokenized_once_whatever_the_limits(monkeypatch):
    corpus_of(texts("abcdef"))
    monkeypatch.setattr(token_cache, "_fill", None)
    with pytest.raises(TypeError):
        opened("data.chat_template=qwen")
    assert shown(opened("data.seq_len=3").train[0]) == ["bc"]


def test_a_book_is_a_stream_unless_told_otherwise():
    Path("book.txt").write_text("abcdefgh")
    assert isinstance(opened("data.path=book.txt"), StreamCorpus)
    assert isinstance(corpus_of(texts("abc"), "data.samples=stream"), StreamCorpus)
    assert shown(opened("data.path=book.txt", "data.samples=records", "data.seq_len=3").train[0]) == ["bc"]


@pytest.mark.parametrize(
    ("record", "overrides", "message"),
    [
        ({"body": "a"}, [], r"data.jsonl:2: .*no text, messages"),
        ({"messages": "a"}, [], r"data.jsonl:2: .*not a list"),
        ({"messages": chat("q", "a")[::-1]}, [], r"data.jsonl:2: the roles are \['assistant', 'user'\]"),
        ({"messages": [{"role": "judge", "content": "a"}]}, [], "data.jsonl:2: .*no role"),
        ({"messages": [*chat("q"), {"role": "tool", "content": "a"}]}, [], r"the roles are \['user', 'tool'\]"),
        ({"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": 0.5}]}, [], "the weight 0.5"),
        ({"prompt": "q", "output": "a", "history": [["alone"]]}, [], "not a prompt and its reply"),
        ({"prompt": "q", "output": "a", "tools": "add"}, [], "tools is .* not a list of objects in JSON"),
        ({"messages": chat("q", None)}, [], "data.jsonl:2: .*null, not text"),
        ({"messages": chat("q", "a", "q", "a")}, [], "data.jsonl:2: .*single turn"),
        ({"messages": chat("q", "a")}, ["task=pretrain"], "data.jsonl:2: .*task=finetune"),
        ({"input_ids": [5, 999]}, [], "data.jsonl:2: input_ids holds 999"),
        ({"input_ids": [5, 6], "labels": [6, IGNORE]}, [], "data.jsonl:2: .*unshifted"),
        ({"input_ids": [5, 6], "labels": [5]}, [], "2 input_ids and 1 labels"),
        ({"text": "a"}, ["data.min_length=9"], "kept 0 of 2 records; dropped 2 shorter"),
        ({"text": "a"}, ["data.path=data.jsonl[0]"], "asks for no samples"),
        ({"text": "a"}, ["data.path=data.jsonl[1]", "task=pretrain"], r"Drop the \[N\]"),
        ({"text": "a"}, ["data.samples=stream", "eval.max_samples=1"], "data.samples=records"),
    ],
)
def test_what_cannot_be_used_is_named(record, overrides, message):
    with pytest.raises(LongctxError, match=message):
        corpus_of([{"text": "fine"}, record], *overrides)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("variant", ["yoco", "gpt2", "mistral"])
def test_a_padded_batch_has_the_loss_and_gradient_of_its_rows_alone(variant, side):
    tokenizer = chat_tokenizer()
    samples = list(corpus_of([*chats(3), {"text": "abc"}], "data.chat_template=hf", tokenizer=tokenizer).train[0])
    model, batch = tiny_model(variant, vocab_size=tokenizer.vocab_size), collate(samples, padding_side=side)
    assert (batch["targets"][-1, -1] == IGNORE) == (side == "right")

    def loss_and_gradient(batches):
        total, count = map(sum, zip(*(model.loss(**each) for each in batches), strict=True))
        return total / count, count, *torch.autograd.grad(total / count, model.embedding.weight)

    assert_close(loss_and_gradient([batch]), loss_and_gradient([collate([sample]) for sample in samples]))


def test_an_edit_of_the_same_size_and_time_is_not_served_from_the_old_cache():
    assert shown(corpus_of(texts("abc")).train[0]) == ["bc$"]
    before = Path("data.jsonl").stat()
    write_records("data.jsonl", texts("axy"))
    os.utime("data.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(opened().train[0]) == ["xy$"]


def test_a_cache_that_an_older_reader_filled_is_filled_again_under_its_name(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(token_cache, "READER_VERSION", 1)
        older.setattr("longctx.data.conversations._answers", lambda _: ["nan"])
        before = corpus_of([{"question": "q", "answer": answer} for answer in ("a", float("nan"))])
    now = opened()
    assert (now.train[0].cache.folder, before.counts[0].kept) == (before.train[0].cache.folder, 2)
    assert (shown(now.train[0]), now.counts[0].no_targets) == ([" a$"], 1)

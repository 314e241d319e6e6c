"""Whatever pandas or `datasets` did in saving records, they are read as the JSON Lines that they were made from."""

import csv
import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longctx.data.conversations import Conversation
from longctx.data.records import Text, records_of
from longctx.data.sources import find_sources
from tests.tuning import chat, write_records

NAN = float("nan")
TEXTS = st.one_of(
    st.text("a \"',;|\t\r\n\\[é🦈", max_size=6).map(lambda text: f"x{text}".rstrip("\r")),  # a last CR looks like CRLF
    st.sampled_from(["NA", "nan", "None", "007", "[1, 2]", '"Hi," I said', '{"a": 1}']),
)
CHATS = st.lists(TEXTS, min_size=2, max_size=4).map(lambda turns: chat(*turns))
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
KINDS = [
    {"text": TEXTS},
    {"content": TEXTS},
    {"raw_content_lines": st.lists(TEXTS, min_size=1, max_size=2)},
    {"question": TEXTS, "answer": TEXTS | st.sampled_from(["", None, NAN])},
    {"question": TEXTS, "output": st.integers(0, 99) | st.none()},
    {"instruction": TEXTS, "response": TEXTS, "history": st.lists(st.lists(TEXTS, min_size=2, max_size=2), max_size=2)},
    {"context": TEXTS, "question": TEXTS, "answers": st.lists(TEXTS, max_size=3)},
    {"messages": CHATS, "earlier_replies": st.integers(0, 1), "system": TEXTS},
    {"conversations": CHATS.map(lambda turns: [turns[0], turns[1] | {"weight": 0}, *turns[2:]])},
    {"conversations": TEXTS.map(lambda text: [*chat(text), CALL])},
    {"prompt": TEXTS.map(chat), "completion": TEXTS.map(lambda text: chat("", text)[1:])},
    {"input_ids": st.lists(st.integers(0, 999), min_size=1, max_size=40)},
]
UNUSED = {
    "id": st.integers(0, 9),
    "ID": TEXTS,
    "price, EUR; net": st.sampled_from([1.5, NAN]),
    "meta": st.fixed_dictionaries({}, optional={"tags": st.lists(TEXTS, max_size=2)}).map({"at": 1}.__or__),
}
ROWS = st.lists(st.one_of([st.fixed_dictionaries(kind, optional=UNUSED) for kind in KINDS]), min_size=1, max_size=5)
BY_PANDAS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "semicolons.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", quoting=csv.QUOTE_NONNUMERIC),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, path: frame.to_json(path, orient=path.stem)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "dumped.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("records"))),
    "a.parquet": lambda frame, path: frame.to_parquet(path, index=True),
    "a.feather": lambda frame, path: frame.to_feather(path),
}
BY_DATASETS = {
    "set.csv": lambda rows, path: rows.to_csv(path, index=True),
    "set.jsonl": lambda rows, path: rows.to_json(path),
    "set.parquet": lambda rows, path: rows.to_parquet(path),
    "saved": lambda rows, path: rows.save_to_disk(path),
}


def records(path):
    return [record for _, record in records_of(*find_sources([str(path)]))]


def of_json_lines(rows, folder=Path()):
    return records(write_records(folder / "source.jsonl", rows))


def of_text(content, name="a.csv"):
    Path(name).write_text(content)
    return records(name)


def as_data_set(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [None if row.get(name) is NAN else row.get(name) for row in rows] for name in names}
    return datasets.Dataset.from_dict(columns, on_mixed_types="use_json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@settings(max_examples=25)
@given(ROWS)
def test_what_pandas_and_datasets_save_gives_the_records_of_json_lines(folder, rows):
    expected = of_json_lines(rows, folder)
    for table, savers in ((pd.DataFrame(rows), BY_PANDAS), (as_data_set(rows), BY_DATASETS)):
        for name, save in savers.items():
            save(table, folder / name)
            assert records(folder / name) == expected, name


@pytest.mark.parametrize("name", BY_DATASETS)
@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "q", "answer": answer} for answer in ("a", ["b", "c"], 5, None)],
        [{"messages": chat(question, "a")} for question in ("q", [{"type": "text", "text": "r"}])],
        [{"question": "q", "answers": {"text": texts, "answer_start": [0] * len(texts)}} for texts in (["a", "b"], [])],
        [{"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}],
    ],
    ids=["answers", "contents", "squad", "columns"],
)
def test_fields_whose_type_varies_or_nests(rows, name):
    BY_DATASETS[name](as_data_set(rows), name)
    assert records(name) == of_json_lines(rows)


def test_unused_columns_that_python_cannot_hold():
    odd = {
        "at": pyarrow.array([2**45], pyarrow.timestamp("s")),
        "zone": pyarrow.array([0], pyarrow.timestamp("s", "Nowhere/Land")),
        "name": pyarrow.array([b"\xff"]).view(pyarrow.string()),
        "pairs": pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], **odd}), "a.parquet")
    assert records("a.parquet") == [Text("a")]
    assert of_text("id,id,labels,answers,text\n1,2,[x,['y,a\n") == [Text("a")]


@pytest.mark.parametrize("blank", ["", " ", None, NAN, [], [""]])
def test_a_blank_answer_is_no_reply(blank):
    assert of_json_lines([{"question": "q", "answer": blank}]) == [Conversation(chat("q"), [])]
    assert of_text("question,answer\nq,\n,a\n") == [Conversation(chat("q"), []), Text("")]


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        ('answer\nq,"[""a"", ""b""]"', ["a", "b"]),
        ("answers\nq,\"['a', 'b']\"", ["a", "b"]),
        ("answers\nq,['a' 'b']", ["a", "b"]),
        ("answers\nq,[citation needed]", ["[citation needed]"]),
        ('answer\nq,"[1, 2]"', ["[1, 2]"]),
        ('output\nq,"[""a"", ""b""]"', ['["a", "b"]']),
        ("answer\nq,4.0\nr,", ["4"]),
        ("answer\nq,3.0\nr,3.10", ["3.0"]),
    ],
)
def test_the_answers_in_a_cell(cells, answers):
    assert of_text(f"question,{cells}\n")[0] == Conversation(chat("q", answers[0]), answers)


def test_squad_and_a_prompt_of_messages():
    squad = {"context": "c", "question": "q", "answers": {"text": ["a", "b"], "answer_start": [0, 1]}}
    *prompt, reply = chat("q", "a", "r", "b")
    first, second, third = of_json_lines(
        [squad, squad | {"answers": [{"text": "a"}, {"text": "b"}]}, {"prompt": prompt, "completion": [reply]}]
    )
    assert first == second == Conversation(chat("c\n\nq", "a"), ["a", "b"])
    assert third == Conversation([prompt[0], prompt[1] | {"weight": 0}, prompt[2], reply], ["b"], None, 1)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"a\n2\t5" b\n3\tc"\n4\t"d"\n', ['"a', '5" b', 'c"', '"d"']),
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n', ['"Hi," I said']),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n', ["a\nb"]),
        ("a.tsv", '"text"\n"a\nb"\n', ["a\nb"]),
        ("a.tsv", 'text\n"a\nb"\n"say ""c"""\n', ["a\nb", 'say "c"']),
        ("a.tsv", "id,text\n1,a\n", ["a"]),
        ("a.csv", "id;text;price, EUR\n1;a;2,50\n", ["a"]),
        ("a.csv", "a;b;c,text\n1;2;3,a\n", ["a"]),
        ("a.csv", "My report,\n,\nid,text\n1,a\n", ["a"]),
        ("a.csv", ",name,kind\n0,a,text\n", [",name,kind\n0,a,text\n"]),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", ["a", "b"]),
        ("a.csv", 'sep=;\nid;text\n1;a\n\ufeffsep=;\n\ufeff"Text";"id"\nb;2\n', ["a", "b"]),
        ("a.csv", "id,text\n1,text\nid,content\n2,b\n", ["text", "b"]),
        ("a.csv", 'text\na\n""\n', ["a", ""]),
    ],
)
def test_rows_are_neither_merged_nor_invented(name, content, texts):
    assert of_text(content, name) == list(map(Text, texts))

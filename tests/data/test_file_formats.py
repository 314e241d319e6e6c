"""Tables, compressed files and data set folders give what the same records give as JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path, PurePath

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.data.dataset_folder import dataset_files
from longctx.data.readers import read_records
from longctx.data.records import records_of
from longctx.data.sources import find_sources
from longctx.errors import DataError
from tests.tuning import base_model, chat, write_records

ROWS = [
    {"prompt": 'Say "hi", twice;\nthen stop.', "completion": "hi\thi"},
    {"prompt": "café 世界?", "completion": "007"},
    {"prompt": "NULL", "completion": "NA"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESS["zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def binary(write, rows=ROWS, **options):
    file = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def records(path, split="train", field=None):
    return [record for _, record in records_of(*find_sources([path], split), field)]


FILES = {
    "a.parquet": binary(pyarrow.parquet.write_table, row_group_size=2),
    "a.arrow": binary(pyarrow.feather.write_feather),
    **{f"a.jsonl.{suffix}": compress(LINES) for suffix, compress in COMPRESS.items()},
    "frames.JSONL.ZST": COMPRESS["zst"](LINES[:9]) + COMPRESS["zst"](LINES[9:]),
    "commas.csv": table(lineterminator="\n"),
    "semicolons.CSV": table(header=["Prompt", "COMPLETION "], delimiter=";").encode("utf-8-sig"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, delimiter=";") + ";\r\n\r\n",
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "hint.csv": "sep=;\r\n" + table(delimiter=";"),
    "spare columns.csv": table([row | {"": ""} for row in ROWS]),
    "a.tsv": table(delimiter="\t"),
    "unicode text.tsv": table(delimiter="\t").encode("utf-16"),
    "a.csv.xz": lzma.compress(table().encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_gives_the_records_of_json_lines(name, logged):
    assert records(write(name, FILES[name])) == records(write("clean.jsonl", LINES))
    assert not logged.text


def test_each_format_has_the_loss_of_json_lines(cli):
    score = ["eval", "generation", "--method", "perplexity", "--checkpoint", base_model(), "--json", "--data"]
    names = ["a.parquet", "a.jsonl.zst", "semicolons.CSV", "a.tsv"]
    expected = cli(*score, write("clean.jsonl", LINES)).json["metrics"]
    assert [cli(*score, write(name, FILES[name])).json["metrics"] for name in names] == [expected] * len(names)


def test_blank_answers_are_not_scored(cli):
    score = ["eval", "generation", "--checkpoint", base_model(), "--max-new-tokens", 1, "--metric", "f1", "--data"]
    assert "dropped 2 with nothing to predict" in cli(*score, write("a.csv", "question,answer\nq,a\nr,\n,b\n")).err
    assert "No record of b.csv has a reply" in cli(*score, write("b.csv", "question,answer\nr,\n")).error


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@given(
    texts=st.lists(st.text("a \"',;\t\né", min_size=1).filter(str.strip), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_comes_back_from_a_table(folder, texts, delimiter, quoting):
    content = table([{"": n, "text": text} for n, text in enumerate(texts)], delimiter=delimiter, quoting=quoting)
    assert [record.text for record in records(write(folder / "any.csv", content))] == texts


def test_lists_and_structs_come_back_from_tables():
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [*chat("q"), {"role": "assistant", "tool_calls": [call]}], "answers": ["a"]} for call in calls]
    expected = records(write_records("clean.jsonl", rows))
    assert records(write("a.parquet", binary(pyarrow.parquet.write_table, rows))) == expected
    assert (
        records(write("a.csv", table([{name: json.dumps(x) for name, x in row.items()} for row in rows]))) == expected
    )


def test_a_table_with_no_known_column_stays_text_with_a_warning(logged):
    (record,) = records(write("a.csv", "name,body\nx,y\n"))
    assert record.text == "name,body\nx,y\n"
    assert "a.csv is read as plain text" in logged.text
    assert [record.text for record in records("a.csv", field="Body")] == ["y"]


def test_json_lines_named_as_text_get_a_warning(logged):
    assert records(write("a.jsonl.txt", LINES))[0].text == LINES.decode()
    assert "a.jsonl.txt is read as plain text" in logged.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *((f"a.jsonl.{kind}", compress(LINES)[:-6], "is a damaged") for kind, compress in COMPRESS.items()),
        *((f"a.jsonl.{kind}", LINES, f"is a damaged {kind}") for kind in ("bz2", "xz", "zst")),
        ("a.parquet", FILES["a.parquet"][:-20], "not a Parquet file"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", r"is not valid UTF-8 text"),
        ("a.txt", b"ab\0\0\0\1\2", "is not valid UTF-8"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "is not valid UTF-8"),
        ("a.csv", 'text,id\n"two\nlines",1\nthree,cells,2\n', "4: the row has 3 cells and the header 2"),
        ("a.csv", 'text,id\nfine,1\n"open,2\nmore,3\n', "3: a cell's quotes do not match"),
        ("a.csv", "text,text\na,b\n", "two columns named text"),
        ("a.csv", "prompt,answers\nq,['a' ... 'z']\n", "2: the answers .* no whole list"),
        ("a.csv", "input_ids\n[1 2 ... 9]\n", "2: input_ids .* not a list"),
        ("a.csv", "prompt,answer,earlier_replies\nq,a,one\n", "2: earlier_replies .* not a number"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n4\td\n', "2: a quote opens here"),
        ("a.tsv", 'text\n"a\nb\nc"\nd\n', "2: a quote opens here"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n]', "2: not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[]', "2: not valid JSON .Additional data"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_faulty_file_is_named_with_the_cause(name, content, cause):
    with pytest.raises(DataError, match=rf"{name}.*{cause}"):
        records(write(name, content))


@given(
    items=st.lists(st.integers() | st.booleans() | st.text() | st.dictionaries(st.text(), st.text()), max_size=6),
    indent=st.sampled_from([None, 1]),
    size=st.integers(1, 50),
)
def test_an_array_is_the_same_wherever_its_reads_end(folder, items, indent, size):
    path = Path(write(folder / "any.json", json.dumps(items, indent=indent)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longctx.data.json_records._READ_CHARS", size)
        assert [item for _, item in read_records(path)] == items


def test_an_array_is_not_held_in_memory():
    path = Path(write("a.json", json.dumps([{"text": "a" * 10_000}] * 2000)))
    tracemalloc.start()
    count = sum(1 for _ in read_records(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 10


def test_a_row_group_is_not_held_in_memory():
    rows = [{"text": f"{n:08}" * 500} for n in range(10_000)]
    path = Path(write("a.parquet", binary(pyarrow.parquet.write_table, rows, compression=None, use_dictionary=False)))
    before = pyarrow.total_allocated_bytes()
    assert max(pyarrow.total_allocated_bytes() for _ in read_records(path)) - before < path.stat().st_size / 3


def test_a_downloaded_data_set_gives_the_records_of_one_split(logged):
    write("set/README.md", "# A data set")
    write("set/data/train.jsonl", LINES)
    expected = records("set/data/train.jsonl")
    assert records("set") == records("set", "valid") == expected
    assert "left out README.md" in logged.text

    write("set/LICENSE", "Apache")
    write("set/dataset_infos.json", "{}")
    write("set/data/test-00000-of-00001.parquet", binary(pyarrow.parquet.write_table, ROWS[:1]))
    assert (records("set"), records("set", "valid")) == (expected, expected[:1])

    write("set/README.md", "---\r\nconfigs:\r\n- config_name: a\r\n- config_name: b\r\n---\r\n")
    with pytest.raises(DataError, match="lists 2 configurations"):
        records("set")


def test_a_data_sets_files_are_not_compared_with_each_other(monkeypatch):
    files = [
        Path(write("set/README.md", "")),
        *(Path(f"set/{name}-{n}.jsonl") for name in ("a", "test") for n in range(200)),
    ]
    compared, equals = [], Path.__eq__
    monkeypatch.setattr(PurePath, "__eq__", lambda *pair: compared.append(pair) or equals(*pair))
    assert dataset_files(Path("set"), files, "train") == files[1:201]
    assert len(compared) < len(files)


def test_a_folder_of_texts_keeps_its_readme():
    for name, content in (("README.md", "# Books"), ("a.txt", "a"), ("more.jsonl", '{"text": "b"}')):
        write(f"books/{name}", content)
    assert [record.text for record in records("books")] == ["# Books", "a", "b"]

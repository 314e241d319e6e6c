import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longctx.data.source_files import Source
from longctx.errors import DataError

TEXTS = ["café\n\n\n\nau lait", "世界\u2028"]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(name, content, field=None):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ["".join(document) for document in Source(name, (Path(name),)).documents(field)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", LINES),
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("utf16.JSONL", LINES.encode("utf-16")),
        ("crlf.jsonl", LINES.replace("\n", "\r\n")),
        ("blank lines.jsonl", "\n" + LINES.replace("\n", "\n \n").rstrip()),
        ("zipped.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("case.jsonl", LINES.replace('"text"', '"Text"')),
        ("content.jsonl", LINES.replace('"text"', '"content"')),
        ("lists.jsonl", "\n".join(json.dumps({"raw_content_lines": text.split("\n")}) for text in TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_records_as_people_save_them(name, content):
    assert read(name, content) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_one_document(encoding):
    assert read("book.txt", TEXTS[0].replace("\n", "\r\n").encode(encoding)) == TEXTS[:1]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"title": "x"}', r"no text or content .*\['title'\]"),
        (b'{"text": 7}', "is 7, not text"),
        (b'"a string"', "not an object"),
        (b'{"TEXT": "a", "Text": "b"}', "both TEXT and Text"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (b'{"text": "a", "id": ' + b"1" * 5000 + b"}", "not valid JSON"),
    ],
    ids=range(9),
)
def test_a_bad_record_gets_its_file_and_line(bad, cause):
    with pytest.raises(DataError, match=rf"data\.jsonl:4: .*{cause}"):
        read("data.jsonl", LINES.encode() + b"\n" + bad + b"\n" + LINES.encode())


def test_a_bad_item_of_an_array_gets_its_line():
    with pytest.raises(DataError, match=r"data\.json:8: "):
        read("data.json", json.dumps([*RECORDS, {"title": "x"}], indent=1))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"text": "a", "text": "b"}', "given twice"),
        ('{"text": nan}', "not valid JSON"),
    ],
)
def test_a_bad_item_of_an_array_is_refused_as_a_bad_line_is(bad, cause):
    with pytest.raises(DataError, match=rf"data\.json:3: .*{cause}"):
        read("data.json", f'[\n{{"text": "a"}},\n{bad}\n]')


def test_damaged_and_binary_files_are_named():
    for content in (b"caf\xe9", "no mark".encode("utf-16-le"), b"\0\0\1\0"):
        with pytest.raises(DataError, match=r"other\.txt is not valid UTF-8 text"):
            read("other.txt", content)
    with pytest.raises(DataError, match=r"cut\.jsonl\.gz is a damaged gzip"):
        read("cut.jsonl.gz", gzip.compress(LINES.encode())[:-9])
    with pytest.raises(DataError, match=r"image\.txt:2: a NUL"):
        read("image.txt", b"GIF89a\n\0\0")


def test_empty_texts_are_counted_aloud(logged):
    assert read("data.jsonl", '{"body": ""}\n{"body": null}\n{"body": NaN}\n{"body": "a"}', field="body") == ["a"]
    assert "left out 3 records" in logged.text


def test_records_up_to_the_limits_are_read(monkeypatch):
    monkeypatch.setattr("longctx.data.json_records.MAX_RECORD_CHARS", 1000)
    deep = '{"text": "' + "{" * 200 + '", "b":' + "[" * 99 + "]" * 99 + "}\n"
    assert read("data.jsonl", deep) == ["{" * 200]
    with pytest.raises(DataError, match=r"data\.jsonl:2: over 1,000 characters"):
        read("data.jsonl", deep + json.dumps({"text": "a" * 1000}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reading à la carte")


@given(
    texts=st.lists(st.text(min_size=1), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    field=st.sampled_from(["text", "Text", "TEXT", "content"]),
    name=st.sampled_from(["a.jsonl", "a b.JSONL", "é.json", "a.jsonl.gz"]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_any_text_in_any_form_comes_back(folder, texts, encoding, newline, field, name, flags):
    as_array, escaped, ends_in_newline = flags
    lines = [json.dumps({"id": 1, field: text}, ensure_ascii=escaped) for text in texts]
    lines = ["[", f",{newline}".join(lines), "]"] if as_array else lines
    content = (newline.join(lines) + newline * ends_in_newline).encode(encoding)
    assert read(str(folder / name), gzip.compress(content) if name.endswith(".gz") else content) == texts


@given(start=st.integers(0, len(LINES.encode())), junk=st.binary(max_size=4), lost=st.integers(0, 4))
def test_any_damage_is_read_or_named_with_its_file(folder, start, junk, lost):
    content, path = LINES.encode(), str(folder / "damaged.jsonl")
    try:
        found = read(path, content[:start] + junk + content[start + lost :])
    except DataError as error:
        found = str(error)
    assert found.startswith(path) if isinstance(found, str) else len(found) == len(TEXTS)

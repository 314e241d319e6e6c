import re

from hypothesis import given
from hypothesis import strategies as st

from longctx.documents import Document, Index
from tests.documents.samples import FACTS, with_facts


def index_of(text, size=1000):
    return Index([Document("a.txt", [text], has_lines=True)], size)


@given(st.lists(st.sampled_from(["whale", "x" * 30, " ", ". ", "\n", "\n\n"]), max_size=60), st.integers(1, 40))
def test_passages_hold_all_the_text_and_stand_where_they_say(parts, size):
    passages = index_of(text := "".join(parts), size).passages
    assert "".join("".join(each.text for each in passages).split()) == "".join(text.split())
    for passage in passages:
        lines = [int(number) for number in re.findall(r"\d+", passage.place)]
        assert len(passage.text) <= size
        assert passage.text.strip() in "\n".join(text.split("\n")[lines[0] - 1 : lines[-1]])
        assert passage.text.strip().count("\n") == lines[-1] - lines[0]


@given(st.lists(st.sampled_from([*"\"'*^:()-_ a", "NEAR", "OR", "NOT", "text:"]) | st.text(max_size=3)))
def test_no_question_is_a_query(parts):
    assert len(index_of("A whale, or not.").search("".join(parts), 3)) <= 1


def test_a_search_finds_stems_identifiers_file_names_and_unspaced_scripts():
    pages = ["Ships were sailing.", "def read_text(path):", "鯨は海に住んでいる。", "Nothing."]
    index = Index([Document("a.pdf", pages, is_paged=True), Document("log.html", ["Rain."])], 1000)
    wanted = {"Which ship sails?": "a.pdf, page 1", "readme or text": "a.pdf, page 2", "鯨はどこ": "a.pdf, page 3"}
    for question, source in (wanted | {"What is in the log?": "log.html, part 1"}).items():
        assert [each.source for each in index.search(question, 5)] == [source]


def test_the_facts_planted_in_a_book_are_found(real_data):
    index = index_of(with_facts((real_data / "books/test/dracula.txt").read_text()))
    found = [any(fact in each.text for each in index.search(question, 5)) for fact, question, _ in FACTS]
    assert sum(found) >= 19

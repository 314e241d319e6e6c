import gzip
import os
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from longctx.documents import read_documents
from longctx.errors import DataError
from tests.documents.samples import ENCRYPTED, SCAN, write_files, write_pdf


def read(*paths, limit=10**6):
    return read_documents(list(map(Path, paths)), limit)


def names(*paths):
    return [document.name for document in read(*paths)]


def test_a_pdf_is_its_pages_with_their_numbers(logged):
    pdf = write_pdf("a.pdf", "One whale.", SCAN, "Three ships.").read_bytes()
    write_files({"download": pdf, "a.pdf.gz": gzip.compress(pdf)})
    for name in ("a.pdf", "download", "a.pdf.gz"):
        assert read(name)[0].for_prompt() == f"{name}:\n[Page 1]\nOne whale.\n\n[Page 3]\nThree ships.\n\n"
    assert "no text on 1 of its 3 pages" in logged.text


def test_what_has_no_text_is_refused_by_its_cause_before_the_model_is_looked_for(cli):
    write_pdf("scan.pdf", SCAN, SCAN)
    write_pdf("secret.pdf", "A whale.", trailer=ENCRYPTED)
    write_files({"cut.pdf": write_pdf("a.pdf", "A whale.").read_bytes()[:100], "none.pdf": "", "a.docx": b"PK\3\4"})
    write_files({"pictures/a.png": b"\x89PNG\0", "pictures/b.txt": " \n", "app.html": "<script>draw()</script>"})
    Path("nothing").mkdir()
    causes = {
        "scan.pdf": "no text, as a scan is",
        "secret.pdf": "encrypted PDF",
        "cut.pdf": "damaged PDF",
        "none.pdf": "damaged PDF",
        "missing.pdf": "Cannot read missing.pdf",
        "~$a.txt": "Cannot read ~$a.txt",
        "a.docx": "Export it as PDF",
        "app.html": "has no text",
        "pictures": "has no text. Its files: 1 binary or not UTF-8, 1 empty",
        "nothing": "has no text: it has no files",
        "*.rst": "matches no file",
    }
    for path, cause in causes.items():
        assert cause in cli("chat", "./no-model", "--file", path).error


def test_a_pdf_with_changed_bytes_is_read_or_refused():
    rng, whole = random.Random(0), write_pdf("a.pdf", "One whale.", "Two ships.").read_bytes()
    for _ in range(100):
        start = rng.randrange(len(whole))
        Path("a.pdf").write_bytes(whole[:start] + rng.randbytes(rng.randrange(9)) + whole[start + rng.randrange(40) :])
        with suppress(DataError):
            assert read("a.pdf")[0].for_prompt().encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_a_page_is_what_a_browser_shows(encoding):
    page = (
        f"<!DOCTYPE html><meta charset={encoding}><style>p {{color: red}}</style><script>run()</script><h1>Café</h1>"
        "<p>A <a href='far'>big_fish</a> &amp; <img src=x>chips<!-- note --><p hidden>Unseen</p>"
        "<table><tr><td>Cod<td>Price<tr><td>One<td>3</table><pre>if a:\n    b</pre>"
    )
    write_files({"a.html": page.encode(encoding)})
    table = "| Cod | Price |\n| --- | --- |\n| One | 3 |"
    assert read("a.html")[0].pages[0].strip() == f"# Café\n\nA big_fish & chips\n\n{table}\n\n```\nif a:\n    b\n```"


@pytest.mark.parametrize(
    ("head", "text", "encoding"),
    [("", "Zoë paid £47", "utf-8"), ("", "Zoë paid £47", "cp1252"), ("<meta charset=koi8-r>", "Да", "koi8-r")],
)
def test_a_page_has_its_declared_encoding_or_a_browsers(head, text, encoding):
    write_files({"a.html": f"<html>{head}<p>{text}".encode(encoding)})
    assert read("a.html")[0].pages[0].strip() == text


def test_tags_that_are_never_closed_lose_no_text():
    write_files({"page": "<html>" + "".join(f"<div>word{n} " for n in range(1500))})
    assert read("page")[0].pages[0].split() == [f"word{n}" for n in range(1500)]


def test_a_folder_is_its_text_files_under_their_paths(logged):
    logged.set_level("INFO", "longctx")
    write_files({"p/a.py": "a = 1", "p/sub/b.md": "B", "p/empty": "", "p/c.bin": b"\0\1", "p/.git/config": "[core]"})
    write_pdf("p/scan.pdf", SCAN)
    os.mkfifo("p/pipe")
    Path("p/sub/circle").symlink_to("..")
    assert "".join(each.for_prompt() for each in read("p")) == "p/a.py:\na = 1\n\np/sub/b.md:\nB\n\n"
    assert "p: 2 files read. Skipped: 1 binary or not UTF-8, 1 empty, 3 unreadable." in logged.messages
    assert names("p/*.py", "p") == names("p/*.py", "p/su?") == ["p/a.py", "p/sub/b.md"]
    with pytest.raises(DataError, match="over 5 characters"):
        read("p", limit=5)


def test_what_is_spelled_out_is_read_although_git_ignores_it():
    write_files({".git/HEAD": "", ".gitignore": "out/\n*.log\n!\n", "out/a.txt": "A", "b.txt": "B", "c.log": "C"})
    assert names("**/*.txt") == names("*") == ["b.txt"]
    assert names("out", "c.log") == names("out/*.txt", "c.log") == ["out/a.txt", "c.log"]
    assert names("b.txt", "out/a.txt") == ["b.txt", "a.txt"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_folder_leaves_out_what_git_does(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    subprocess.run(["git", "init", "-q"], check=True)
    rng, folders = random.Random(0), ["", "a/", "a/b/", "b/"]
    write_files({f"{folder}{name}": "Text" for folder in folders for name in ("x.py", "y.log", "z")})
    rules = ["*.log", "!y.log", "/z", "z", "b/", "/b", "a/b", "**/x.py", "!*.py", "b/*.py", "# z", "!b/"]
    for _ in range(25):
        places = [".git/info/exclude", *(f"{folder}.gitignore" for folder in folders)]
        write_files({place: "\n".join(rng.sample(rules, 2)) for place in places})
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True).split()
        assert sorted(names(".")) == sorted(listed)
        assert sorted(names("a")) == sorted(name for name in listed if name.startswith("a/"))

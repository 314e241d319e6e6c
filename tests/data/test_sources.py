import json
from pathlib import Path

import pytest

from longctx.data.sources import find_sources
from longctx.errors import DataError


def write(path, content="text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(path)


def test_files_folders_and_globs(logged):
    a, b, c = write("my bücher/a [1].txt"), write("my bücher/deep/b.jsonl"), write("my bücher/z.txt")
    write("my bücher/.DS_Store")
    assert find_sources(["my bücher"])[0].files == (a, b, c)
    assert ".DS_Store" in logged.text
    assert find_sources(["my bücher/*.txt"])[0].files == (a, c)
    assert find_sources([str(a), "my*/**/*.jsonl"])[0].files == (a, b)
    with pytest.raises(DataError, match="No file or folder matches nothing"):
        find_sources([str(a), "nothing/*"])


def test_a_multi_source_directory():
    inside, outside = write("mix/shard/0.jsonl"), write("elsewhere.jsonl").absolute()
    write(
        "mix/json/train.json", [{"name": "web", "count": 3}, {"name": "code", "weight": 0.5, "source": [str(outside)]}]
    )
    write("mix/json/web.json", ["shard/0.jsonl"])
    found = [(source.name, source.files, source.weight) for source in find_sources(["mix"])]
    assert found == [("web", (inside,), 3), ("code", (outside,), 0.5)]
    with pytest.raises(DataError, match=r"no json/valid\.json"):
        find_sources(["mix"], "valid")

    inside.unlink()
    with pytest.raises(DataError, match=r"web\.json: source web lacks mix/shard/0\.jsonl"):
        find_sources(["mix"])


@pytest.mark.parametrize("weight", [-1, "2", None, 0])
def test_a_bad_weight_is_refused(weight):
    write("mix/json/train.json", [{"name": "web", "weight": weight, "source": [str(write("a.jsonl").absolute())]}])
    with pytest.raises(DataError, match=r"train\.json.* weight"):
        find_sources(["mix"])

"""Saved caches and prefix folders from before there were pages, and stored tokenizers. See README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx.inference.prefix_files import open_folder
from longctx.tokenizers import open_tokenizer
from tests.helpers import assert_close
from tests.inference.scheduling import ask, scheduler_for

CACHES, TOKENIZERS = (Path(__file__).parent / name for name in ("caches_1", "tokenizers_1"))
EXPECTED = load_file(CACHES / "expected.safetensors")
ENCODED = json.loads((TOKENIZERS / "expected.json").read_text())
KINDS = ["llama", "qwen2", "yoco", "beacon_adapting", "windowed_heads"]
IDS = torch.arange(160)[None] * 7 % 31
PROMPT = IDS[0, :90].tolist() + [50] * 10
pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_cache_goes_on_in_its_open_documents(kind):
    model = longctx.load(CACHES / kind / "model")
    cache = longctx.load_cache(model, CACHES / kind / "documents.cache")
    assert cache.lengths == [150, 141]
    assert_close(
        model(IDS[:, :3].expand(2, -1), None, torch.ones(2, 3).long(), cache)[:, -1], EXPECTED[f"{kind}.cache"]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_folder_gives_hits_and_they_outlast_its_old_files(kind):
    model, path = longctx.load(CACHES / kind / "model"), shutil.copytree(CACHES / kind / "prefixes", Path("prefixes"))
    old_files = list(path.iterdir())
    for _ in range(2):
        with open_folder(path) as folder:
            answer = ask(scheduler_for(model, folder=folder), PROMPT)
        assert answer.cached == 99
        assert_close(torch.tensor(answer.logprobs), EXPECTED[f"{kind}.prefixes"])
        for file in old_files:
            file.unlink(missing_ok=True)


def test_a_damaged_old_prefix_is_a_miss_and_old_files_count_towards_the_bound():
    model, path = longctx.load(CACHES / "llama/model"), shutil.copytree(CACHES / "llama/prefixes", Path("prefixes"))
    largest = max(path.iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with open_folder(path) as folder:
        answer = ask(scheduler_for(model, folder=folder), PROMPT)
    assert answer.cached == 0
    assert_close(torch.tensor(answer.logprobs), EXPECTED["llama.prefixes"])
    with open_folder(path) as folder:
        scheduler_for(model, folder=folder, disk=1)
    assert not list(path.glob("*.prefix"))


@pytest.mark.parametrize("name", ENCODED)
def test_a_stored_tokenizer_gives_its_ids(name):
    tokenizer, expected = open_tokenizer(str(TOKENIZERS / name)), ENCODED[name]
    assert {
        "fingerprint": tokenizer.fingerprint,
        "special": [tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id],
        "vocab_size": tokenizer.vocab_size,
        "ids": {x: [tokenizer.encode_prompt(x), tokenizer.encode(x, parse_special=True)] for x in expected["ids"]},
    } == expected

import json
import shutil
from pathlib import Path

import pytest
import torch

import longctx
from longctx.errors import CheckpointError, ConfigError, ResourceError
from tests.helpers import REFERENCE, VARIANTS, random_ids, saved, tiny_model

ORIGINAL = REFERENCE / "yoco" / "retention_gqa"


@pytest.fixture
def folder():
    return saved(tiny_model("yoco"), "model")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_model_comes_back_and_leaves_how_it_ran_behind(variant):
    model, ids = tiny_model(variant, activation_checkpointing=True), random_ids(1, 20)
    saved(model, "model")
    loaded = longctx.load("model")
    shutil.rmtree("model")
    assert loaded(ids).equal(model(ids))
    assert (loaded.training, loaded.config.activation_checkpointing) == (False, False)
    assert (loaded.head.weight is loaded.embedding.weight) == model.config.tie_embeddings


def test_overrides(folder):
    ids = random_ids(1, 20)
    assert longctx.load(folder, ["model.rope_theta=5e5"])(ids).equal(tiny_model("yoco", rope_theta=5e5)(ids))
    assert longctx.load(folder, ["model.dtype=bf16"]).head.weight.dtype == torch.bfloat16
    with pytest.raises(ConfigError, match=r"optim\.lr cannot be set here"):
        longctx.load(folder, ["optim.lr=1"])
    with pytest.raises(CheckpointError, match="do not fit its config"):
        longctx.load(folder, ["model.hidden_dim=64"])
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        longctx.load_tokenizer(folder)


def test_a_newer_format_and_a_cut_file_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"Cannot read the weights in model/model\.safetensors"):
        longctx.load(folder)
    (folder / "config.json").write_text('{"format_version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        longctx.load(folder)


def test_a_model_too_large_is_refused_before_reading_it(folder, monkeypatch):
    monkeypatch.setattr("longctx.loading.modules.available_memory", lambda _: 1000)
    monkeypatch.delattr("longctx.loading.modules.materialize")
    with pytest.raises(ResourceError, match=r"needs .* KiB .* 1,000 B is available.*model\.dtype=bf16"):
        longctx.load(folder)


def test_yoco_to_native(cli):
    Path("source").mkdir()
    params = json.loads((ORIGINAL / "params.json").read_text()) | {"max_seq_len": 8, "model_parallel_size": 1}
    Path("source/params.json").write_text(json.dumps(params))
    command = ["convert", "yoco-to-native", "source", "--weights", ORIGINAL / "checkpoint.pth"]
    assert cli(*command).status == 0
    ids = random_ids(1, 20)
    assert longctx.load("source-native")(ids).equal(longctx.load(ORIGINAL)(ids))
    assert "--force" in cli(*command).error
    assert "264 tokens and the model only 96" in cli(*command, "--force", "--tokenizer", "bytes").error
    assert "holds the source" in cli(*command, "source", "--force").error
    assert longctx.load("source-native")(ids).equal(longctx.load(ORIGINAL)(ids))


def test_an_imported_yoco_starts_its_prompts_with_bos(cli):
    model = tiny_model("yoco", vocab_size=264)
    Path("source").mkdir()
    torch.save(model.state_dict(), "source/checkpoint.pth")
    Path("source/params.json").write_text(json.dumps(VARIANTS["yoco"] | {"dim": 32, "vocab_size": 264}))
    assert cli("convert", "yoco-to-native", "source", "native", "--tokenizer", "bytes").status == 0
    assert longctx.load_tokenizer("native").encode_prompt("a") == [0, ord("a") + 4]
    assert (
        cli("generate", "--checkpoint", "source", "tokenizer.path=bytes", "--prompt", "a", "--json").json[
            "prompt_tokens"
        ]
        == 2
    )

    Path("source/checkpoint.pth").rename("source/best.pth")
    assert cli("convert", "yoco-to-native", "source/best.pth", "+model.rope_theta=5e5").status == 0
    assert longctx.load("source-native").config.rope_theta == 5e5


def test_one_flipped_bit_is_refused_unless_the_writer_left_no_checksum(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match="is damaged"):
        longctx.load(folder)
    header = json.loads((folder / "config.json").read_text())
    del header["checksums"]
    (folder / "config.json").write_text(json.dumps(header))
    assert longctx.load(folder).config.family == "yoco"

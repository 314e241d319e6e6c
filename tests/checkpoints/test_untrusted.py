"""A stranger's folder runs no code, reads nothing outside itself, and is refused in a few lines whatever it holds."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import longctx
from longctx.errors import LongctxError
from tests.compatibility.test_formats import FORMAT_1
from tests.helpers import REFERENCE

JUNK = [None, -1, 10**9, 10**30, 0.5, "../text.txt", [[]], {"a": "b"}]


@pytest.fixture(autouse=True)
def _folders():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    shutil.copytree(REFERENCE / "yoco" / "retention_gqa", "yoco")
    shutil.copytree(REFERENCE / "beacon" / "qwen2", "beacon")
    shutil.copytree(REFERENCE / "sparse_opt" / "model", "opt")


def places(value, depth=2):
    """The path of every value, to that depth."""
    for key, item in value.items() if isinstance(value, dict) and depth else ():
        yield (key,)
        yield from ((key, *below) for below in places(item, depth - 1))


def replaced(value, place, new):
    return value | {place[0]: replaced(value[place[0]], place[1:], new)} if place else new


def edit(path, place, new):
    Path(path).write_text(json.dumps(replaced(json.loads(Path(path).read_text()), place, new)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "header",
    [
        *("checkpoint/config.json", "checkpoint/longctx_tokenizer.json", "shards/manifest.json", "yoco/params.json"),
        *("adapter/longctx_adapter.json", "adapter/adapter_config.json"),
        "opt/config.json",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("beacon/config.json", "opt/generation_config.json")),
    ],
)
def test_any_value_anywhere_loads_or_is_refused(header):
    path = Path(header)
    whole = json.loads(path.read_text())
    refused = 0
    for place in places(whole):
        for junk in JUNK:
            path.write_text(json.dumps(replaced(whole, place, junk)))
            try:
                if "tokenizer" in header:
                    longctx.load_tokenizer(path.parent).encode("a b")
                else:
                    longctx.load(path.parent)
            except LongctxError:
                refused += 1
            except Exception as error:
                pytest.fail(f"{place} = {junk}: {error!r}")
    assert refused or "generation" in header  # decoding reads none of that file's keys


@pytest.mark.parametrize(
    ("folder", "function"),
    [
        ("checkpoint", "checkpoints.native.parse_model_config"),
        ("checkpoint", "checkpoints.native.read_weights"),
        ("shards", "sharding.shard_folder.shard_layout"),
        ("opt", "checkpoints.huggingface.parameter_shapes"),
        ("yoco", "checkpoints.yoco_original.parse_model_config"),
        ("adapter", "checkpoints.peft_folder.parse_model_config"),
    ],
)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(folder, function, monkeypatch):
    monkeypatch.setattr(f"longctx.{function}", lambda *_: {}["bug"])
    with pytest.raises(KeyError):
        longctx.load(folder)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize(
    ("file", "instead_of"),
    [
        ("yoco/checkpoint.pth", None),
        ("opt/pytorch_model.bin", "opt/model.safetensors"),
        ("adapter/adapter_model.bin", "adapter/adapter_model.safetensors"),
        ("checkpoint/model.safetensors", None),
        ("shards/rank0.safetensors", None),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(file, instead_of, zipped):
    Path(instead_of or file).unlink()
    torch.save({"weight": Touch()}, file, _use_new_zipfile_serialization=zipped)
    # Newer releases of torch take any file of that name for safetensors.
    with pytest.raises(LongctxError, match="Cannot read|could run code" if "safetensors" in file else "could run code"):
        longctx.load(Path(file).parent)
    assert not Path("ran").exists()


def test_only_resume_reads_the_resume_state(cli):
    next(Path().glob("run/checkpoints/*/resume/.metadata")).write_bytes(pickle.dumps(Touch()))
    Path("run/config.yaml").write_text(
        Path("run/config.yaml").read_text().replace("name: none", "name: planted.Logger")
    )
    for command in (["eval", "perplexity"], ["plan"], ["shard", "--world-size", 2], ["generate", "--prompt", "a"]):
        assert cli(*command, "--checkpoint", "run").status == 0
    assert cli("train", "checkpoint=run", "data.path=text.txt", "data.seq_len=8", "trainer.max_steps=1").status == 0
    assert not Path("ran").exists()


def test_a_runs_yaml_builds_no_object(cli):
    Path("run/config.yaml").write_text("seed: !!python/object/apply:os.mkdir [ran]\n")
    assert "config.yaml:1" in cli("plan", "--checkpoint", "run").error
    assert not Path("ran").exists()


def test_a_chat_template_stays_in_its_sandbox(cli):
    edit("checkpoint/longctx_tokenizer.json", ["files"], ["tokenizer.tiktoken", "chat_template.jinja"])
    for template in ("{{ cycler.__init__.__globals__.os.mkdir('ran') }}", "{{ range(10**9) | list }}", "{{ 1 / 0 }}"):
        Path("checkpoint/chat_template.jinja").write_text(template)
        assert "template failed" in cli("generate", "--checkpoint", "checkpoint", "--chat", "--prompt", "a").error
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["../text.txt", "/text.txt", ".."])
def test_no_listed_path_leaves_its_folder(cli, name):
    edit("shards/manifest.json", ["checksums"], {name: {}})
    edit("checkpoint/longctx_tokenizer.json", ["files"], [name])
    Path("opt/model.safetensors").unlink()
    Path("opt/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    for folder in ("shards", "checkpoint", "opt"):
        assert "outside its folder" in cli("generate", "--checkpoint", folder, "--prompt", "a").error
    Path("saved").mkdir()
    Path("saved/state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
    assert "outside its folder" in cli("prepare", "data.path=saved", "tokenizer=bytes").error


@pytest.mark.parametrize("header", ["checkpoint/config.json", "shards/manifest.json", "adapter/longctx_adapter.json"])
def test_sizes_meet_the_weights_before_any_memory_does(header, monkeypatch):
    monkeypatch.delattr("longctx.loading.modules.materialize")
    edit(header, ["model", "hidden_dim"], 2**40)
    with pytest.raises(LongctxError, match="do not fit its config"):
        longctx.load(Path(header).parent)


def test_a_header_beyond_the_limits(monkeypatch):
    Path("checkpoint/config.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(LongctxError, match="nested too deeply"):
        longctx.load("checkpoint")
    monkeypatch.setattr("longctx.files.text.MAX_SETTINGS_CHARS", 200)
    with pytest.raises(LongctxError, match="over 200 characters"):
        longctx.load("checkpoint")

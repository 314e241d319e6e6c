"""Each Llama-style architecture, from a Hugging Face folder, through the rest of the product."""

from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longctx
from longctx import conversion
from longctx.checkpoints.huggingface import write_hf
from longctx.cli import app
from longctx.errors import ConfigError
from longctx.loading.sources import open_checkpoint
from longctx.models.beacon.model import RatioWarning
from tests.helpers import WITH_EXTRA_PARTS, assert_close, random_ids
from tests.inference.scheduling import ask, scheduler_for
from tests.sharding.commands import run_on_ranks
from tests.tuning import QUICK, base_model, chats, curve, logits_of, write_records

ARCHITECTURES = ["qwen3", "smollm3", "gemma3", "phi3", *WITH_EXTRA_PARTS]
WITHOUT_BEACONS = {"smollm3": "smollm3.*layers_without_rope", "gemma3": "gemma3_text.*window_rope_theta"}
WITHOUT_BEACONS |= dict.fromkeys(WITH_EXTRA_PARTS, "model.beacon does not work on a model with")
GENERATE = ["generate", "--prompt", "the sea", "--max-new-tokens", "12", "--no-stop-at-eos", "--checkpoint"]


def train(name, run, *more):
    settings = ["data.path=chats.jsonl", "optim.eps=1e-5", "trainer.max_steps=2"]
    return ["train", *QUICK, *settings, "task=finetune", f"checkpoint={name}", f"run_dir={name}-{run}", *more]


def strategies(name):
    return ["fsdp"] if name in WITH_EXTRA_PARTS else ["fsdp", "tp"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder of all models and runs, and what each command on two ranks printed."""
    folder, commands = tmp_path_factory.mktemp("architectures"), {}
    with chdir(folder):
        write_records("chats.jsonl", chats())
        for name in ARCHITECTURES:
            native = open_checkpoint(base_model(name, f"{name}-native"))
            conversion.save_checkpoint(native, Path(name), force=False, write=write_hf)
            app(train(name, "single"), standalone_mode=False)
            commands |= {f"{name}-{on}": train(name, on, f"strategy={on}") for on in strategies(name)}
            if "tp" in strategies(name):
                commands[f"{name}-generate"] = [*GENERATE, name, "--world-size", "2"]
        return folder, run_on_ranks(2, commands)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_works_everywhere(name, results, cli, monkeypatch):
    import peft
    import transformers

    monkeypatch.chdir(results[0])
    model, ids = longctx.load(name), random_ids(1, 30)
    planned = cli("plan", *train(name, "plan")[1:], "--json").json
    assert planned["parameters"] == sum(parameter.numel() for parameter in model.parameters())

    assert cli(*train(name, "lora", "task=lora", "task.lora.targets=[all-linear]")).status == 0
    adapter, base = next(Path(f"{name}-lora/checkpoints").iterdir()), transformers.AutoModelForCausalLM.from_pretrained
    assert_close(
        logits_of(longctx.load(f"{name}-lora")), logits_of(peft.PeftModel.from_pretrained(base(name), adapter))
    )
    assert not logits_of(longctx.load(f"{name}-lora")).allclose(logits_of(model), atol=1e-2)

    for run in (f"{name}-{on}" for on in strategies(name)):
        for key in ("train_loss", "grad_norm"):
            assert curve(run, key) == pytest.approx(curve(f"{name}-single", key), rel=1e-4)
        assert_close(longctx.load(run).state_dict(), longctx.load(f"{name}-single").state_dict())
    if "tp" in strategies(name):
        assert results[1][f"{name}-generate"]["token_ids"] == cli(*GENERATE, name, "--json").json["token_ids"]
    else:
        for on, words in (("tp", "Tensor parallelism"), ("cp", "Context parallelism")):
            assert f"{words} does not work on" in cli(*train(name, on, f"strategy={on}", "trainer.devices=2")).error

    for bits in ("int8", "int4"):  # stored integers, through the server's scheduler
        assert cli("convert", "quantize", name, f"{name}-{bits}", f"model.quantization={bits}").status == 0
        expected = longctx.load(name, [f"model.quantization={bits}"]).generate(ids[:, :12], max_new_tokens=5)
        assert ask(scheduler_for(longctx.load(f"{name}-{bits}")), ids[0, :12].tolist()).tokens == expected[0].tolist()

    conversion.shard(name, conversion.Target(Path(f"{name}-shards"), [], force=False), 2, None)
    conversion.merge(Path(f"{name}-shards"), conversion.Target(Path(f"{name}-merged"), [], force=False))
    merged, native = (load_file(f"{name}-{form}/model.safetensors") for form in ("merged", "native"))
    torch.testing.assert_close(merged, native, atol=0, rtol=0)

    model.prefill(ids[:, :20], cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, f"{name}.cache")
    cache = longctx.load_cache(model, f"{name}.cache", capacity=30)
    decoded = torch.cat([model(token, cache=cache) for token in ids[:, 20:].split(1, 1)], 1)
    assert_close(decoded, longctx.load(name, ["model.backend=reference"])(ids)[:, 20:])

    beacons = ["model.beacon.window=8", "model.beacon.ratio=4"]
    if name in WITHOUT_BEACONS:
        with pytest.raises(ConfigError, match=WITHOUT_BEACONS[name]):
            longctx.load(name, beacons)
        return
    assert_close(longctx.load(name, ["model.beacon.window=8", "model.beacon.ratio=0"])(ids), model(ids))
    compressing = longctx.load(name, beacons)
    cache = compressing.new_cache()
    with pytest.warns(RatioWarning):
        assert_close(torch.cat([compressing(token, cache=cache) for token in ids.split(1, 1)], 1), compressing(ids))

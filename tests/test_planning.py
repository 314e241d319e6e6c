import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from longctx.display.units import parse_bytes
from longctx.planning.report import plan
from longctx.planning.work import prefill_flops, training_flops_per_token
from tests.helpers import random_ids, saved, tiny_model


def test_yoco_3b(cli, monkeypatch):
    monkeypatch.delattr("longctx.tasks.task.tokenizer_for")
    result = cli("plan", "model=yoco_3b", "--context", 1_000_000, "--json").json
    assert (result["parameters"], result["non_embedding_parameters"]) == (3_445_303_296, 2_829_133_824)
    assert (result["cache_bytes_per_token"], result["dtype"]) == (4096, "bf16")
    assert result["cache_bytes_at_context"] == 4096 * 1_000_000 + 13 * 24 * 128 * 128 * 4


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("gpt2", 124_439_808), ("gpt2_medium", 354_823_168), ("gpt2_large", 774_030_080), ("gpt2_xl", 1_557_611_200)],
)
def test_gpt2_has_its_published_sizes(preset, parameters):
    assert plan([f"model={preset}"]).parameters == parameters


@pytest.mark.parametrize(
    ("gibibytes", "change"), [(4, "model=yoco_bench"), (23, "model=yoco_base"), (55, "model=yoco_base")]
)
def test_a_run_too_large_stops_with_settings_that_fit(cli, monkeypatch, gibibytes, change):
    monkeypatch.setattr("longctx.planning.fitting.available_memory", lambda _: gibibytes * 2**30)
    error = cli("train", "model=yoco_3b").error
    assert re.search(rf"needs about 5\d\.\d GiB of memory, and {gibibytes}\.0 GiB is available", error)
    advised = re.findall(r"[\w.]+=\w+", error.splitlines()[1])
    assert advised[0].startswith(change)
    assert plan(["model=yoco_3b", *advised]).train_memory_bytes <= gibibytes * 2**30
    assert not Path("runs").exists()


@pytest.mark.parametrize("variant", ["yoco", "gpt2", "llama"])
def test_flops_agree_with_pytorchs_count(variant):
    # Wide and short, so that attention, which PyTorch counts without its causal half, is a few percent.
    model, ids = tiny_model(variant, dim=512, hidden_dim=1024, backend="reference"), random_ids(1, 20)
    with FlopCounterMode(display=False) as training:
        model.loss(ids, ids)[0].backward()
    with FlopCounterMode(display=False) as prefill:
        model.prefill(ids)
    assert training.get_total_flops() == pytest.approx(20 * training_flops_per_token(model, 20), rel=0.08)
    assert prefill.get_total_flops() == pytest.approx(prefill_flops(model, 20), rel=0.08)


def test_the_plan_follows_the_strategy():
    single, ddp, fsdp = (
        plan(["model=yoco_3b", *more])
        for more in ([], *([f"strategy={name}", "trainer.devices=8"] for name in ("ddp", "fsdp")))
    )
    assert single.bytes_sent_per_step == 0
    assert ddp.bytes_sent_per_step == 2 * 4 * single.parameters * 7 // 8
    assert fsdp.train_memory_bytes_for["optimizer"] == single.train_memory_bytes_for["optimizer"] // 8


@pytest.mark.parametrize(
    ("length", "size", "strategy"), [(2048, "80GB", "single"), (2048, "24GiB", "fsdp"), (2**20, "80GB", "cp")]
)
def test_the_smallest_layout_fits(length, size, strategy):
    overrides = ["model=yoco_3b", f"data.seq_len={length}"]
    layout = plan(overrides, device_memory=size).smallest_layout.split()
    assert layout[0].startswith(f"strategy={strategy}")
    assert plan([*overrides, *layout]).train_memory_bytes <= parse_bytes(size)


@pytest.mark.parametrize("fast_bf16", [False, True])
def test_the_planned_cache_is_the_one_that_a_cpu_allocates_however_it_trains(cli, monkeypatch, fast_bf16):
    monkeypatch.setattr("longctx.system.hardware.has_fast_bf16", lambda _: fast_bf16)
    model = tiny_model("llama")
    cache = model.new_cache(100)
    model.prefill(torch.ones(1, 1).long(), cache=cache)
    plan = cli(
        "plan", "--checkpoint", saved(model, "model"), "--context", 100, "trainer.accelerator=cpu", "--json"
    ).json
    assert (plan["dtype"], plan["cache_bytes_at_context"]) == ("bf16" if fast_bf16 else "fp32", cache.nbytes)


def test_the_plan_for_serving_follows_the_stored_dtype_the_context_and_the_requests(cli):
    model = tiny_model("llama").bfloat16()
    command = ["plan", "--checkpoint", saved(model, "model"), "--context", 1000, "trainer.accelerator=cpu", "--json"]
    one, four = (cli(*command, "--requests", count).json for count in (1, 4))
    model.prefill(random_ids(1, 1), cache=(cache := model.new_cache(1256)))  # with room for a reply
    assert one["weight_bytes"] == one["serve_memory_bytes_for"]["weights"] == sum(x.nbytes for x in model.parameters())
    assert [each["serve_memory_bytes_for"]["caches"] for each in (one, four)] == [cache.nbytes, 4 * cache.nbytes]
    assert four["serve_memory_bytes_for"]["prefix_cache"] == 0  # it shares the requests' pages


def test_only_a_model_that_can_be_compressed_has_a_plan_for_that():
    short, long = (plan(["model=llama_bench", f"compress.length={n}"]).compress_memory_bytes for n in (512, 32768))
    assert short < long
    for refused in (["model=yoco_tiny"], ["model=llama_tiny", "model.logit_softcap=30"]):
        assert plan(refused).compress_memory_bytes is None


def test_a_run_that_trained_in_bf16_is_planned_with_the_cache_that_a_cpu_keeps(cli, quick, monkeypatch):
    monkeypatch.setattr("longctx.system.hardware.has_fast_bf16", lambda _: True)
    assert cli("train", *quick, "trainer.max_steps=1", "trainer.precision=auto", "trainer.accelerator=cpu").status == 0
    assert (plan([]).dtype, plan([]).cache_dtype) == ("bf16", "fp32")


@pytest.mark.parametrize(("text", "size"), [("24Gi", 24 << 30), ("512mi", 512 << 20), ("80G", 8e10), ("2", 2 << 30)])
def test_sizes_as_people_write_them(text, size):
    assert parse_bytes(text) == size

"""That the benchmarks run and compare like with like. No time is asserted."""

from contextlib import AbstractContextManager
from pathlib import Path

import pytest
import torch

from longctx.bench import compare, workloads
from longctx.bench.limits import matmul_rate, read_rate
from longctx.bench.worker import Worker
from longctx.bench.workloads import workload
from longctx.system.hardware import DTYPES
from tests.helpers import saved, tiny_model

SMALL = [
    "model.dim=32",
    "model.n_layers=2",
    "model.vocab_size=99",
    "--length",
    24,
    "--batch-size",
    2,
    "--repeats",
    1,
    "--json",
]


class InThisProcess(AbstractContextManager):
    """A `Worker` without its process, which takes far longer to start than these sides take to run."""

    def __init__(self, job):
        self.measure = self.warm_up = workload(job)

    def __exit__(self, *_):
        pass

    def peak_bytes(self):
        return 1


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(compare, "Worker", InThisProcess)
    for rate in ("matmul_rate", "read_rate"):
        monkeypatch.setattr(compare, rate, lambda *_: 1e9)


def sides(results):
    return [(row["engine"], row["family"], row["weights"]) for row in results]


def test_training_puts_our_llama_between_yoco_and_the_peer(cli):
    results = cli("bench", "train", *SMALL).json["results"]
    assert sides(results) == [
        ("longctx", "yoco", "fp32"),
        ("longctx", "llama", "fp32"),
        ("transformers", "llama", "fp32"),
    ]
    assert results[0]["speedup"] == pytest.approx(results[0]["tokens_per_second"] / results[2]["tokens_per_second"])


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_both_sides_train_in_the_arithmetic_that_is_reported(cli, monkeypatch, dtype):
    def loss(*_):
        used.append(torch.eye(2, requires_grad=True) @ torch.eye(2))
        return used[-1].sum()

    used = []
    for engine in (workloads._Longctx, workloads._Transformers):
        monkeypatch.setattr(engine, "loss", loss)
    result = cli("bench", "train", "model=llama_bench", f"model.compute_dtype={dtype}", *SMALL).json
    assert (result["arithmetic"], {each.dtype for each in used}) == (dtype, {DTYPES[dtype]})


def test_a_hybrid_decodes_after_noise_on_both_sides(cli):
    model = saved(tiny_model("qwen3_5"), "hybrid")
    options = ["--synthetic-cache", "--length", 24, "--batch-size", 1, "--repeats", 1, "--new-tokens", 2, "--json"]
    results = cli("bench", "decode", "--checkpoint", model, *options).json["results"]
    assert [row["engine"] for row in results] == ["longctx", "transformers"]


def test_decoding_reports_each_storage_and_checks_the_tokens(cli):
    results = cli("bench", "decode", "model=llama_bench", "model.dtype=bf16", *SMALL).json["results"]
    assert sides(results) == [
        ("longctx", "llama", "bf16"),
        ("longctx", "llama", "fp32"),
        ("transformers", "llama", "fp32"),
    ]
    assert all(row["same_tokens"] for row in results)


@pytest.mark.slow
def test_prefill_runs_without_the_peer_in_a_process_of_its_own(cli, monkeypatch):
    monkeypatch.setattr(compare, "Worker", Worker)
    (result,) = cli("bench", "prefill", "--no-peer", *SMALL).json["results"]
    assert (result["length"], result["speedup"]) == (24, None)


def test_a_sparse_model_is_timed_beside_our_dense_path(cli):
    sparse = ["model=sparse_opt", "model.sparse.mlp_density=0.25", "--synthetic-cache", "--new-tokens", 3]
    found = cli("bench", "decode", *sparse, *SMALL).json
    ours, dense, peer = found["results"]
    assert (found["cache"], found["model"]) == ("synthetic", "an untrained gpt model with random routers")
    assert (ours["sparse"], dense["sparse"], peer["engine"]) == (True, None, "transformers")
    assert ours["over_dense"] == pytest.approx(ours["tokens_per_second"] / dense["tokens_per_second"])
    # In elements. Two layers and the head; in the cache, 25 tokens of 2 rows, and 2 of 8 heads in the second layer.
    attention, mlp, routers, head, cache = 4 * 32 * 32, 2 * 32 * 128, 16 * (32 + 128) + 32 * 8, 99 * 32, 2 * 25 * 2 * 32
    read = 2 * (attention + mlp / 4 + routers) + head + 1.25 * cache
    assert ours["traffic_allows"] == pytest.approx((2 * (attention + mlp + cache) + head) / read)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["train", "decode"])
def test_each_side_has_its_own_memory_and_a_share_of_the_measured_limit(cli, monkeypatch, work):
    for name, real in (("Worker", Worker), ("matmul_rate", matmul_rate), ("read_rate", read_rate)):
        monkeypatch.setattr(compare, name, real)
    results = cli("bench", work, "model=llama_bench", *SMALL).json["results"]
    assert min(min(row["peak_bytes"], row["share_of_limit"]) for row in results) > 0


@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter_is_timed_beside_peft(cli, four_bit, monkeypatch):
    jobs = []
    monkeypatch.setattr(compare, "Worker", lambda job: jobs.append(job) or InThisProcess(job))
    settings = ["model=llama_bench", "task=lora", "task.lora.rank=2", f"model.load_in_4_bit={four_bit}"]
    results = cli("bench", "train", *settings, *SMALL).json["results"]
    assert sides(results) == [("longctx", "llama", "fp32"), ("transformers", "llama", "fp32")]
    assert {(job.side.adapter is not None, job.side.config.is_quantized) for job in jobs} == {(True, four_bit)}


def test_the_methods_side_by_side(cli):
    rows = cli(
        "bench", "methods", "model.dim=32", "model.vocab_size=99", "--length", 16, "--length", 2016, "--json"
    ).json
    held = {row["method"]: row["cache_bytes"] / 4 for row in rows["results"] if row["length"] == 2016}
    assert held["dense Llama"] == 2048 * 8 * 32 == held["sparse OPT"] / 2
    assert (held["Beacon"], held["YOCO"]) == ((128 + 1152 + 63) * 8 * 32, 2048 * 32 + 4 * 32 * 8)
    assert Path(rows["plot"]).is_file()

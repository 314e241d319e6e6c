"""That the benchmarks run and compare like with like. No time is asserted."""

from pathlib import Path

import pytest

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


def test_decoding_reports_each_storage_and_checks_the_tokens(cli):
    results = cli("bench", "decode", "model=llama_bench", "model.dtype=bf16", *SMALL).json["results"]
    assert sides(results) == [
        ("longctx", "llama", "bf16"),
        ("longctx", "llama", "fp32"),
        ("transformers", "llama", "fp32"),
    ]
    assert all(row["same_tokens"] for row in results)


def test_prefill_runs_without_the_peer(cli):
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
@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter_is_timed_beside_peft(cli, four_bit):
    settings = ["model=llama_bench", "task=lora", "task.lora.rank=2", f"model.load_in_4_bit={four_bit}"]
    results = cli("bench", "train", *settings, *SMALL).json["results"]
    assert sides(results) == [("longctx", "llama", "fp32"), ("transformers", "llama", "fp32")]


def test_the_methods_side_by_side(cli):
    rows = cli(
        "bench", "methods", "model.dim=32", "model.vocab_size=99", "--length", 16, "--length", 2016, "--json"
    ).json
    held = {row["method"]: row["cache_bytes"] / 4 for row in rows["results"] if row["length"] == 2016}
    assert held["dense Llama"] == 2048 * 8 * 32 == held["sparse OPT"] / 2
    assert (held["Beacon"], held["YOCO"]) == ((128 + 1152) * 8 * 32, 2048 * 32 + 4 * 32 * 8)
    assert Path(rows["plot"]).is_file()

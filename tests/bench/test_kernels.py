"""That `bench kernels` runs and compares like with like. No time is asserted."""

import sys
from types import SimpleNamespace

import pytest
import torch

from longctx.bench import kernels as bench
from longctx.kernels.checks import Inputs
from tests.helpers import assert_close, tiny_config


def test_every_operation_is_timed_beside_another_way(cli, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS_IN_ROUND", 1e-9)
    for rate in ("matmul_rate", "read_rate"):
        monkeypatch.setattr(bench, rate, lambda *_: 1e9)
    rows = cli("bench", "kernels", "model.dim=32", "--length", 70, "--repeats", 1, "--json").json["results"]
    ours = {row["operation"]: row for row in rows if row["engine"] == "longctx"}
    assert len(ours) == 6
    assert {row["operation"] for row in rows if row["engine"] != "longctx"} == set(ours)
    for row in rows:
        assert row["over_ours"] == pytest.approx(row["milliseconds"] / ours[row["operation"]]["milliseconds"])
    # Four states of 8 x 8 in fp32 are read and written, at 1e9 bytes a second.
    assert ours["retention step"]["share_of_peak"] * ours["retention step"]["milliseconds"] == pytest.approx(2048e-6)


@torch.no_grad()
def test_the_engines_of_an_operation_compute_the_same(monkeypatch):
    def simple_gla(q, k, v, g, scale, initial_state, output_final_state):
        assert output_final_state
        return bench.recurrent_retention(q * scale, k, v, g, initial_state)

    fla = SimpleNamespace(chunk_simple_gla=simple_gla, fused_recurrent_simple_gla=simple_gla)
    monkeypatch.setitem(sys.modules, "fla.ops", SimpleNamespace(simple_gla=fla))
    config, draw = tiny_config("yoco"), Inputs(torch.device("cpu"), torch.float32)
    for case in (*bench._fixed_cases(config, draw, 2, True), *bench._cases_at(config, draw, 2, 70, True)):
        inputs = case.inputs()
        ours, *others = (engine(*inputs) for engine in case.engines.values())
        for other in others:
            assert_close(other, ours)


def test_another_family_is_refused(cli):
    assert "model=yoco_3b" in cli("bench", "kernels", "model=llama_tiny", "tokenizer=bytes").error

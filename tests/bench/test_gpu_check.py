"""The logic of `make gpu-check`, on a CPU. PyTorch stands in for the Triton kernels, so that it can run in bf16."""

import logging
import os
import socket
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from longctx.bench import kernels as bench
from longctx.bench.gpu_check.plan import Check, Plan
from longctx.bench.gpu_check.run import checks_of, main, named, run_all, run_and_report
from longctx.kernels import Row, chunked_retention
from longctx.kernels.kv import PagedKVView
from longctx.kernels.linear import dequantized_grouped_linear
from longctx.kernels.sparse import selected_attention, selected_mlp
from tests.kernels.conftest import ampere, flash_calls, pytorch_flash_calls, undecided  # noqa: F401

ROOT = Path(__file__).parents[2]
SIZES = {
    "width": 16,
    "other_widths": (8,),
    "lengths": (1, 33),
    "heads": 3,
    "huge_elements": 2304,
    "bench_lengths": (8,),
}
SMALL = Plan(torch.device("cpu"), **SIZES, train_steps=2, whole_runs=False)


@pytest.fixture
def stand_ins(monkeypatch, flash_calls, pytorch_flash_calls):  # noqa: F811
    pytest.importorskip("triton")
    from longctx.kernels.triton import paged, quantized, retention, sparse

    def in_fp32(function, like):
        def run(*arguments):
            results = function(*(x.float() for x in arguments[:-1]))
            return tuple(result.to(arguments[index].dtype) for result, index in zip(results, like, strict=True))

        return torch.autocast("cpu", enabled=False)(run)

    def attend(q, k, v, spans, heads, _):
        rows = [Row((1,) if stop > start else (), start, stop) for start, stop in spans.tolist()]
        return selected_attention(q.double(), k.double(), v.double(), rows, heads, "reference").to(q.dtype)

    def attend_to_pages(q, sequences, counts, _, selected=None):
        out = PagedKVView(sequences, counts).attend(q[None].double(), "reference")[0].to(q.dtype)
        return out if selected is None else out * selected[..., None]

    monkeypatch.setattr(paged, "paged_attention", attend_to_pages)
    monkeypatch.setattr(
        quantized, "grouped_linear", lambda x, stack, counts, _: dequantized_grouped_linear(x, stack.dequantize, counts)
    )
    monkeypatch.setattr(retention, "forward", in_fp32(chunked_retention.forward, (2, 4)))
    monkeypatch.setattr(retention, "backward", in_fp32(exact_backward, range(5)))
    monkeypatch.setattr(sparse, "selected_attention", attend)
    monkeypatch.setattr(
        sparse, "selected_mlp", lambda x, *rest: selected_mlp(x.double(), *rest[:-1], "reference").to(x)
    )
    monkeypatch.setattr("longctx.kernels.backend._launchers", lambda: None)  # a GPU has no Numba kernels
    monkeypatch.setattr(bench, "_SECONDS_IN_ROUND", 1e-9)
    for rate in ("matmul_rate", "read_rate"):
        monkeypatch.setattr(bench, rate, lambda *_: 1e9)
    return retention


def exact_backward(*inputs):
    """In fp32, the chunks' gradient of a gate of -20 is all rounding."""
    return chunked_retention.backward(*(x.double() for x in inputs))


def outcomes(output, outcome):
    return [line.split(" s  ", 1)[1] for line in output.splitlines() if line.startswith(outcome)]


def test_right_kernels_pass(stand_ins, capsys):
    status, output = run_all(checks_of(SMALL)), capsys.readouterr().out
    assert status == 0, output
    reasons = [name.split(": ")[1] for name in outcomes(output, "skipped")]
    assert reasons == [
        "only a GPU can be waited for",
        *["only a GPU has CUDA graphs"] * 2,
        "only a GPU can be waited for",
    ]
    assert "softmax" in output  # the table of times


def test_the_kernels_are_checked_first(stand_ins):
    from longctx.bench.gpu_check.kernel_checks import kernel_checks

    first = [check.name for check in kernel_checks(SMALL)]
    assert [check.name for check in checks_of(SMALL)][: len(first)] == first


def test_a_text_chooses_the_checks(stand_ins, monkeypatch, capsys):
    monkeypatch.setattr("longctx.bench.gpu_check.run.Plan", lambda _: SMALL)
    monkeypatch.setattr("longctx.bench.gpu_check.run.run_and_report", lambda checks, _: [each.name for each in checks])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert main("Paged Attention in FP32") == ["paged attention in fp32"]
    assert main("nothing of the kind") == 1
    assert "No check has 'nothing of the kind'" in capsys.readouterr().err


def test_a_kernel_that_is_wrong_in_its_last_row_fails(stand_ins, monkeypatch, capsys):
    right = stand_ins.forward

    def wrong(*inputs):
        out, state = right(*inputs)
        return out.roll(1, 0) if len(out) > 1 else out, state

    monkeypatch.setattr(stand_ins, "forward", wrong)
    wanted = ("Triton is chosen in bf16", "heads of 8 in bf16", "retention at 2,304 elements in bf16")
    wanted += ("a row of a batch of 2^31 elements and more equals itself alone in bf16",)
    assert run_all(check for check in checks_of(SMALL) if check.name in wanted) == 1
    assert tuple(name.split(":")[0] for name in outcomes(capsys.readouterr().out, "FAILED")) == wanted


def test_a_model_whose_window_is_off_by_one_fails(stand_ins, monkeypatch, capsys):
    module = import_module("longctx.kernels.attention")
    right = module._tuned
    monkeypatch.setattr(module, "_tuned", lambda *x, window, dropout: right(*x, window and window + 1, dropout))
    assert run_all(named(checks_of(SMALL), "mistral trains and decodes in fp32")) == 1
    assert "decoding is off by" in capsys.readouterr().out


def test_what_does_not_fit_is_skipped_and_a_crash_stops_nothing_else(stand_ins, capsys):
    huge = [check for check in checks_of(replace(SMALL, huge_elements=2**50)) if "elements" in check.name]
    assert run_all([Check("crash", lambda: 1 / 0), *huge]) == 1
    output = capsys.readouterr().out
    assert "ZeroDivisionError" in output
    assert "0 passed, 1 failed, 10 skipped" in output


def test_a_cache_that_is_unpacked_wrongly_in_bf16_fails(stand_ins, monkeypatch, capsys):
    module = import_module("longctx.kernels.attention")
    right = module.unpack_entries

    def wrong(entries, width, dtype):
        return right(entries, width, dtype) * (1 if dtype == torch.float32 else 2)

    monkeypatch.setattr(module, "unpack_entries", wrong)
    assert run_all(check for check in checks_of(SMALL) if check.name == "int8 cache in bf16") == 1
    assert "decoding is off by" in capsys.readouterr().out


def test_no_check_starts_once_the_time_is_up(capsys):
    assert run_all([Check("late", lambda: 1 / 0)], seconds=-1) == 0
    assert "late: the time is up" in capsys.readouterr().out


def test_the_report_has_the_machine_the_outcomes_and_the_log_and_names_nobody():
    def warn():
        logging.getLogger("longctx").warning("%s/models on %s", Path.home(), socket.gethostname())
        return ""

    assert run_and_report([Check("first", warn), Check("second", lambda: "off by 1")], SMALL.device) == 1
    report = Path("gpu-check-report.txt").read_text()
    for part in (f"torch {version('torch')}", "~/models on HOST", "second: off by 1", "1 passed, 1 failed"):
        assert part in report


def test_without_a_gpu_it_says_so_and_fails():
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "VENV=none"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "gpu-check needs a GPU" in done.stderr


@pytest.mark.slow
def test_the_real_kernels_pass_under_the_interpreter():
    script = (
        "import torch; from longctx.bench.gpu_check.plan import Plan; from longctx.bench.gpu_check.run import *;"
        "import longctx.bench.kernels as bench; bench.matmul_rate = lambda *_: 1e9;"  # minutes in fp16 on a CPU
        "import longctx.kernels.backend as backend; backend._launchers = lambda: None;"  # a GPU has no Numba kernels
        f"exit(run_all(checks_of(Plan(torch.device('cpu'), torch.float16, **{SIZES}, train_steps=2))))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)

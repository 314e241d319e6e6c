import sys
from types import SimpleNamespace

import pytest
import torch

from longctx.errors import ConfigError
from longctx.kernels import checks
from longctx.kernels.backend import choose
from tests.helpers import random_ids, tiny_model

ON_GPU = SimpleNamespace(device=torch.device("cuda", 0))
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch, logged, undecided):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    logged.set_level("INFO", "longctx")


@pytest.fixture
def gpu(monkeypatch, flash_calls):
    """A GPU with both packages, on which the Triton kernels pass their check."""
    pytest.importorskip("triton")
    monkeypatch.setattr(checks, "self_check", lambda *_, **__: "")


@pytest.mark.parametrize(
    ("operation", "backend", "dtype", "width", "chosen", "said"),
    [
        ("attention", "auto", BF16, 128, "flash", "Attention in bf16 on cuda:0: flash-attn"),
        ("attention", "triton", BF16, 128, "flash", ": flash-attn"),
        ("attention", "auto", FP32, 128, "torch", "PyTorch, because flash-attn computes in bf16 or fp16"),
        ("attention", "auto", BF16, 512, "torch", "at most 256"),
        ("attention", "reference", BF16, 128, "reference", "the reference formulas"),
        ("gated retention", "auto", FP32, 512, "triton", "Gated retention in fp32 on cuda:0: Triton"),
        ("gated retention", "flash", BF16, 128, "triton", ": Triton"),
        ("gated retention", "auto", torch.float64, 128, "torch", "not torch.float64"),
        ("selected attention", "auto", BF16, 512, "torch", "at most 256"),
    ],
)
def test_the_choice_on_a_gpu_is_logged_once(operation, backend, dtype, width, chosen, said, gpu, logged):
    assert [choose(operation, backend, ON_GPU, dtype, (width, width)) for _ in range(2)] == [chosen] * 2
    assert len({id(record) for record in logged.records}) == 1
    assert said in logged.text


def test_the_choice_on_a_cpu_is_logged(logged):
    tiny_model("yoco")(random_ids(1, 20))
    assert set(logged.messages) == {"Kernels on cpu: PyTorch, and Numba for decoding in fp32"}


def test_auto_warns_of_kernels_that_fail_and_goes_on(gpu, monkeypatch, logged):
    monkeypatch.setattr(checks, "self_check", lambda *_, **__: 1 / 0)
    assert choose("gated retention", "auto", ON_GPU, BF16, (64, 64)) == "torch"
    assert logged.records[0].levelname == "WARNING"
    assert "failed with ZeroDivisionError" in logged.text


def test_auto_never_takes_the_interpreter(gpu, monkeypatch):
    monkeypatch.setattr("longctx.kernels.backend._interpreting", lambda: True)
    assert choose("gated retention", "auto", ON_GPU, FP32, (64, 64)) == "torch"


def test_a_missing_package_is_a_reason_under_auto_and_an_error_when_forced(ampere, monkeypatch, logged):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert choose("attention", "auto", ON_GPU, BF16, (64, 64)) == "torch"
    assert "flash-attn cannot be imported" in logged.text
    with pytest.raises(ConfigError, match="the `flash` extra installs it"):
        choose("attention", "flash", ON_GPU, BF16, (64, 64))


def test_an_old_gpu_gets_pytorch(monkeypatch, logged):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert choose("gated retention", "auto", ON_GPU, torch.float16, (64, 64)) == "torch"
    assert "Ampere or newer" in logged.text


@pytest.mark.parametrize("variant", ["yoco", "llama"])
@pytest.mark.parametrize(("backend", "reason"), [("triton", "TRITON_INTERPRET=1"), ("flash", "needs an NVIDIA GPU")])
def test_a_gpu_backend_on_a_cpu_says_why_it_cannot_run(backend, reason, variant):
    with pytest.raises(ConfigError, match=f"model.backend={backend} cannot run on cpu: .*{reason}"):
        tiny_model(variant, backend=backend)(random_ids(1, 4))


def test_the_cpu_backend_on_a_gpu_says_why_it_cannot_run():
    with pytest.raises(ConfigError, match="cannot run on cuda:0"):
        choose("attention", "cpu", ON_GPU, BF16, (64, 64))

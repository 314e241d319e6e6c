"""Every kernel, compiled for GPUs that are not here. The launchers run as there, on tensors without memory."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.kernels.pages import HeadGroup, PagedKV, PageTable, Sketches
from longctx.kernels.quantized import QuantizedMatrix, QuantizedStack, entry_bytes
from longctx.kernels.sketches import sketch_bytes
from longctx.kernels.triton import paged, quantized, retention, sparse
from longctx.kernels.triton.launch import CONFIGURATIONS, Kernel
from longctx.models.registry import parse_model_config

# The most that one program may have: on an A100, on a consumer card such as an RTX 3090, and on an H100.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MODULES = retention, sparse, paged, quantized
KERNELS = {name for module in MODULES for name, value in vars(module).items() if isinstance(value, Kernel)}
WITH_PRODUCTS = {"_scan", "_mix", "_activate", "_project", "_attend", "_attend_to_pages", "_multiply"}


@pytest.fixture(autouse=True)
def _no_rotation(monkeypatch):
    """It turns autocast off, which tensors without memory do not have."""
    monkeypatch.setattr("longctx.kernels.quantized.rotate_blocks", torch.clone)


@pytest.fixture
def compiled_for(monkeypatch):
    """Make launches compile for an architecture instead of running, and collect each with its grid."""

    def start(architecture):
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: architecture,  # Triton keeps its compiled kernels by device
            get_current_stream=lambda _: 0,
        )
        launches = []

        def launcher(function, grid):
            return lambda *args, **kwargs: launches.append(
                (function.run(*args, grid=grid, warmup=True, **kwargs), grid)
            )

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
        return launches

    return start


def launch_all(dtype, choice, *, batch=3, length=262_144, width=None):
    """At `yoco_3b`'s shapes, where q alone has over 2^31 elements. The sparse kernels get its MLP and its cache."""
    config = parse_model_config(compose(parse_overrides(["model=yoco_3b"])).model)
    heads, kv_heads, width = config.n_self_heads, config.n_attn_kv_heads, width or config.self_head_dim

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, token = empty(batch, length, heads, width), empty(batch, 1, heads, width)
    log_gate, state = empty(batch, length, heads, dtype=torch.float32), empty(batch, heads, width, width).float()
    retention.forward(x, x, x, log_gate, state, choice)
    retention.backward(x, x, x, log_gate, state, x, state, choice)
    retention.forward(token, token, token, log_gate[:, :1], state, choice)

    weight, cache = empty(config.hidden_dim, config.dim), empty(batch, kv_heads, length, width).transpose(1, 2)
    sparse.selected_mlp(empty(batch, config.dim), weight, empty(len(weight)), weight.T, empty(2048).long(), choice)
    sparse.selected_attention(token, cache, cache, empty(batch, 2).int(), empty(batch, heads // 2).long(), choice)

    for bits, count, is_sparse in ((None, 1, False), (8, 1, True), (4, 64, False)):
        entries = cache.transpose(1, 2)[:1].expand(2, -1, -1, -1).contiguous()
        entries = (
            entries.new_empty(2, kv_heads, length, entry_bytes(width, bits), dtype=torch.uint8) if bits else entries
        )
        sketches = Sketches(entries, [empty(kv_heads, 1, sketch_bytes(width), dtype=torch.uint8)], 1e-3)
        kv = PagedKV(PageTable([entries]), length, HeadGroup(tuple(range(kv_heads))), sketches if is_sparse else None)
        paged.paged_attention(empty(batch * count, heads, width), [[kv]] * batch, [count] * batch, choice)
    for bits, counts in ((8, [batch]), (4, [100, 0, 3])):
        shape = (len(counts), *weight.shape)
        codes, scales = QuantizedMatrix.stored_shapes(QuantizedStack.matrix_shape(shape), bits)
        matrix = QuantizedMatrix(empty(*codes, dtype=torch.uint8), empty(*scales, dtype=torch.bfloat16), shape)
        quantized.grouped_linear(empty(sum(counts), config.dim), QuantizedStack(matrix, shape), counts, choice)


def resources(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


@pytest.mark.parametrize("choice", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, CONFIGURATIONS))])
@pytest.mark.parametrize("architecture", [80, 90])
def test_bf16_fits_the_card_without_spills_and_multiplies_on_tensor_cores(architecture, choice, compiled_for, tmp_path):
    launches = compiled_for(architecture)
    launch_all(torch.bfloat16, choice)
    assert {kernel.name for kernel, _ in launches} == KERNELS
    for kernel, grid in launches:
        used, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert (used["STACK"], used["LOCAL"]) == (0, 0), kernel.name
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], kernel.name
        assert len(grid) == 1
        assert grid[0] < 2**31

        products = set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", ptx))
        assert bool(products) == (kernel.name in WITH_PRODUCTS), kernel.name
        assert all(".f32.bf16.bf16" in product for product in products), kernel.name
        if architecture == 90 and kernel.name in ("_scan", "_mix"):
            assert all(product.startswith("wgmma") for product in products)
        assert not re.search(r"^\s*(@\S+ )?(atom|red)\.", ptx, re.MULTILINE), kernel.name
        # A 32-bit offset may be a place in a tile, but never a product, as with a stride.
        code = kernel.asm["ttir"]
        offsets = re.findall(r"tt\.addptr \S+ (%\S+) : .*, (?:i32|tensor<\S+xi32>) loc", code)
        assert not any(f"{name} = arith.muli" in code for name in offsets), kernel.name
        assert offsets or kernel.name not in ("_sum_gates", "_scan")  # the pattern still finds those that there are


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, {"width": 256}), (torch.float16, {"batch": 1, "length": 1, "width": 24})],
    ids=["fp32", "fp16"],
)
def test_the_defaults_fit_a_consumer_card_at_the_widest_heads_and_at_sizes_of_one(dtype, sizes, compiled_for):
    """Triton makes a constant of every integer that is 1, which the interpreter does not."""
    launches = compiled_for(86)
    launch_all(dtype, 0, **sizes)
    assert max(kernel.metadata.shared for kernel, _ in launches) <= SHARED_BYTES[86]


def test_the_scan_of_one_sequence_has_a_program_for_each_processor_of_an_h100(monkeypatch):
    grids = []
    monkeypatch.setattr(
        triton.JITFunction, "__getitem__", lambda function, grid: lambda *_, **__: grids.append((function, grid[0]))
    )
    launch_all(torch.bfloat16, 0, batch=1)
    assert min(programs for function, programs in grids if function is retention._scan.function) >= 132

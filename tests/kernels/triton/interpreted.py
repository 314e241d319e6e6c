"""The Triton kernels under the interpreter, on CPU tensors. It computes wrongly in bf16, so fp16 takes that path."""

import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint

from longctx.bench.gpu_check.kernel_checks import paged_attention_errors
from longctx.errors import ConfigError
from longctx.kernels import Row, checks, gated_retention
from longctx.kernels.checks import (
    Inputs,
    error,
    excess,
    retention_errors,
    selected_attention_errors,
    selected_mlp_errors,
)
from longctx.kernels.kv import PagedKVView
from longctx.kernels.linear import quantized_linear
from longctx.kernels.ops import attention_op, mlp_op, retention_op
from longctx.kernels.pages import HeadGroup, PagedKV, PageTable
from longctx.kernels.quantized import QuantizedMatrix, pack_entries
from longctx.kernels.sparse import selected_attention, selected_mlp
from longctx.kernels.triton import launch, paged, retention
from longctx.kernels.triton.launch import CONFIGURATIONS
from longctx.kernels.triton.tiles import matrices
from tests.helpers import assert_close, random_ids, tiny_model
from tests.kernels.test_compile import compile_layers, loss_and_gradients
from tests.models import test_sparse, test_yoco

pytestmark = pytest.mark.usefixtures("interpreting")

CPU = torch.device("cpu")
LENGTHS = [1, 63, 64, 65, 500]
WIDTHS = [32, 64, 128, 256]
# `make test` has every length and every width, and `make test-all` every pair.
QUICK_SIZES = [(1, 256), (63, 64), (64, 128), (65, 256), (500, 32)]
SIZES = [
    pytest.param(n, width, marks=() if (n, width) in QUICK_SIZES else pytest.mark.slow)
    for n in LENGTHS
    for width in WIDTHS
]


def slow(*cases):
    """Mark cases that launch only kernels which a quick case launches too."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(("length", "width"), SIZES)
def test_retention_at_every_length_and_width(length, width):
    draw = Inputs(CPU, torch.float32)
    assert not excess(retention_errors(draw, draw.retention(1, length, 1, (width, width))), draw.dtype)


@pytest.mark.parametrize("choice", range(CONFIGURATIONS))
@pytest.mark.parametrize(("length", "rows", "widths"), [(1, 2, (24, 40)), (65, 2, (24, 40)), (70, 1, (136, 72))])
def test_retention_on_strided_inputs_in_every_configuration(length, rows, widths, choice):
    draw = Inputs(CPU, torch.float32, strided=True)
    assert not excess(retention_errors(draw, draw.retention(rows, length, rows, widths), choice), draw.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length", [1, 256])
@pytest.mark.parametrize("log_gate", [0.0, -20.0])
def test_retention_with_gates_wide_open_or_nearly_shut(log_gate, length, dtype):
    draw = Inputs(CPU, dtype)
    inputs = draw.retention(1, length, 1, (32, 32))
    inputs[3].fill_(log_gate)
    errors = retention_errors(draw, inputs)
    if dtype == torch.float16 and log_gate:  # these are 1e-9, below the least fp16, so they are rightly about zero
        assert errors.pop("grad_log_gate") <= 1
        assert errors.pop("grad_state") <= 1
    assert not excess(errors, dtype)


def test_a_closed_gate_starts_a_document_and_costs_its_neighbours_no_digits():
    draw = Inputs(CPU, torch.float32)
    inputs = draw.retention(1, 200, 1, (32, 32))
    inputs[3][:, [5, 63, 64, 70, *range(128, 170)]] = -torch.inf
    assert max(retention_errors(draw, inputs).values()) < 2e-6  # fp32 sums of the gates would be off by 1e-4
    out, _ = retention_op(*inputs, True, 0)
    inputs[1][:, :70] *= 1e6
    assert retention_op(*inputs, True, 0)[0][:, 70:].equal(out[:, 70:])


def test_a_nan_in_a_gate_is_not_hidden():
    inputs = Inputs(CPU, torch.float32).retention(1, 9, 1, (16, 16))
    inputs[3][:, 4] = torch.nan
    assert retention_op(*inputs, True, 0)[1].isnan().all()


def test_offsets_past_two_to_the_31():
    """Only the pages that are touched take memory."""
    draw, memory = Inputs(CPU, torch.float16), torch.empty(2**31 + 2**21, dtype=torch.float16)
    q, *others = draw.retention(3, 3, 3, (16, 16))
    expected, _ = retention_op(q, *others, True, 0)
    for axis in range(3):
        strides = [2**30 if each == axis else stride for each, stride in enumerate(q.stride())]
        assert retention_op(memory.as_strided(q.shape, strides).copy_(q), *others, True, 0)[0].equal(expected)


@pytest.mark.parametrize(("count", "width"), SIZES)
def test_the_mlp_at_every_count_and_width(count, width):
    draw = Inputs(CPU, torch.float32)
    assert not excess(selected_mlp_errors(draw.mlp(3, width, 520, count)), draw.dtype)


@pytest.mark.parametrize("choice", range(CONFIGURATIONS))
@pytest.mark.parametrize(
    ("batch", "dtype", "storage"),
    [(1, torch.float32, torch.bfloat16), (17, torch.float16, torch.float16), (70, torch.float16, torch.float32)],
)
def test_the_mlp_on_strided_inputs_of_mixed_dtypes_in_every_configuration(batch, dtype, storage, choice):
    *inputs, neurons = Inputs(CPU, dtype, strided=True).mlp(batch, 136, 90, 80, storage)
    neurons[::6] = -1
    assert not excess(selected_mlp_errors([*inputs, neurons[::2]], choice), dtype)


@pytest.mark.parametrize(("length", "width"), SIZES)
def test_selected_attention_at_every_length_and_width(length, width):
    draw = Inputs(CPU, torch.float32)
    assert not excess(selected_attention_errors(draw.decoding(1, length, 4, 2, width, 2)), draw.dtype)


@pytest.mark.parametrize("choice", range(CONFIGURATIONS))
@pytest.mark.parametrize(("kv_heads", "dtype"), [(6, torch.float32), (2, torch.float16)])
def test_selected_attention_on_strided_unequal_rows_in_every_configuration(kv_heads, dtype, choice):
    """Three splits, of which the second row fills one and the third none."""
    q, k, v, _ = Inputs(CPU, dtype, strided=True).decoding(3, 600, 6, kv_heads, 40, 1)
    rows, heads = [Row((1,), 7, 590), Row((1,), 4, 5), Row((), 0, 0)], torch.tensor([[4, -1, 2], [0, 5, 3]]).T
    assert not excess(selected_attention_errors([8 * q, k, v, heads], rows, choice), dtype)


def test_what_is_not_selected_is_not_read(launches):
    draw = Inputs(CPU, torch.float32)
    x, into, bias, back, _ = draw.mlp(2, 32, 10, 1)
    into[1::2] = bias[1::2] = back[:, 1::2] = torch.nan
    assert selected_mlp(x, into, bias, back, torch.tensor([0, -1, 4]), "triton").isfinite().all()
    assert launches[-1][0] == "_project"
    q, k, v, _ = draw.decoding(1, 9, 4, 4, 16, 1)
    k[:, :, [0, 2]] = v[:, :, [0, 2]] = k[:, [0, 8]] = v[:, [0, 8]] = torch.nan
    assert selected_attention(q, k, v, [Row((1,), 1, 8)], torch.tensor([[1, 3]]), "triton").isfinite().all()
    assert launches[-1][0] == "_merge"


def test_an_empty_selection_gives_zeros():
    draw = Inputs(CPU, torch.float32)
    assert not selected_mlp(*draw.mlp(2, 32, 10, 0), "triton").any()
    q, k, v, heads = draw.decoding(2, 9, 4, 4, 16, 0)
    assert not selected_attention(q, k, v, None, heads, "triton").any()


def test_a_sparse_step_that_needs_gradients_gets_them():
    x, *others = Inputs(CPU, torch.float32).mlp(2, 32, 10, 4)
    assert selected_mlp(x.requires_grad_(), *others, "triton").requires_grad


def test_the_operators_declare_what_they_do():
    draw, parts = Inputs(CPU, torch.float32, strided=True), ("test_schema", "test_faketensor")
    q, k, v, heads = draw.decoding(1, 9, 2, 2, 16, 1)
    torch.library.opcheck(attention_op, (q, k, v, torch.tensor([[0, 9]]).int(), heads, 0), test_utils=parts)
    torch.library.opcheck(mlp_op, (*draw.mlp(2, 32, 10, 4), 0), test_utils=parts)
    torch.library.opcheck(retention_op, (*draw.retention(1, 3, 2, (16, 8)), True, 0), test_utils=parts)


@pytest.mark.parametrize("case", ["both", *slow("mlp_only", "attn_only")])
def test_sparse_opt_matches_the_authors_code(case, cli, launches, monkeypatch):
    def watched(q, sequences, counts, choice, selected=None):
        selections.append(selected is not None)
        return attend(q, sequences, counts, choice, selected)

    attend, selections = paged.paged_attention, []
    monkeypatch.setattr(paged, "paged_attention", watched)
    test_sparse.test_the_authors_selections_and_logits(cli, case, "triton")
    used = {name for name, _ in launches if launches.count((name, 0)) > 1}  # the check at first use launches each once
    assert ("_activate" in used, any(selections)) == (case != "attn_only", case != "mlp_only")


@pytest.mark.parametrize("case", [test_yoco.CASES[0], *slow(*test_yoco.CASES[1:])])
def test_yoco_matches_the_authors_code(case, launches):
    test_yoco.test_matches_the_authors_code(case, "triton")
    # The check at first use launches a dozen kernels, and decoding alone launches more steps than that.
    assert (launches.count(("_step", 0)) > 30) == (case != "sliding_window")


def test_a_layer_compiles_whole_around_the_kernels_and_their_first_check(undecided, launches):
    ids, model = random_ids(1, 20), tiny_model("yoco", n_layers=2, backend="triton")
    compile_layers(model)
    assert_close(loss_and_gradients(model, ids), loss_and_gradients(tiny_model("yoco", n_layers=2), ids))
    assert launches.count(("_mix", 0)) == 2 * 4


def test_the_first_check_runs_once_and_disturbs_nothing(undecided, launches, logged):
    logged.set_level("INFO", "longctx")
    inputs = [x.requires_grad_() for x in Inputs(CPU, torch.float32).retention(1, 9, 1, (16, 16))]
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = checkpoint(gated_retention, *inputs, "triton", use_reentrant=False)
    out.sum().backward()
    assert torch.get_rng_state().equal(random_state)
    assert launches.count(("_step", 0)) == 1
    assert set(logged.messages) == {"Gated retention in fp32 on cpu: Triton"}


def test_a_wrong_kernel_gives_a_warning_and_the_right_result(undecided, monkeypatch, launches, logged):
    right = retention.backward
    monkeypatch.setattr(retention, "backward", lambda *x: (*right(*x)[:4], 1.001 * right(*x)[4]))
    inputs = Inputs(CPU, torch.float32).retention(1, 9, 1, (16, 16))
    with torch.inference_mode():
        gated_retention(*inputs, "triton")
    assert "differ" not in logged.text  # inference needs no gradient
    gated_retention(*inputs, "triton")
    assert "PyTorch, because the Triton kernels differ from the reference (grad_state is off by 1.0e-03)" in logged.text
    launches.clear()
    assert error(gated_retention(*inputs, "triton")[0], gated_retention(*inputs, "reference")[0]) < 1e-6
    assert not launches


def test_a_forced_kernel_that_fails_says_why(undecided, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(retention, "forward", fail)
    with pytest.raises(ConfigError, match=r"cannot run gated retention: .* Failed to find C compiler"):
        tiny_model("yoco", backend="triton")(random_ids(1, 4))


def test_bf16_is_refused():
    with pytest.raises(ConfigError, match="interpreter computes wrongly in bf16"):
        tiny_model("yoco", backend="triton", compute_dtype="bf16")(random_ids(1, 4))


@pytest.mark.parametrize(
    ("variant", "settings", "tuned"),
    [
        ("yoco", {"n_layers": 2}, {"_step"}),
        ("opt", {"sparse": {"trained": True, "attn_topk": 0.5, "mlp_density": 0.25}}, {"_attend", "_project"}),
    ],
)
def test_the_setting_reaches_the_kernels(variant, settings, tuned, undecided, monkeypatch, launches):
    monkeypatch.setattr(checks, "self_check", lambda *_, **__: "")
    tiny_model(variant, backend="triton", autotune=True, **settings).generate(random_ids(1, 1), max_new_tokens=2)
    assert {(name, None) for name in tuned} <= set(launches)


def test_autotuning_checks_every_configuration_and_keeps_the_fastest(undecided, monkeypatch, launches):
    inputs, times = Inputs(CPU, torch.float32).retention(1, 1, 1, (16, 16)), [3.0, 1.0, 2.0]
    retention._step._fastest.clear()
    monkeypatch.setattr(launch, "_time", lambda run: (run(), times.pop(0))[1])
    for _ in range(2):
        assert_close(gated_retention(*inputs, "triton", autotune=True), gated_retention(*inputs))
    assert [choice for name, choice in launches if name == "_step"] == [0, 1, 2, None, None]
    assert list(retention._step._fastest.values()) == [1]


def test_a_configuration_that_does_not_fit_the_card_gives_way_to_the_default():
    def function(_, SIZE, **options):
        tried.append(SIZE)
        if SIZE > 1:
            raise triton.OutOfResources(SIZE, 1, "shared memory")

    tried, x = [], matrices(torch.empty(1))
    launch.stored({"SIZE": 1}, {"SIZE": 2}, {"SIZE": 3})({(1,): function}).launch(2, 1, x)
    assert tried == [3, 1]
    with pytest.raises(triton.OutOfResources):
        launch.stored({"SIZE": 2}, {"SIZE": 1}, {"SIZE": 1})({(1,): function}).launch(0, 1, x)


def test_chunk_states_in_bf16_cost_the_gradients_no_more_than_one_rounding(monkeypatch):
    """Only the copies are rounded, and not the state that is carried, so the error does not grow with the length."""
    exact_scan = retention._run_scan

    def rounding_scan(*arguments, **options):
        states, last = exact_scan(*arguments, **options)
        return states.bfloat16().float(), last

    monkeypatch.setattr(retention, "_run_scan", rounding_scan)
    draw = Inputs(CPU, torch.float32)
    inputs = draw.retention(1, 1024, 1, (16, 16))
    inputs[3] /= 50  # the state lasts for the whole sequence
    errors = retention_errors(draw, inputs)
    assert 1e-5 < errors["grad_log_gate"] <= max(errors.values()) < 2**-8


def test_inference_does_not_check_the_backward_kernels(undecided, monkeypatch):
    monkeypatch.setattr(retention, "backward", lambda *_: 1 / 0)
    inputs = Inputs(CPU, torch.float32).retention(1, 3, 1, (16, 16))
    with torch.no_grad():
        gated_retention(*inputs, backend="triton")
    with pytest.raises(ConfigError, match="ZeroDivisionError"):
        gated_retention(*inputs, backend="triton")


@pytest.mark.parametrize(("bits", "width"), [(None, 24), (8, 80), (4, 136)])  # the last has smaller tiles in fp32
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_paged_attention(bits, width, dtype):
    groups = [HeadGroup((0, 2)), HeadGroup((1,), 70, 3)]
    errors = paged_attention_errors(Inputs(CPU, dtype), [600, 1, 150], [1, 1, 30], groups, width, bits)
    assert not excess(errors, dtype)


@pytest.mark.parametrize("bits", [None, 4])
def test_paged_attention_of_selected_heads(bits):
    groups, draw = [HeadGroup((0, 2)), HeadGroup((1,), 70, 3)], Inputs(CPU, torch.float32)
    assert not excess(paged_attention_errors(draw, [600, 1, 150], [1, 1, 1], groups, 24, bits, selected=2), draw.dtype)


@pytest.mark.parametrize("bits", [None, 8])
@torch.no_grad()
def test_selected_heads_read_their_pages_in_place_in_one_launch(bits, undecided, launches, monkeypatch):
    draw = Inputs(CPU, torch.float32)
    stored = [pack_entries(x, bits) if bits else x for x in (draw.normal(2, 4, n, 32) for n in (70, 9))]
    view = PagedKVView([[PagedKV(PageTable([x]), x.shape[2], HeadGroup((0, 1, 2, 3)))] for x in stored], [1, 1])
    q, heads = draw.normal(2, 1, 4, 32), torch.tensor([[3, 0], [1, -1]])
    expected = view.attend_heads(q, heads, "reference", autotune=False)
    monkeypatch.setattr(checks, "self_check", lambda *_, **__: "")
    monkeypatch.delattr(PagedKV, "gather")
    assert_close(view.attend_heads(q, heads, "triton", autotune=False), expected)
    assert launches == [("_attend_to_pages", 0)]


def test_the_first_check_finds_paged_attention_that_is_wrong_in_one_storage(monkeypatch):
    def wrong_in_floats(q, sequences, *others):
        return right(q, sequences, *others) * (1.01 if sequences[0][0].table.slabs[0].is_floating_point() else 1)

    right = paged.paged_attention
    monkeypatch.setattr(paged, "paged_attention", wrong_in_floats)
    found = checks.self_check("paged attention", CPU, torch.float32, (32, 32), every_choice=False, backward=False)
    assert found == "out from floats is off by 1.0e-02"


@pytest.mark.parametrize(("bits", "width"), [(8, 64), *slow((None, 24), (4, 136))])
def test_sparse_paged_attention(bits, width):
    """The first sequence's queries differ in their sketched pages, and the second has none."""
    draw = Inputs(CPU, torch.float32)
    assert not excess(paged_attention_errors(draw, [4098, 9], [4, 1], [HeadGroup((0,))], width, bits, 5e-4), draw.dtype)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("counts", [[1], [70], [5, 0, 67]])
def test_quantized_linear(bits, counts):
    for choice, dtype in enumerate([torch.float32, torch.float16, torch.float32]):
        assert not excess(checks.quantized_linear_errors(Inputs(CPU, dtype), counts, 45, 70, bits, choice), dtype)


@torch.no_grad()
def test_an_input_of_another_width_never_reaches_the_quantized_kernel():
    with pytest.raises(ValueError, match="do not fit weights"):
        quantized_linear(torch.randn(2, 96), QuantizedMatrix.of(torch.randn(8, 64), 8), backend="triton")


@torch.no_grad()
def test_a_quantized_model_with_experts_reads_its_weights_and_its_cache_in_place(launches, monkeypatch):
    settings, ids = {"quantization": "int4", "cache_dtype": "int8"}, random_ids(2, 5)
    model, expected = (
        tiny_model("qwen3_5", backend="triton", **settings),
        tiny_model("qwen3_5", backend="reference", **settings),
    )
    monkeypatch.setattr("longctx.kernels.backend._launchers", lambda: None)  # a GPU has no Numba kernels
    logits = expected.prefill(ids)
    model.prefill(ids[:, :1])  # the checks at first use widen their own inputs
    monkeypatch.delattr(QuantizedMatrix, "dequantize")
    monkeypatch.delattr(PagedKV, "gather")
    assert error(model.prefill(ids), logits) < 2e-3  # an entry that lies on a tie may round either way

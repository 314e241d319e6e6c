"""Every kernel against its reference in float64."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import get_args

import torch
from torch import Tensor

from longctx.bench.gpu_check.plan import Check, Plan, Skipped
from longctx.display.units import format_bytes
from longctx.kernels import Row, attention, checks, gated_retention
from longctx.kernels.attention import pytorch_attention
from longctx.kernels.backend import choose
from longctx.kernels.checks import Errors, Inputs, error, excess
from longctx.kernels.kv import PagedKVView
from longctx.kernels.operations import Operation
from longctx.kernels.ops import attention_op, mlp_op, retention_op
from longctx.kernels.pages import HeadGroup, PagedKV, PageTable, page_start
from longctx.kernels.quantized import pack_entries
from longctx.kernels.reference import as_mask, recurrent_retention
from longctx.kernels.sketches import FIRST_SPARSE, sketched_pages
from longctx.kernels.sparse import selected_attention, selected_mlp
from longctx.kernels.sparse_attention import sketch_pages
from longctx.kernels.transfer import int32_like
from longctx.kernels.triton import paged, retention
from longctx.kernels.triton.launch import CONFIGURATIONS
from longctx.system.hardware import DTYPE_NAMES, available_memory

Cases = Iterable[tuple[str, Errors]]
_OPERATIONS: tuple[Operation, ...] = tuple(each for each in get_args(Operation) if each != "attention")


def kernel_checks(plan: Plan) -> Iterator[Check]:
    def check(name: str, dtype: torch.dtype, cases: Callable[[Inputs], Cases], strided: bool = False) -> Check:
        def run() -> str:
            found = cases(Inputs(plan.device, dtype, strided=strided))
            return "; ".join(f"{case}: {wrong}" for case, errors in found if (wrong := excess(errors, dtype)))

        return Check(f"{name} in {DTYPE_NAMES[dtype]}", run)

    width, odd = plan.width, [length for length in plan.lengths if length > 1 and length % 16]
    for dtype in plan.dtypes:
        yield Check(f"Triton is chosen in {DTYPE_NAMES[dtype]}", partial(_not_chosen, plan, dtype))
        yield check(f"heads of {width}", dtype, partial(_triton, width, plan.lengths, 0))
        for other in plan.other_widths:
            yield check(f"heads of {other}", dtype, partial(_triton, other, odd[-1:], 0))
        yield check("paged attention", dtype, partial(_paged, width, max(plan.lengths)))
        yield check("quantized weights and experts", dtype, partial(_quantized, width, max(plan.lengths)))
        yield check("log-gates of 0, -20 and -inf", dtype, partial(_gates, width, odd[-1]))
        yield check("SDPA", dtype, partial(_attention, width, 1 + max(plan.lengths), "sdpa"))
        for name, cases in _HUGE.items():
            if dtype == plan.half or name != "retention's gradients":  # in fp32 they would need 80 GiB
                yield check(f"{name} at {plan.huge_elements:,} elements", dtype, partial(cases, plan))
    for choice in range(1, CONFIGURATIONS):
        yield check(f"configuration {choice}", plan.half, partial(_triton, width, odd[-1:], choice))
    yield check("a row of a batch of 2^31 elements and more equals itself alone", plan.half, partial(_huge_row, plan))
    yield check("strided inputs", plan.half, partial(_triton, width, odd[-1:], 0), strided=True)
    yield check("flash-attn", plan.half, partial(_attention, width, 1 + max(plan.lengths), "flash"))
    yield Check("launches do not wait for the GPU", partial(_waits, plan))


def _not_chosen(plan: Plan, dtype: torch.dtype) -> str:
    """A kernel that fails its check at first use gives way to PyTorch, and the models below would still pass."""
    x, widths = torch.empty(0, device=plan.device), (plan.width, plan.width)
    failed = [operation for operation in _OPERATIONS if choose(operation, "triton", x, dtype, widths) != "triton"]
    return ", ".join(f"{operation} fell back to PyTorch" for operation in failed)


def paged_attention_errors(
    draw: Inputs,
    lengths: Sequence[int],
    counts: Sequence[int],
    groups: Sequence[HeadGroup],
    width: int,
    bits: int | None = None,
    threshold: float | None = None,
    selected: int | None = None,
) -> Errors:
    """The last `counts` tokens of sequences of these `lengths` attend, with three query heads for each KV head.

    Each token uses all its heads, or a random `selected` of them.
    """

    def pages_of(length: int, count: int, group: HeadGroup) -> PagedKV:
        entries = draw.normal(2, len(group.heads), length, width).contiguous()
        entries = pack_entries(entries, bits) if bits else entries
        start = page_start(max(length - count + 1 - (group.window or length), 0))
        table = PageTable(
            [entries[:, :, start:].clone()], start, entries[:, :, : group.sinks].clone() if start else None
        )
        pages = range(sketched_pages(length - 1) if threshold is not None and group.window is None else 0)
        return PagedKV(
            table, length, group, sketch_pages(table, width, pages, threshold or 0, "reference") if pages else None
        )

    sequences = [[pages_of(*sizes, group) for group in groups] for sizes in zip(lengths, counts, strict=True)]
    q = draw.normal(sum(counts), 3 * sum(len(group.heads) for group in groups), width, scale=2)
    expected = PagedKVView(sequences, counts).attend(q[None].double(), "reference")[0]
    mask = as_mask(draw.some_of(q.shape[1], len(q), selected), q.shape[1]) if selected else None
    actual = paged.paged_attention(q, sequences, counts, 0, mask)
    return {"out": error(actual, expected if mask is None else expected * mask[..., None])}


def _paged(width: int, length: int, draw: Inputs) -> Cases:
    groups = [HeadGroup((0, 2)), HeadGroup((1,), 70, 3)]
    for bits, count in product((None, 8, 4), (1, length)):
        errors = paged_attention_errors(draw, [3 * length, 1], [count, 1], groups, width, bits)
        yield f"{count} queries, bits={bits}", errors
    yield "selected heads", paged_attention_errors(draw, [3 * length, 1], [1, 1], groups, width, 8, selected=2)
    if draw.dtype == torch.float32:  # in half precision, the reference chooses other keys near the threshold
        yield "sparse", paged_attention_errors(draw, [FIRST_SPARSE + 1], [2], [HeadGroup((0,))], width, 8, 5e-4)


def _quantized(width: int, length: int, draw: Inputs) -> Cases:
    for bits, counts in product((8, 4), ([1], [length], [3, 0, length])):
        yield f"{counts} tokens", checks.quantized_linear_errors(draw, counts, width + 5, 2 * width + 6, bits)


def _triton(width: int, lengths: Iterable[int], choice: int, draw: Inputs) -> Cases:
    yield "step", checks.forward_errors(draw.retention(2, 1, 2, (width, width)), choice)
    for length in lengths:
        yield (
            f"retention of {length}",
            checks.retention_errors(draw, draw.retention(2, length, 2, (width, width)), choice),
        )
        yield f"{length} neurons", checks.selected_mlp_errors(draw.mlp(3, 2 * width, 2 * length, length), choice)
        rows = [Row((1,), 0, length), Row((1,), length // 3, length), Row((), 0, 0)]
        yield f"{length} keys", checks.selected_attention_errors(draw.decoding(3, length, 6, 2, width, 2), rows, choice)


def _gates(width: int, length: int, draw: Inputs) -> Cases:
    for log_gate, tokens in ((0.0, slice(None)), (-20.0, slice(None)), (-torch.inf, slice(3, None, 61))):
        inputs = draw.retention(2, length, 2, (width, width))
        inputs[3][:, tokens] = log_gate
        errors = checks.retention_errors(draw, inputs)
        if draw.dtype == torch.float16 and log_gate == -20:  # these are 1e-9, which fp16 products cannot hold
            del errors["grad_log_gate"], errors["grad_state"]
        yield f"log-gate {log_gate}", errors


def _attention(width: int, length: int, package: str, draw: Inputs) -> Cases:
    if package == "flash" and find_spec("flash_attn") is None:
        raise Skipped("flash-attn is not installed")
    third = length // 3
    layouts: dict[str, tuple[int, list[Row] | None]] = {
        "whole": (length, None),
        "after a cache": (third, None),
        "one token": (1, [Row((1,), 0, length), Row((1,), 2, third)]),
        "unequal caches": (5, [Row((5,), 0, length), Row((5,), 2, third)]),
        "packed and padded": (third, [Row((5, third - 5), 1, length), Row((third - 1,), 0, third)]),
    }
    attend = partial(attention, backend="flash") if package == "flash" else pytorch_attention
    for (name, (queries, rows)), window in product(layouts.items(), (None, 17)):
        yield (
            f"{name}, window {window}",
            checks.attention_errors(draw, (2, queries, 6, width), length, 2, rows, window, attend),
        )


def _require(draw: Inputs, elements: float) -> None:
    needed, available = elements * draw.dtype.itemsize, available_memory(draw.device)
    if needed > available:
        raise Skipped(f"it needs {format_bytes(needed)}, and {format_bytes(available)} is available")


def _huge_retention(backward: bool, plan: Plan, draw: Inputs) -> Cases:
    """The last row ends in a document of its own, so the reference needs only those tokens."""
    _require(draw, (9.5 if backward else 4.5) * plan.huge_elements)
    heads, width = plan.heads, plan.width
    length = plan.huge_elements // (3 * heads * width)
    memory = draw.normal(3, length + 3, heads, width, scale=width**-0.25)
    q, k, v, grad_out = (memory[:, shift : shift + length] for shift in range(4))  # four tensors in the room of one
    log_gate = draw.normal(3, length, heads, scale=0.02, dtype=torch.float32).abs_().neg_()
    tail = slice(-1, None), slice(-min(300, length // 2), None)
    log_gate[-1, tail[1].start] = -torch.inf
    state = draw.normal(3, heads, width, width, dtype=torch.float32)

    small = [x.double().requires_grad_() for x in (q[tail], k[tail], v[tail], log_gate[tail], state[-1:])]
    out, last = recurrent_retention(*small)
    if backward:
        found = retention.backward(q, k, v, log_gate, state, grad_out, state, 0)
        expected = torch.autograd.grad((out, last), small, (grad_out[tail].double(), state[-1:].double()))
        pairs = zip(("grad_q", "grad_k", "grad_v", "grad_log_gate"), found, expected, strict=False)
        yield "the last tokens", {name: error(own[tail], right) for name, own, right in pairs}
    else:
        own_out, own_last = retention_op(q, k, v, log_gate, state, True, 0)
        yield "the last tokens", {"out": error(own_out[tail], out), "state": error(own_last[-1:], last)}


def _huge_row(plan: Plan, draw: Inputs) -> Cases:
    """A whole row against that row alone, with a third more heads: in the full plan, 3 x 262,144 x 32 x 128."""
    heads, length = plan.heads * 4 // 3, plan.huge_elements // (3 * plan.heads * plan.width)
    _require(draw, 4.5 * length * 3 * heads * plan.width)
    memory = draw.normal(3, length + 2, heads, plan.width, scale=plan.width**-0.25)
    log_gate = draw.normal(3, length, heads, scale=0.02, dtype=torch.float32).abs_().neg_()
    q, k, v = (memory[:, shift : shift + length] for shift in range(3))
    state = log_gate.new_zeros(3, heads, plan.width, plan.width)
    together, alone = (
        retention_op(*(x[first:] for x in (q, k, v, log_gate, state)), True, 0)[0][-1] for first in (0, 2)
    )
    yield "the last row", {"out": max(map(error, together.split(4096), alone.split(4096)))}


def _huge_step(plan: Plan, draw: Inputs) -> Cases:
    """Rows times heads are past 65,535 too, where a grid's second axis would end."""
    _require(draw, 9 * plan.huge_elements / draw.dtype.itemsize)
    inputs = draw.retention(plan.huge_elements // (plan.heads * plan.width**2), 1, plan.heads, (plan.width,) * 2)
    found, expected = retention_op(*inputs, True, 0), recurrent_retention(*(x[-1:].double() for x in inputs))
    yield "the last row", {"out": error(found[0][-1:], expected[0]), "state": error(found[1][-1:], expected[1])}


def _huge_mlp(plan: Plan, draw: Inputs) -> Cases:
    _require(draw, 1.1 * plan.huge_elements)
    width = plan.heads * plan.width
    size = plan.huge_elements // width
    x, weight, bias = draw.normal(3, width), draw.normal(size, width, scale=width**-0.5), draw.normal(size)
    last = torch.arange(size - min(size, 500), size, device=draw.device)
    expected = selected_mlp(x.double(), weight[last], bias[last], weight[last].T, None, "reference")
    yield "the last neurons", {"out": error(mlp_op(x, weight, bias, weight.T, last, 0), expected)}


def _huge_cache(plan: Plan, draw: Inputs) -> Cases:
    _require(draw, 1.5 * plan.huge_elements)
    heads, keys = plan.heads, plan.huge_elements // (3 * plan.heads * plan.width)
    q, memory = draw.normal(3, 1, heads, plan.width), draw.normal(3, heads, keys + 1, plan.width).transpose(1, 2)
    k, v, listed = memory[:, :-1], memory[:, 1:], torch.full((3, 1), heads - 1, device=draw.device)
    found = attention_op(q, k, v, int32_like(q, [(0, keys)] * 3), listed, 0)
    q, k, v = (x[-1:, :, -1:].double() for x in (q, k, v))
    expected = attention(q, k, v, backend="reference")
    yield "the last head", {"out": error(found[-1:, :, -1:], expected)}


_HUGE: dict[str, Callable[[Plan, Inputs], Cases]] = {
    "retention": partial(_huge_retention, False),
    "retention's gradients": partial(_huge_retention, True),
    "the step": _huge_step,
    "selected neurons": _huge_mlp,
    "selected heads": _huge_cache,
}


def _waits(plan: Plan) -> str:
    draw, width = Inputs(plan.device, plan.half), plan.width
    chunked, step = (draw.retention(2, length, 2, (width, width)) for length in (64, 1))
    x, into, bias, back, neurons = draw.mlp(3, width, 320, 272)
    q, k, v, heads = draw.decoding(2, 272, 4, 2, width, 2)
    retain: Callable[..., tuple[Tensor, Tensor]] = partial(gated_retention, backend="triton")

    def launch_all() -> None:
        draw.with_gradients(retain, *chunked)
        retain(*step)
        selected_mlp(x, into, bias, back, neurons, "triton")
        selected_attention(q, k, v, [Row((1,), 0, 272), Row((1,), 3, 40)], heads, "triton")

    launch_all()  # the checks at first use do wait
    if plan.device.type != "cuda":
        raise Skipped("only a GPU can be waited for")
    torch.cuda.set_sync_debug_mode("error")
    try:
        launch_all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return ""

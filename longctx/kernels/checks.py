"""The GPU kernels against their references in float64, on random inputs.

Each comparison gives the error of every result by name: the norm of the difference, as a share of the reference's.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from longctx.kernels.operations import Operation
from longctx.kernels.ops import attention_op, mlp_op, retention_op
from longctx.kernels.pages import HeadGroup, PagedKV, PageTable
from longctx.kernels.quantized import QuantizedMatrix, QuantizedStack, pack_entries, unpack_entries
from longctx.kernels.reference import mask_heads, recurrent_retention, reference_attention, reference_selected_mlp
from longctx.kernels.rows import Row, step_spans
from longctx.kernels.transfer import int32_like

Errors = dict[str, float]

# Several times what a few roundings to the dtype add up to. For fp32 they are those of sums on tensor cores, which
# truncate; plain TF32 products would be off by 5e-4 and fail.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# Paged attention is compiled once for each.
_STORAGES = {"floats": None, "int8": 8, "int4": 4}


class Inputs:
    """Random tensors from a generator of their own, so that a check leaves a run's random numbers alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, strided: bool = False, seed: int = 0) -> None:
        self.device, self.dtype, self.strided = device, dtype, strided
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """If `strided`, its axes are stored in reverse order, with a NaN between any two elements."""
        x = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        x.normal_(std=scale, generator=self._generator)
        if not self.strided:
            return x
        return x.new_full((*shape[::-1], 2), torch.nan)[..., 1].permute(*reversed(range(x.ndim))).copy_(x)

    def retention(self, batch: int, length: int, heads: int, widths: Sequence[int]) -> list[Tensor]:
        """q, k, v, the log-gates and the state. The gates let a state last for a few chunks."""
        key_width, width = widths
        q, k = (self.normal(batch, length, heads, key_width, scale=key_width**-0.25) for _ in range(2))
        log_gate = self.normal(batch, length, heads, scale=0.02, dtype=torch.float32).abs_().neg_()
        state = self.normal(batch, heads, key_width, width, dtype=torch.float32)
        return [q, k, self.normal(batch, length, heads, width), log_gate, state]

    def some_of(self, size: int, *shape: int) -> Tensor:
        """Indices below `size`, distinct along the last axis."""
        return self.normal(*shape[:-1], size, dtype=torch.float32).topk(shape[-1]).indices

    def mlp(self, batch: int, width: int, size: int, count: int, storage: torch.dtype | None = None) -> list[Tensor]:
        """The arguments of `selected_mlp`, for `count` of `size` neurons."""
        into, back = (self.normal(size, width, scale=width**-0.5, dtype=storage) for _ in range(2))
        return [self.normal(batch, width), into, self.normal(size, dtype=storage), back.T, self.some_of(size, count)]

    def decoding(self, batch: int, keys: int, heads: int, kv_heads: int, width: int, count: int) -> list[Tensor]:
        """q, k and v as a cache stores them, and `count` heads for each row."""
        k, v = (self.normal(batch, kv_heads, keys, width).transpose(1, 2) for _ in range(2))
        return [self.normal(batch, 1, heads, width), k, v, self.some_of(heads, batch, count)]

    def with_gradients(self, function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """The outputs, then the inputs' gradients under random weights that are the same on every call."""
        leaves = [x.detach().requires_grad_() for x in inputs]
        draw = Inputs(self.device, self.dtype, strided=self.strided, seed=1)
        with torch.enable_grad():
            outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        weights = [draw.normal(*out.shape).to(out.dtype) for out in outputs]
        return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, weights)]


def error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference as a share of the reference's, or infinity if there is a NaN."""
    share = (actual.double() - expected).norm() / expected.double().norm().clamp_min(1e-300)
    return share.nan_to_num(torch.inf, torch.inf).item()


def retention_errors(draw: Inputs, inputs: Sequence[Tensor], choice: int | None = 0) -> Errors:
    actual = draw.with_gradients(lambda *x: retention_op(*x, True, choice), *inputs)
    expected = draw.with_gradients(recurrent_retention, *(x.double() for x in inputs))
    names = "out", "state", "grad_q", "grad_k", "grad_v", "grad_log_gate", "grad_state"
    return dict(zip(names, map(error, actual, expected), strict=True))


def forward_errors(inputs: Sequence[Tensor], choice: int | None = 0) -> Errors:
    """Of retention without gradients, which for one token is the step."""
    actual, expected = retention_op(*inputs, True, choice), recurrent_retention(*(x.double() for x in inputs))
    names = (f"{name} after {inputs[0].shape[1]} tokens" for name in ("out", "state"))
    return dict(zip(names, map(error, actual, expected), strict=True))


def selected_mlp_errors(inputs: Sequence[Tensor], choice: int | None = 0) -> Errors:
    return {"out": error(mlp_op(*inputs, choice), reference_selected_mlp(inputs[0].double(), *inputs[1:]))}


def selected_attention_errors(
    inputs: Sequence[Tensor], rows: Sequence[Row] | None = None, choice: int | None = 0
) -> Errors:
    q, k, v, heads = inputs
    actual = attention_op(q, k, v, int32_like(q, step_spans(k, rows)), heads, choice)
    return {"out": error(actual, mask_heads(reference_attention(q.double(), k.double(), v.double(), rows), heads))}


def quantized_linear_errors(
    draw: Inputs, counts: Sequence[int], size: int, width: int, bits: int, choice: int | None = 0
) -> Errors:
    from longctx.kernels.triton.quantized import grouped_linear

    x, weights = draw.normal(sum(counts), width), draw.normal(len(counts), size, width, scale=width**-0.5)
    stack = QuantizedStack(QuantizedMatrix.of(QuantizedStack.as_matrix(weights), bits), weights.shape)
    pairs = zip(x.double().split(list(counts)), stack.dequantize().double(), strict=True)
    expected = torch.cat([rows @ weight.T for rows, weight in pairs])
    return {f"out in {bits} bits": error(grouped_linear(x, stack, counts, choice), expected)}


def attention_errors(
    draw: Inputs,
    shape: tuple[int, int, int, int],
    keys: int,
    kv_heads: int,
    rows: Sequence[Row] | None,
    window: int | None,
    attend: Callable[..., Tensor],
) -> Errors:
    """`shape` is that of the queries. Without gradients the call may take another path, so it is compared too."""
    inputs = [draw.normal(*shape), *(draw.normal(shape[0], keys, kv_heads, shape[3]) for _ in range(2))]
    attend, exact = (partial(each, rows=rows, window=window) for each in (attend, reference_attention))
    actual, expected = draw.with_gradients(attend, *inputs), draw.with_gradients(exact, *(x.double() for x in inputs))
    with torch.no_grad():
        inference = error(attend(*inputs), expected[0])
    names = "out", "grad_q", "grad_k", "grad_v"
    return dict(zip(names, map(error, actual, expected), strict=True)) | {"out without gradients": inference}


def excess(errors: Errors, dtype: torch.dtype) -> str:
    """Describe the errors that rounding cannot explain. Empty if there are none."""
    return ", ".join(f"{name} is off by {size:.1e}" for name, size in errors.items() if size > TOLERANCE[dtype])


def self_check(
    operation: Operation,
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    every_choice: bool,
    backward: bool,
) -> str:
    """Try an operation's Triton kernels on a small input. A miscompiled kernel depends on the dtype and the widths.

    Without `backward`, the kernels of the gradients are not even compiled.
    """
    from longctx.kernels.triton.launch import CONFIGURATIONS

    def differences() -> str:
        draw = Inputs(device, dtype)
        choices = range(CONFIGURATIONS if every_choice else 1)
        found = (excess(_small(operation, draw, widths, choice, backward), dtype) for choice in choices)
        return next(filter(None, found), "")

    # A new thread is outside the caller's autocast, inference mode, activation checkpointing and tracing.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differences).result()


def _small(operation: Operation, draw: Inputs, widths: tuple[int, ...], choice: int, backward: bool) -> Errors:
    if operation == "selected MLP":
        return selected_mlp_errors(draw.mlp(3, widths[0], 320, 272), choice)
    if operation == "selected attention":
        rows = [Row((1,), 0, 272), Row((1,), 3, 40)]
        return selected_attention_errors(draw.decoding(2, 272, 4, 2, widths[0], 2), rows, choice)
    if operation == "quantized linear":
        return quantized_linear_errors(draw, [3], 40, 70, 8, choice) | quantized_linear_errors(
            draw, [2, 0, 1], 40, 70, 4, choice
        )
    if operation == "paged attention":
        return {f"out from {name}": _paged_error(draw, widths[0], bits, choice) for name, bits in _STORAGES.items()}
    chunked = draw.retention(1, 144, 2, widths)
    chunked[3][:, 70, 0] = -torch.inf
    errors = retention_errors(draw, chunked, choice) if backward else forward_errors(chunked, choice)
    return errors | forward_errors(draw.retention(2, 1, 2, widths), choice)


def _paged_error(draw: Inputs, width: int, bits: int | None, choice: int) -> float:
    from longctx.kernels.triton.paged import paged_attention

    q, entries = draw.normal(1, 3, 4, width), draw.normal(2, 2, 600, width)
    stored = pack_entries(entries, bits) if bits else entries
    k, v = unpack_entries(stored, width, torch.float64).transpose(1, 2).split(1)
    actual = paged_attention(q[0], [[PagedKV(PageTable([stored]), 600, HeadGroup((0, 1)))]], [3], choice)
    return error(actual, reference_attention(q.double(), k, v, None)[0])

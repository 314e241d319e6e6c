"""The launchers of single operations, and the checks of the weights that they read."""

import numpy as np
import torch
from torch import Tensor

from longctx.kernels.cpu import elementwise, matmul, simd, sparse_mlp
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.matmul import Projection
from longctx.kernels.cpu.records import Address, Table, address
from longctx.kernels.quantized import BLOCK, QuantizedMatrix

QUANTIZED = {8: simd.IN_INT8, 4: simd.IN_INT4}
STORAGE = {torch.float32: simd.IN_FP32, torch.bfloat16: simd.IN_BF16, torch.float16: simd.IN_FP16}


def _is_dense(weight: Tensor, shape: tuple[int, ...]) -> bool:
    """A plain tensor in plain memory: no shard of a DTensor, no quantised subclass."""
    return (
        type(weight) in (Tensor, torch.nn.Parameter)
        and weight.shape == shape
        and weight.dtype in STORAGE
        and weight.is_cpu
        and weight.is_contiguous()
    )


def freqs_cis_fit(freqs_cis: Tensor, batch: int, length: int, width: int) -> bool:
    fitting = freqs_cis.shape in ((1, length, 1, width / 2), (batch, length, 1, width / 2))
    return fitting and freqs_cis.dtype == torch.complex64 and freqs_cis.is_contiguous()


def projection(weight: Tensor | QuantizedMatrix, bias: Tensor | None, width: int) -> Projection | None:
    """Return the record for `matmul.project`, if the weight takes inputs of this width."""
    size = weight.shape[0]
    if bias is not None and not _is_dense(bias, (size,)):
        return None
    rest = (0, 0, size) if bias is None else (address(bias), STORAGE[bias.dtype], size)
    if isinstance(weight, Tensor):
        if not _is_dense(weight, (size, width)):
            return None
        return Projection(address(weight), 0, matmul.products_for(STORAGE[weight.dtype]), *rest)
    codes, scales, shapes = weight.codes, weight.scales, weight.stored_shapes((size, width), weight.bits)
    dense = _is_dense(scales, shapes[1]) and scales.dtype == torch.bfloat16 and codes.is_cpu and codes.is_contiguous()
    if not (dense and weight.shape[1] == width and codes.shape == shapes[0]):
        return None
    return Projection(address(codes), address(scales), matmul.products_for(QUANTIZED[weight.bits]), *rest)


def norm_weight(weight: Tensor, width: int) -> tuple[Address, int] | None:
    """Return its address and its storage."""
    return (address(weight), STORAGE[weight.dtype]) if _is_dense(weight, (width,)) else None


def linear(x: Tensor, weight: Tensor | QuantizedMatrix, bias: Tensor | None) -> Tensor | None:
    *leading, width = x.shape
    if (record := projection(weight, bias, width)) is None:
        return None
    x, out, table = x.contiguous(), x.new_empty(*leading, record.size), Table([record])
    matmul.project(address(x), x.numel() // width, width, table.address, 1, address(out), record.size, thread_count())
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    width = x.shape[-1]
    if (norm := (0, 0) if weight is None else norm_weight(weight, width)) is None:
        return None
    x = x.contiguous()
    out = torch.empty_like(x)
    elementwise.rms_norm(address(x), x.numel() // width, width, *norm, eps, address(out), thread_count())
    return out


def rotate(x: Tensor, freqs_cis: Tensor, interleaved: bool) -> Tensor | None:
    batch, length, heads, width = x.shape
    if not freqs_cis_fit(freqs_cis, batch, length, width):
        return None
    x, out, freqs_rows = x.contiguous(), x.new_empty(x.shape), freqs_cis.shape[0] * length
    thread_count()
    elementwise.rotate(
        address(x), batch * length, heads, width, address(freqs_cis), freqs_rows, interleaved, address(out)
    )
    return out


def selected_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, neurons: Tensor | None) -> Tensor | None:
    """relu(x @ into[neurons].T + bias[neurons]) @ back[neurons]."""
    (rows, width), size = x.shape, len(into)
    picks = np.arange(size) if neurons is None else neurons.numpy().astype(np.int64)
    picks = np.sort(picks[picks >= 0])
    dense = _is_dense(into, (size, width)) and _is_dense(back, (size, width)) and _is_dense(bias, (size,))
    if not (dense and into.dtype == bias.dtype == back.dtype and picks.max(initial=0) < size):
        return None
    x, parts = x.contiguous(), x.new_zeros(thread_count(), rows, width)
    address(picks), address(parts)  # for the bounds check, as the loops take their addresses themselves
    sparse_mlp.selected_mlp(
        address(x), address(into), address(bias), address(back), STORAGE[into.dtype], picks, parts.numpy()
    )
    return parts.sum(0)


def retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor] | None:
    (batch, length, heads, key_width), width = q.shape, v.shape[3]
    inputs = [x.contiguous() for x in (q, k, v, log_gate)] + [state.clone(memory_format=torch.contiguous_format)]
    shapes = [q.shape, q.shape, (batch, length, heads, width), (batch, length, heads), (batch, heads, key_width, width)]
    if [x.shape for x in inputs] != shapes or any(x.dtype != torch.float32 for x in inputs):
        return None
    out = torch.empty_like(inputs[2])
    thread_count()
    elementwise.retention(*(address(x) for x in inputs), tuple(q.shape), width, address(out))
    return out, inputs[4]


def swiglu(gate: Tensor, up: Tensor) -> Tensor | None:
    vectors, rest = divmod(gate.numel(), simd.LANES)
    if rest or (gate.shape, gate.dtype) != (up.shape, up.dtype) or not (gate.is_contiguous() and up.is_contiguous()):
        return None
    out = torch.empty_like(gate)
    elementwise.swiglu(address(gate), address(up), vectors, address(out), thread_count())
    return out


def matrix_rows(matrix: QuantizedMatrix, index: Tensor) -> Tensor | None:
    """`matrix.rows(index)`."""
    (size, width), blocks, picks = matrix.shape, matrix.codes.shape[1], index.flatten().tolist()
    if matrix.bits != 8 or projection(matrix, None, width) is None or not all(0 <= row < size for row in picks):
        return None
    out, rows = torch.empty(*index.shape, blocks * BLOCK, dtype=torch.float32, device="cpu"), np.array(picks, np.int64)
    matmul.gather_rows(address(matrix.codes), address(matrix.scales), blocks, address(rows), len(rows), address(out))
    return out[..., :width]

"""The launchers of single operations."""

import numpy as np
import torch
from torch import Tensor

from longctx.kernels.blocks import Activation
from longctx.kernels.cpu import elementwise, entries, matmul, sparse_mlp
from longctx.kernels.cpu import retention as retention_loops
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.launch.weights import ACTIVATIONS, QUANTIZED, dense, or_none, projection
from longctx.kernels.cpu.records import Table, address
from longctx.kernels.quantized import BLOCK, QuantizedMatrix, entry_bytes


def freqs_cis_fit(freqs_cis: Tensor, batch: int, length: int, width: int) -> bool:
    fitting = freqs_cis.shape in ((1, length, 1, width / 2), (batch, length, 1, width / 2))
    return fitting and freqs_cis.dtype == torch.complex64 and freqs_cis.is_contiguous()


@or_none
def linear(x: Tensor, weight: Tensor | QuantizedMatrix, bias: Tensor | None) -> Tensor:
    *leading, width = x.shape
    record = projection(weight, bias, width)
    x, out, table = x.contiguous(), x.new_empty(*leading, record.size), Table([record])
    matmul.project(address(x), x.numel() // width, width, table.address, 1, address(out), record.size, thread_count())
    return out


@or_none
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    width = x.shape[-1]
    norm, x = dense(weight, width), x.contiguous()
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


@or_none
def selected_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, neurons: Tensor | None) -> Tensor | None:
    """relu(x @ into[neurons].T + bias[neurons]) @ back[neurons]."""
    (rows, width), size = x.shape, len(into)
    picks = np.arange(size) if neurons is None else neurons.numpy().astype(np.int64)
    picks = np.sort(picks[picks >= 0])
    addresses, storages = zip(dense(into, size, width), dense(bias, size), dense(back, size, width), strict=True)
    if len(set(storages)) > 1 or picks.max(initial=0) >= size:
        return None
    x, parts = x.contiguous(), x.new_zeros(thread_count(), rows, width)
    address(picks), address(parts)  # for the bounds check, as the loops take their addresses themselves
    sparse_mlp.selected_mlp(address(x), *addresses, storages[0], picks, parts.numpy())
    return parts.sum(0)


def retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor] | None:
    (batch, length, heads, key_width), width = q.shape, v.shape[3]
    inputs = [x.contiguous() for x in (q, k, v, log_gate)] + [state.clone(memory_format=torch.contiguous_format)]
    shapes = [q.shape, q.shape, (batch, length, heads, width), (batch, length, heads), (batch, heads, key_width, width)]
    if [x.shape for x in inputs] != shapes or any(x.dtype != torch.float32 for x in inputs):
        return None
    out = torch.empty_like(inputs[2])
    thread_count()
    retention_loops.retention(*(address(x) for x in inputs), tuple(q.shape), width, address(out))
    return out, inputs[4]


def gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Tensor | None:
    if (gate.shape, gate.dtype) != (up.shape, up.dtype) or not (gate.is_contiguous() and up.is_contiguous()):
        return None
    out = torch.empty_like(gate)
    elementwise.gated_activations(
        address(gate), address(up), gate.numel(), ACTIVATIONS[activation], address(out), thread_count()
    )
    return out


@or_none
def matrix_rows(matrix: QuantizedMatrix, index: Tensor) -> Tensor | None:
    """`matrix.rows(index)`."""
    (size, width), blocks, picks = matrix.shape, matrix.codes.shape[1], index.flatten().tolist()
    record = projection(matrix, None, width)
    if matrix.bits != 8 or not all(0 <= row < size for row in picks):
        return None
    out, rows = torch.empty(*index.shape, blocks * BLOCK, dtype=torch.float32, device="cpu"), np.array(picks, np.int64)
    matmul.gather_rows(record.weight, record.scales, blocks, address(rows), len(rows), address(out))
    return out[..., :width]


def pack_entries(x: Tensor, bits: int) -> Tensor:
    (*leading, width), x = x.shape, x.contiguous()
    out = x.new_empty(*leading, stride := entry_bytes(width, bits), dtype=torch.uint8)
    entries.write_entries(address(x), x.numel() // width, width, QUANTIZED[bits], address(out), stride, thread_count())
    return out

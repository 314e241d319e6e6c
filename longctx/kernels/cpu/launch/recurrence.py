"""The launcher of Mamba-2's and Gated DeltaNet's recurrence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longctx.kernels.blocks import FusedRecurrence
from longctx.kernels.cpu import recurrence as loops
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.launch.weights import Unreadable, dense, norm_record, or_none
from longctx.kernels.cpu.records import Table, address
from longctx.kernels.cpu.recurrence import Recurrence, Weight


@or_none
def recurrence(x: Tensor, form: FusedRecurrence, states: Sequence[Sequence[Tensor]], counts: Sequence[int]) -> Tensor:
    """Advance each sequence's past inputs and state over its counts[n] tokens of x [B, T, inputs], in place."""
    record, x = recurrence_record(form), x.contiguous()
    if x.numel() != sum(counts) * record.inputs:
        raise Unreadable
    table, sequences = Table([record]), sequence_table(record, states, counts)
    out = x.new_empty(*x.shape[:-1], form.heads * form.value_dim)
    loops.recur(table.address, address(x), sum(counts), sequences.address, len(counts), address(out), thread_count())
    return out


def recurrence_record(form: FusedRecurrence) -> Recurrence:
    heads, keys, values = form.heads, form.key_heads * form.key_dim, form.heads * form.value_dim
    channels, taps, is_delta_rule = 2 * keys + values, form.convolution.shape[-1], form.rule == "gated_delta"
    weights = [dense(form.convolution, channels, 1, taps), dense(form.convolution_bias, channels)]
    weights += [dense(each, heads) for each in (form.a_log, form.dt_bias, form.skip)]
    convolution, bias, a_log, dt_bias, skip = (Weight(*each) for each in weights)
    if is_delta_rule:
        places = {"channels_at": 0, "gate_at": channels, "q_at": 0, "k_at": keys, "v_at": 2 * keys}
    else:
        places = {"gate_at": 0, "channels_at": values, "v_at": 0, "k_at": values, "q_at": values + keys}
    norm = norm_record(form.norm, form.value_dim if is_delta_rule else values)
    sizes = is_delta_rule, heads, form.key_heads, form.key_dim, form.value_dim, taps
    inputs = channels + values + (1 + is_delta_rule) * heads
    return Recurrence(*sizes, convolution, bias, a_log, dt_bias, skip, norm, *form.dt_limit, inputs, channels, **places)


def sequence_table(record: Recurrence, states: Sequence[Sequence[Tensor]], counts: Sequence[int]) -> Table:
    shapes = [(record.taps - 1, record.channels), (record.heads, record.key_dim, record.value_dim)]
    for tensors in states:
        if [x.shape for x in tensors] != shapes or any(x.dtype != torch.float32 or not x.is_cpu for x in tensors):
            raise ValueError("The cache does not fit the heads of its layer.")
    rows = zip(states, counts, strict=True)
    return Table([loops.Sequence(address(past), address(state), count) for (past, state), count in rows])

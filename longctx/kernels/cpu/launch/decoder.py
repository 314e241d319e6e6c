"""The launcher of the fused decoder."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longctx.kernels.blocks import (
    FusedAttention,
    FusedBlock,
    FusedLayerInput,
    FusedLinear,
    FusedMlp,
    FusedMoe,
    FusedRecurrentMixer,
)
from longctx.kernels.cpu import attention, decoder, parts
from longctx.kernels.cpu.decoder import Block, Part
from longctx.kernels.cpu.launch.attention import Sequences, spans_of
from longctx.kernels.cpu.launch.experts import expert_tables
from longctx.kernels.cpu.launch.recurrence import recurrence_record, sequence_table
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.launch.weights import ACTIVATIONS, Unreadable, dense, norm_record, projection
from longctx.kernels.cpu.records import Address, Table, address
from longctx.kernels.cpu.recurrence import Recurrence

# From what `Program.run` gets for a block, and each sequence's tokens, to its address and then whatever that needs.
_Argument = Callable[[Any, Sequence[int]], tuple[Any, ...]]


def can_fuse(block: FusedBlock, width: int) -> bool:
    try:
        Program([block], width)
    except Unreadable:
        return False
    return True


class Program:
    """Blocks as the kernel's records. It keeps only the weights' addresses, so they must stay where they are."""

    def __init__(self, blocks: Sequence[FusedBlock], width: int) -> None:
        thread_count()  # the parts' loops are linked to Numba's threads
        attending = [block.part for block in blocks if isinstance(block.part, FusedAttention)]
        self.ropes: list[Hashable] = list({part.rope for part in attending} - {None})
        self._rotated = [min(part.head_dim for part in attending if part.rope == rope) for rope in self.ropes]
        self._width, self._tables, self._arguments = width, list[Table](), list[_Argument | None]()
        self._blocks = Table([self._block(block) for block in blocks])

    def run(
        self, x: Tensor, rotations: Sequence[tuple[Tensor, bool]], inputs: Sequence[Any], counts: Sequence[int]
    ) -> Tensor:
        """Return x [B, T, width] after all blocks.

        Args:
            rotations: `freqs_cis` and whether its pairs are interleaved, for each of `ropes`.
            inputs: for each block. Attention takes pages whose last counts[n] slots are new, a recurrent mixer the
                states to advance, and a layer's input that input. The others take nothing.
        """
        (batch, length, width), records = x.shape, []
        assert (batch * length, width) == (sum(counts), self._width)
        for (freqs_cis, interleaved), head_dim in zip(rotations, self._rotated, strict=True):
            rows, pairs = freqs_cis.shape[0] * freqs_cis.shape[1], freqs_cis.shape[3]
            assert freqs_cis.dtype == torch.complex64
            assert freqs_cis.is_contiguous()
            assert 2 * pairs <= head_dim
            records.append(parts.Rotation(address(freqs_cis), rows, pairs, interleaved))
        held = [make(each, counts) if make else (0,) for make, each in zip(self._arguments, inputs, strict=True)]
        arguments, angles = np.array([each[0] for each in held], np.int64), Table(records)
        out, blocks = x.clone(memory_format=torch.contiguous_format), (self._blocks.address, self._blocks.count)
        decoder.run_blocks(
            address(out), sum(counts), width, *blocks, address(arguments), angles.address, thread_count()
        )
        return out

    def _block(self, block: FusedBlock) -> Block:
        record: tuple[Any, ...]
        argument: _Argument | None = None
        match part := block.part:
            case FusedAttention():
                record = self._attention(part)
                argument = partial(_spans, record.heads, part.kv_heads, part.head_dim)
            case FusedRecurrentMixer():
                recurrence = recurrence_record(part.recurrence)
                record, argument = self._recurrent(part, recurrence), partial(_states, recurrence)
            case FusedMlp():
                record = self._mlp(part, part.up)
            case FusedLayerInput():
                record, argument = self._mlp(part), partial(_layer_input, part.gate.weight.shape[0])
            case FusedMoe():
                record = self._moe(part)
        self._arguments.append(argument)
        norm, norm_after = norm_record(block.norm, self._width), norm_record(block.norm_after, self._width)
        return Block(norm, self._part(record), norm_after, block.multiplier, *dense(block.scalar, 1))

    def _attention(self, part: FusedAttention) -> parts.Attention:
        heads, kv_size = (
            part.q.weight.shape[0] // (part.head_dim * (1 + part.output_gate)),
            part.kv_heads * part.head_dim,
        )
        size, inputs = heads * part.head_dim, [each for each in (part.q, part.k, part.v) if each is not None]
        if not heads or heads % part.kv_heads:
            raise Unreadable
        sizes = [size * (1 + part.output_gate), kv_size, kv_size][: len(inputs)]
        projections = self._projections(inputs, self._width, sizes), len(inputs), self._output(part.out, size)
        q_norm, k_norm, v_norm = (norm_record(norm, part.head_dim) for norm in (part.q_norm, part.k_norm, part.v_norm))
        rope = -1 if part.rope is None else self.ropes.index(part.rope)
        shape = heads, part.kv_heads, part.head_dim, part.output_gate, rope
        return parts.Attention(*projections, *shape, part.scale, q_norm, k_norm, v_norm, attention.slots_loop())

    def _mlp(self, part: FusedMlp | FusedLayerInput, *up: FusedLinear) -> parts.Mlp:
        inputs, size = [part.gate, *up], part.gate.weight.shape[0]
        projections = self._projections(inputs, self._width, [size] * len(inputs))
        return parts.Mlp(projections, len(inputs), self._output(part.out, size), ACTIVATIONS[part.activation])

    def _moe(self, part: FusedMoe) -> parts.Moe:
        inputs, count = [part.router, *filter(None, [part.shared_gate])], part.experts.down.shape[0]
        if not 0 < part.per_token <= count:
            raise Unreadable
        self._tables += (tables := expert_tables(part.experts, self._width))
        router = self._projections(inputs, self._width, [count, 1][: len(inputs)])
        shared = self._part(self._mlp(part.shared, part.shared.up)) if part.shared else Part()
        return parts.Moe(router, len(inputs), part.per_token, part.normalize, tables[0].address, shared)

    def _recurrent(self, part: FusedRecurrentMixer, recurrence: Recurrence) -> parts.Recurrent:
        if sum(sizes := [each.weight.shape[0] for each in part.inputs]) != recurrence.inputs:
            raise Unreadable
        inputs, output = (
            self._projections(part.inputs, self._width, sizes),
            self._output(part.out, recurrence.heads * recurrence.value_dim),
        )
        return parts.Recurrent(inputs, len(sizes), self._kept([recurrence]), output)

    def _output(self, linear: FusedLinear, width: int) -> Address:
        return self._projections([linear], width, [self._width])

    def _projections(self, linears: Sequence[FusedLinear], width: int, sizes: list[int]) -> Address:
        records = [projection(*each, width) for each in linears]
        if [record.size for record in records] != sizes or not width:
            raise Unreadable
        return self._kept(records)

    def _part(self, record: tuple[Any, ...]) -> Part:
        return Part(parts.loop_for(type(record)), self._kept([record]))

    def _kept(self, records: Sequence[tuple[Any, ...]]) -> Address:
        self._tables.append(Table(records))
        return self._tables[-1].address


def _spans(heads: int, kv_heads: int, head_dim: int, sequences: Sequences, counts: Sequence[int]) -> tuple[Any, ...]:
    spans = spans_of(sequences, counts, heads, head_dim, by_token=True)
    if spans is None or len(spans) != sum(counts) * kv_heads:
        raise ValueError("The cache does not fit the heads of its layer.")
    table = Table(spans if len(sequences[0]) == 1 else sorted(spans, key=attrgetter("query")))
    return table.address, table


def _states(recurrence: Recurrence, states: Sequence[Sequence[Tensor]], counts: Sequence[int]) -> tuple[Any, ...]:
    sequences = sequence_table(recurrence, states, counts)
    table = Table([parts.States(sequences.address, sequences.count)])
    return table.address, table, sequences


def _layer_input(width: int, x: Tensor, counts: Sequence[int]) -> tuple[Any, ...]:
    x = x.float().contiguous()
    assert x.numel() == sum(counts) * width
    return address(x), x

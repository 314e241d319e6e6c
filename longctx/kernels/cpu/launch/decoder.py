"""The launcher of the fused decoder."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longctx.kernels.blocks import (
    FusedAttention,
    FusedBlock,
    FusedEnds,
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
from longctx.kernels.cpu.launch.weights import ACTIVATIONS, Unreadable, dense, norm_record, or_none, projection
from longctx.kernels.cpu.records import Address, Table, address, size_of
from longctx.kernels.cpu.recurrence import Recurrence
from longctx.kernels.cpu.spans import Span

# From a block's input and each sequence's tokens to `_Spans`, or to an address and then whatever that needs.
_Argument = Callable[[Any, Sequence[int]], tuple[Any, ...]]


class _Spans(NamedTuple):
    """The argument of attention: a span for each token and KV head, and whether that head has no window."""

    spans: list[Span]
    is_full: list[bool]


def can_fuse(block: FusedBlock, width: int) -> bool:
    try:
        Program([block], width)
    except Unreadable:
        return False
    return True


class Arguments:
    """What the blocks need of one step. The pages that it names must stay alive."""

    def __init__(self, by_block: Sequence[Any], tokens: int) -> None:
        listed = [each for each in by_block if isinstance(each, _Spans)]
        self.tokens, self._held = tokens, [each for each in by_block if not isinstance(each, _Spans)]
        self._spans = np.frombuffer(table := Table([span for each in listed for span in each.spans]).bytes, np.int64)
        self._growth = np.zeros_like(self._spans)
        self._growth[Span._fields.index("length") :: len(Span._fields)] = 1
        self._growth[Span._fields.index("window") :: len(Span._fields)] = [x for each in listed for x in each.is_full]
        starts = accumulate((len(each.spans) * size_of(Span) for each in listed), initial=table.buffer_info()[0])
        addresses = [next(starts) if isinstance(each, _Spans) else each[0] for each in by_block]
        self._addresses = np.array(addresses, np.int64)
        self.address = address(self._addresses)

    def advance(self) -> None:
        """Describe the next step of one token a sequence, which takes the next slot of the same pages."""
        self._spans += self._growth


class Ends:
    """A `FusedEnds` as the kernel's record."""

    def __init__(self, ends: FusedEnds, width: int) -> None:
        table, self.vocab = ends.embedding, ends.embedding.shape[0]
        if isinstance(table, Tensor):
            (start, storage), scales = dense(table, self.vocab, width), 0
        elif table.bits == 8:
            (start, scales, *_), storage = projection(table, None, width), 0
        else:
            raise Unreadable
        rest = ends.input_multiplier, norm_record(ends.norm, width), ends.output_multiplier
        self._table = Table([decoder.Ends(start, scales, storage, *rest)])
        self.address = self._table.address


ends_for = or_none(Ends)


class Program:
    """Blocks as the kernel's records. It keeps only the weights' addresses, so they must stay where they are."""

    def __init__(self, blocks: Sequence[FusedBlock], width: int) -> None:
        thread_count()  # the parts' loops are linked to Numba's threads
        attending = [block.part for block in blocks if isinstance(block.part, FusedAttention)]
        self._ropes: list[Hashable] = list({part.rope for part in attending} - {None})
        self._narrowest = {rope: min(part.head_dim for part in attending if part.rope == rope) for rope in self._ropes}
        self._width, self._tables, self._arguments = width, list[Table](), list[_Argument | None]()
        self._blocks = Table([self._block(block) for block in blocks])

    def arguments(self, inputs: Sequence[Any], counts: Sequence[int]) -> Arguments:
        """Describe a step of counts[n] tokens of each sequence, from an input for each block.

        Attention takes pages whose last counts[n] slots are new, a recurrent mixer the states to advance, and a
        layer's input that input. The others take nothing.
        """
        made = [make(each, counts) if make else (0,) for make, each in zip(self._arguments, inputs, strict=True)]
        return Arguments(made, sum(counts))

    def run(self, x: Tensor, rotations: Mapping[Any, Any], arguments: Arguments) -> Tensor:
        """Return x [B, T, width] after all blocks. A rotation has `freqs_cis`, and says if it is `interleaved`."""
        assert (x.shape[0] * x.shape[1], x.shape[2]) == (arguments.tokens, self._width)
        angles = Table([self._rotation(rope, rotations[rope].freqs_cis, rotations[rope]) for rope in self._ropes])
        out = x.clone(memory_format=torch.contiguous_format)
        decoder.run_blocks(address(out), *self._sizes(arguments), angles.address, thread_count())
        return out

    def rotations_by_step(self, rotations: Mapping[Any, Any]) -> tuple[Table, list[Tensor]]:
        """For `run_next`: the records of steps that each take one column of the rotations, and what those point to."""
        angles = [rotations[rope].freqs_cis.transpose(0, 1).contiguous() for rope in self._ropes]
        records = [self._rotation(rope, x[:1], rotations[rope]) for rope, x in zip(self._ropes, angles, strict=True)]
        by_step = [
            record._replace(freqs_cis=record.freqs_cis + 8 * step * record.rows * record.pairs)
            for step in range(len(angles[0]) if angles else 0)
            for record in records
        ]
        return Table(by_step), angles

    def run_next(
        self, ends: Ends, ids: list[int], rotations: tuple[Table, list[Tensor]], step: int, arguments: Arguments
    ) -> Tensor:
        """Advance the arguments by a token of each sequence, and return the head's input [B, width]."""
        if len(ids) != arguments.tokens or min(ids) < 0 or max(ids) >= ends.vocab:
            raise IndexError(f"The tokens {ids} are not one of {ends.vocab:,} for each of the sequences.")
        arguments.advance()
        tokens, out = np.array(ids, np.int64), np.empty((len(ids), self._width), np.float32)
        angles = rotations[0].address + step * len(self._ropes) * size_of(parts.Rotation)
        decoder.run_model(ends.address, address(tokens), address(out), *self._sizes(arguments), angles, thread_count())
        return torch.from_numpy(out)

    def _sizes(self, arguments: Arguments) -> tuple[int, int, Address, int, Address]:
        return arguments.tokens, self._width, self._blocks.address, self._blocks.count, arguments.address

    def _rotation(self, rope: Hashable, freqs_cis: Tensor, rotation: Any) -> parts.Rotation:
        rows, pairs = freqs_cis.shape[0] * freqs_cis.shape[1], freqs_cis.shape[3]
        assert freqs_cis.dtype == torch.complex64
        assert freqs_cis.is_contiguous()
        assert 2 * pairs <= self._narrowest[rope]
        return parts.Rotation(address(freqs_cis), rows, pairs, rotation.interleaved)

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
        rope = -1 if part.rope is None else self._ropes.index(part.rope)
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


def _spans(heads: int, kv_heads: int, head_dim: int, sequences: Sequences, counts: Sequence[int]) -> _Spans:
    spans = spans_of(sequences, counts, heads, head_dim, by_token=True)
    if spans is None or len(spans) != sum(counts) * kv_heads:
        raise ValueError("The cache does not fit the heads of its layer.")
    full = {head for kv in sequences[0] if kv.group.window is None for head in kv.group.heads}
    return _Spans(sorted(spans, key=attrgetter("query")), [head in full for head in range(kv_heads)] * sum(counts))


def _states(recurrence: Recurrence, states: Sequence[Sequence[Tensor]], counts: Sequence[int]) -> tuple[Any, ...]:
    sequences = sequence_table(recurrence, states, counts)
    table = Table([parts.States(sequences.address, sequences.count)])
    return table.address, table, sequences


def _layer_input(width: int, x: Tensor, counts: Sequence[int]) -> tuple[Any, ...]:
    x = x.float().contiguous()
    assert x.numel() == sum(counts) * width
    return address(x), x

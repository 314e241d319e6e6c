"""The launcher of the fused decoder."""

from collections.abc import Hashable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from longctx.kernels.blocks import FusedAttention, FusedBlock, FusedNorm
from longctx.kernels.cpu import attention, decoder
from longctx.kernels.cpu.decoder import Block, Heads, Norm, Rotation
from longctx.kernels.cpu.launch.attention import Sequences, spans_of
from longctx.kernels.cpu.launch.operations import norm_weight, projection
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.records import Table, address

_ACTIVATIONS = {"silu": decoder.SWIGLU, "gelu_tanh": decoder.GEGLU}


class _Unreadable(Exception):
    """A weight is not of the shape or the layout that the kernel reads."""


def can_fuse(block: FusedBlock, width: int) -> bool:
    try:
        Program([block], width)
    except _Unreadable:
        return False
    return True


class Program:
    """Blocks as the kernel's records. It keeps only the weights' addresses, so they must stay where they are."""

    def __init__(self, blocks: Sequence[FusedBlock], width: int) -> None:
        parts = [block.part for block in blocks if isinstance(block.part, FusedAttention)]
        self.ropes: list[Hashable] = list({part.rope for part in parts} - {None})
        self._attention = [(part.q.weight.shape[0] // part.head_dim, part.kv_heads, part.head_dim) for part in parts]
        self._rotated = [min(part.head_dim for part in parts if part.rope == rope) for rope in self.ropes]
        self._width, self._widest, self._projections = width, 0, list[Table]()
        self._blocks = Table([self._record(block) for block in blocks])

    def run(
        self, x: Tensor, rotations: Sequence[tuple[Tensor, bool]], caches: Sequence[Sequences], counts: Sequence[int]
    ) -> Tensor:
        """Return x [B, T, width] after all blocks.

        Args:
            rotations: `freqs_cis` and whether its pairs are interleaved, for each of `ropes`.
            caches: for each attention block, pages whose last counts[n] slots the kernel writes.
        """
        (batch, length, width), spans = x.shape, []
        for sequences, (heads, kv_heads, head_dim) in zip(caches, self._attention, strict=True):
            found = spans_of(sequences, counts, heads, head_dim, by_token=True)
            if found is None or len(found) != batch * length * kv_heads:
                raise ValueError("The cache does not fit the heads of its layer.")
            spans += found if len(sequences[0]) == 1 else sorted(found, key=attrgetter("query"))
        records = []
        for (freqs_cis, interleaved), head_dim in zip(rotations, self._rotated, strict=True):
            rows, pairs = freqs_cis.shape[0] * freqs_cis.shape[1], freqs_cis.shape[3]
            assert freqs_cis.dtype == torch.complex64
            assert freqs_cis.is_contiguous()
            assert 2 * pairs <= head_dim
            records.append(Rotation(address(freqs_cis), rows, pairs, interleaved))
        assert width == self._width
        out, angles, table = x.clone(memory_format=torch.contiguous_format), Table(records), Table(spans)
        blocks = self._blocks.address, self._blocks.count, self._widest
        loop = attention.slots_loop() if spans else 0
        decoder.run_blocks(
            address(out), batch * length, width, *blocks, angles.address, table.address, loop, thread_count()
        )
        return out

    def _record(self, block: FusedBlock) -> Block:
        part, width = block.part, self._width
        size = part[0].weight.shape[0]
        if isinstance(part, FusedAttention):
            kind, kv_size = decoder.ATTENTION, part.kv_heads * part.head_dim
            inputs, sizes = [part.q, part.k, part.v], [size, kv_size, kv_size]
            rope = -1 if part.rope is None else self.ropes.index(part.rope)
            norms = (_norm(norm, part.head_dim) for norm in (part.q_norm, part.k_norm))
            heads = Heads(part.kv_heads, part.head_dim, rope, part.scale, *norms)
        else:
            kind, inputs, sizes, heads = _ACTIVATIONS[part.activation], [part.gate, part.up], [size, size], Heads()
        records = [*(projection(*each, width) for each in inputs), projection(*part.out, size)]
        readable = [record for record in records if record is not None]
        if [record.size for record in readable] != [*sizes, width] or not size or size % sizes[1]:
            raise _Unreadable
        self._widest = max(self._widest, sum(sizes))
        self._projections += (tables := [Table(readable[:-1]), Table(readable[-1:])])
        norm, norm_after = _norm(block.norm, width), _norm(block.norm_after, width)
        return Block(kind, norm, tables[0].address, tables[1].address, norm_after, block.multiplier, heads)


def _norm(norm: FusedNorm | None, width: int) -> Norm:
    if norm is None:
        return Norm()
    if (weight := norm_weight(norm.weight, width)) is None:
        raise _Unreadable
    return Norm(*weight, norm.offset, norm.eps)

"""What an eviction method may look at. Each thing is computed only if a method asks for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx.cache import KVBatch, SequenceCache
from longctx.cache.eviction import EvictingCache
from longctx.cache.layer import below
from longctx.kernels.quantized import unpack_entries
from longctx.layout import Layout, Phase
from longctx.models.layers import Attention, Rotations
from longctx.runtime.step import Step


class Activations(NamedTuple):
    """Those of one layer for T tokens, in fp32."""

    hidden_states: Tensor  # [T, dim]: the input of the attention, after its norm
    queries: Tensor  # [heads, T, head_dim], after RoPE. A score is query . key / sqrt(head_dim)
    keys: Tensor  # [kv_heads, T, head_dim], after RoPE


class Block:
    """The last tokens of a sequence, which has just read them."""

    def __init__(self, model: Any, sequence: SequenceCache) -> None:
        assert sequence.block is not None
        self.model, self.sequence, self.ids = model, sequence, sequence.block.ids
        self.start, self._before = sequence.length - len(self.ids), sequence.block.before
        self._continuations: dict[tuple[tuple[int, ...], int], dict[int, Activations]] = {}

    def layers(self) -> list["Layer"]:
        return [
            Layer(self, index) for index, each in enumerate(self.sequence.layers) if isinstance(each, EvictingCache)
        ]

    @cached_property
    def rotations(self) -> Rotations:
        layout = Layout.of_sequences([self.start], [len(self.ids)], Phase.PREFILL, self.model.device)
        return self.model.rotations(layout, torch.empty(0, device=self.model.device))

    @cached_property
    def activations(self) -> dict[int, Activations]:
        """By layer. The block is read again, as it may have come in many steps, some of them fused."""
        earlier = self.sequence.fork()
        for index, layer in enumerate(earlier.layers):
            if isinstance(layer, EvictingCache):
                layer.forget_block()
            else:
                layer.load(below(self._before, f"{index}."), self.start)
        earlier.length = self.start
        return self._read(earlier, self.ids)

    def continuation(self, ids: tuple[int, ...], gap: int) -> dict[int, Activations]:
        if (ids, gap) not in self._continuations:
            fork = self.sequence.fork()
            fork.length += gap
            self._continuations[ids, gap] = self._read(fork, ids)
        return self._continuations[ids, gap]

    def _read(self, sequence: SequenceCache, ids: Sequence[int]) -> dict[int, Activations]:
        found: dict[int, Activations] = {}

        def observe(attention: Attention, x: Tensor, q: Tensor, batch: KVBatch) -> None:
            if isinstance(cache := batch.caches[0], EvictingCache):
                keys = _of_all_ranks(attention, _widened(cache, cache.last(len(ids))[0]), attention.spec.n_kv_heads)
                queries = _of_all_ranks(attention, q[0].transpose(0, 1).float(), attention.spec.n_heads)
                found[sequence.layers.index(cache)] = Activations(x[0].float(), queries, keys)

        step = Step([sequence], torch.tensor(ids, device=self.model.device), [len(ids)], Phase.PREFILL)
        self.model.hidden_states(step.ids[None], replace(step.layout(), observe=observe), step.caches())
        return found


class Layer:
    """One attention layer's view of a block of T tokens. Tensors are in fp32, and have the heads of all ranks.

    Attributes:
        index: of the layer in the model.
        ids: the block's tokens.
        start: the position of the first of them.
        model, attention: the modules.
    """

    def __init__(self, block: Block, index: int) -> None:
        self.index, self.ids, self.start, self.model, self._block = index, block.ids, block.start, block.model, block
        self.attention: Attention = block.model.model.layers[index].self_attn
        cache = block.sequence.layers[index]
        assert isinstance(cache, EvictingCache)
        self.cache = cache

    @property
    def keys(self) -> Tensor:
        """[kv_heads, T, head_dim], after RoPE, and rounded as the cache holds them."""
        return self._entries[0]

    @property
    def values(self) -> Tensor:
        """[kv_heads, T, head_dim]."""
        return self._entries[1]

    @property
    def queries(self) -> Tensor:
        """[heads, T, head_dim], after RoPE."""
        return self._block.activations[self.index].queries

    @property
    def hidden_states(self) -> Tensor:
        """[T, dim]: the input of the attention, after its norm."""
        return self._block.activations[self.index].hidden_states

    @property
    def unrotated_keys(self) -> Tensor:
        """[kv_heads, T, head_dim], before RoPE."""
        if (rope := self.attention.spec.rope) is None:
            return self.keys
        rotation = self._block.rotations[rope]
        back = replace(rotation, freqs_cis=rotation.freqs_cis.reciprocal().to(self.keys.device))
        return back(self.keys.transpose(0, 1)[None])[0].transpose(0, 1)

    @property
    def sink_keys(self) -> Tensor:
        """[kv_heads, sinks, head_dim], of the document's first tokens. There are none before its first block."""
        if not (self.start and (count := self.model.config.resolved_eviction.sinks)):
            return self.keys[:, :0]
        return self._whole(self.cache.first(count)[0])

    def continuation(self, ids: Sequence[int], gap: int = 0) -> Activations:
        """Return this layer's activations for `ids`, if they came `gap` positions later. All layers share one pass."""
        return self._block.continuation(tuple(ids), gap)[self.index]

    @cached_property
    def _entries(self) -> list[Tensor]:
        return [self._whole(each) for each in self.cache.last(len(self.ids))]

    def _whole(self, entries: Tensor) -> Tensor:
        return _of_all_ranks(self.attention, _widened(self.cache, entries), self.attention.spec.n_kv_heads)


def _widened(cache: EvictingCache, entries: Tensor) -> Tensor:
    return unpack_entries(entries, cache.head_dim, torch.float32)


def _of_all_ranks(attention: Attention, x: Tensor, heads: int) -> Tensor:
    """From this rank's heads [own, T, D] to all. With fewer heads than ranks, several ranks hold the same one."""
    joined = attention.tp_group.all_gather(x.movedim(0, -1)).movedim(-1, 0)
    return joined[:: len(joined) // heads]

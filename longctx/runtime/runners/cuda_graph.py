"""The runner that replays decoding steps from a CUDA graph, which spares the host a launch for every kernel.

A graph repeats addresses and sizes, so all that changes between steps is in tensors that the host refills: the tokens,
their positions, the slots that they take, and the spans of slots that they see. On a GPU a cache has one slab, and a
graph lasts until one of those is replaced.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from longctx.cache import KVBatch, StateBatch
from longctx.cache.state import Recurrence
from longctx.kernels.attention import has_span_kernel, span_attention
from longctx.kernels.cuda_graph import capture
from longctx.kernels.kv import by_head_group, take_heads
from longctx.kernels.pages import SLOTS, PagedKV
from longctx.layout import Layout, Phase
from longctx.runtime.fusion import why_altered
from longctx.runtime.interface import CausalModel
from longctx.runtime.runners.eager import Runner
from longctx.runtime.step import Step
from longctx.system.hardware import DTYPE_NAMES

log = logging.getLogger(__name__)


class CudaGraphRunner(Runner):
    """The model's weights and modules must stay as they are while this lives."""

    def __init__(self, model: CausalModel) -> None:
        super().__init__(model)
        self._graph: _Graph | None = None
        self._obstacle = _why_not_capturable(model)
        self.can_capture = not self._obstacle
        if self._obstacle:
            _warn_once(self.explain())

    @property
    def is_captured(self) -> bool:
        return self._graph is not None and self._graph.replay is not None

    def explain(self) -> str:
        return (
            f"model.cuda_graph=true has no effect: {self._obstacle}."
            if self._obstacle
            else "Decoding replays a CUDA graph."
        )

    def _hidden_states(self, step: Step, layout: Layout) -> Tensor:
        caches = step.caches()
        if not self._repeats(step, caches):
            return super()._hidden_states(step, layout)
        like = step.ids.new_empty(0, dtype=self.model.compute_dtype)
        pages = [cache.extend(step.counts, like) for cache in caches if isinstance(cache, KVBatch)]
        views = [kv for layer in pages for sequence in layer for kv in sequence]
        if self._graph is None or self._graph.tables != [kv.table for kv in views]:
            self._graph = _Graph(self.model, caches, pages, layout)
        return self._graph.run(step.ids, layout, views, caches)

    def _repeats(self, step: Step, caches: Sequence[Any]) -> bool:
        """Return whether the step launches the same kernels as the next one will."""
        if self.model.training or torch.is_autocast_enabled("cuda"):
            _warn_once("model.cuda_graph=true has no effect: the model is in training mode or under autocast.")
            return False
        groups = [group for cache in caches if isinstance(cache, KVBatch) for group in cache.caches[0].groups]
        settled = max((group.sinks + (group.window or 0) for group in groups if group.sinks), default=1)
        shortest = min(sequence.length for sequence in step.sequences)
        return step.phase is Phase.DECODE and max(step.counts) == 1 and shortest >= settled


class _StaticKV:
    """Stands in for a `KVBatch` and its view. It reads each cache's slots from the GPU."""

    def __init__(self, sequences: Sequence[Sequence[PagedKV]], slots: Tensor) -> None:
        self._sequences = sequences
        self._slots = slots.unflatten(0, (len(sequences), -1))  # the first slot seen, one past the last, the new one

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> "_StaticKV":
        for row, entries in enumerate(torch.stack([k, v], 1).squeeze(2).split(1)):
            for kv, slots in zip(self._sequences[row], self._slots[row], strict=True):
                new = take_heads(entries, kv.group.heads) if len(self._sequences[row]) > 1 else entries
                kv.table.slabs[0].index_copy_(SLOTS, slots[2:].long(), new[0, :, :, None])
        return self

    def attend(self, q: Tensor, backend: str, dropout: float = 0.0) -> Tensor:
        def of_row(row: int) -> Tensor:
            def of_group(index: int, q: Tensor) -> Tensor:
                (table, _, (_, window, sinks), _), span = self._sequences[row][index], self._slots[row, index, None, :2]
                entries = table.slabs[0]
                if window and sinks:  # the kernel reads one span
                    seen = entries.index_select(SLOTS, span[0, :1] + torch.arange(window, device=q.device))
                    entries = torch.cat([table.first_slots(sinks), seen], SLOTS)
                    span = torch.arange(2, dtype=span.dtype, device=q.device)[None] * (sinks + window)
                keys, values = entries.transpose(1, 2).split(1)
                return span_attention(q, keys, values, span)

            return by_head_group(of_group, q[row, None], [kv.group for kv in self._sequences[row]])

        return torch.cat([of_row(row) for row in range(len(q))])


class _StaticState:
    """Stands in for a `StateBatch`. A replay reads the next step's states where it read this one's."""

    def __init__(self, batch: StateBatch) -> None:
        self._states = [state.clone() for state in batch.stacked()]

    def copy_from(self, batch: StateBatch) -> None:
        self._write(batch.stacked())

    def copy_to(self, batch: StateBatch) -> None:
        batch.replace([state.clone() for state in self._states])

    def scan(self, recurrence: Recurrence, layout: Layout, *inputs: Tensor) -> Tensor:
        out, *states = recurrence(*inputs, *self._states)
        self._write(states)
        return out

    def _write(self, states: Sequence[Tensor]) -> None:
        for static, state in zip(self._states, states, strict=True):
            static.copy_(state)


class _Graph:
    """The steps over one set of slabs. The first runs as usual, which compiles its kernels."""

    def __init__(
        self, model: CausalModel, caches: Sequence[Any], pages: list[list[list[PagedKV]]], layout: Layout
    ) -> None:
        self.tables = [kv.table for layer in pages for sequence in layer for kv in sequence]
        self._ids, positions = layout.positions.new_empty(2, len(layout.counts), 1)
        self._slots = positions.new_empty(len(self.tables), 3, dtype=torch.int32)
        static = map(_StaticKV, pages, self._slots.split([sum(map(len, layer)) for layer in pages]))
        self._caches = [next(static) if isinstance(cache, KVBatch) else _StaticState(cache) for cache in caches]
        self._model, self._layout = model, replace(layout, positions=positions)
        self._hidden: Tensor | None = None
        self.replay: Callable[[], None] | None = None

    def run(self, ids: Tensor, layout: Layout, views: Sequence[PagedKV], caches: Sequence[Any]) -> Tensor:
        self._ids.copy_(ids[:, None])
        self._layout.positions.copy_(layout.positions)
        self._slots.copy_(torch.tensor(list(map(_slots_of, views)), dtype=torch.int32), non_blocking=True)
        pairs = zip(self._caches, caches, strict=True)
        states = [(static, batch) for static, batch in pairs if isinstance(static, _StaticState)]
        for static, batch in states:
            static.copy_from(batch)
        if (hidden := self._hidden) is None:
            hidden = self._hidden = self._forward()
        else:
            self.replay = self.replay or capture(lambda: hidden.copy_(self._forward()), ids.device)
            self.replay()
        for static, batch in states:
            static.copy_to(batch)
        return hidden.clone()

    def _forward(self) -> Tensor:
        return self._model.hidden_states(self._ids, self._layout, self._caches)


def _slots_of(kv: PagedKV) -> tuple[int, int, int]:
    stop = kv.length - kv.table.start
    return max(stop - (kv.group.window or stop), 0), stop, stop - 1


def _why_not_capturable(model: CausalModel) -> str:
    config, dtype = model.config, model.compute_dtype
    if model.device.type != "cuda":
        return f"the model is on {model.device}"
    if config.backend not in ("auto", "triton"):
        return f"it attends with a Triton kernel, and model.backend is {config.backend}"
    if not config.has_uniform_steps:
        return (
            "steps differ under Beacon, experts, routers, eviction, sparse or top-k attention, dynamic RoPE, LongRoPE"
        )
    # A graph would keep the memory of each weight's converted copy for good, and `_StaticKV` converts no entry.
    if config.is_quantized or model.head.weight.dtype != dtype:
        return "the weights are not in the dtype of the arithmetic (model.quantization, model.dtype)"
    if config.resolved_cache_dtype not in ("auto", DTYPE_NAMES.get(dtype)):
        return "the KV cache is not in the dtype of the arithmetic (model.cache_dtype)"
    if not all(map(_is_plain, model.modules())):
        return "a module is hooked, compiled, sharded or on another device, or has an adapter that is not merged"
    head_dims = {getattr(layer, "head_dim", None) for layer in model.new_sequence().layers}
    if not all(has_span_kernel(model.device, dtype, head_dim) for head_dim in head_dims if head_dim):
        return "the Triton kernel for attention cannot run here"
    return ""


@lru_cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _is_plain(module: nn.Module) -> bool:
    """A replay runs no Python, so it would miss what a hook, an adapter or a sharded module does there."""
    is_ours = type(module).__module__.startswith(("longctx.models.", "torch.nn.modules."))
    return is_ours and not why_altered(module) and module._compiled_call_impl is None

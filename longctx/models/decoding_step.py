"""Decoding steps. With `model.cuda_graph` they replay a CUDA graph, which spares the host a launch for every kernel.

A graph repeats addresses and sizes, so all that changes between steps is in tensors that the host refills: the tokens,
their positions, the slots that they take in the caches, and the spans of slots that they see.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from longctx.kernels.attention import has_span_kernel
from longctx.kernels.cuda_graph import capture
from longctx.models.cache import Cache, NextSlots
from longctx.models.layers import is_hooked
from longctx.models.layout import DeviceSlots, Layout, Phase
from longctx.system.hardware import DTYPE_NAMES

if TYPE_CHECKING:
    from longctx.models.base import LanguageModel

log = logging.getLogger(__name__)


class DecodingStep:
    """The model's weights and modules must stay as they are while this lives."""

    def __init__(self, model: "LanguageModel", cache: Cache) -> None:
        self._model, self._cache = model, cache
        reason = _why_not_capturable(model) if model.config.cuda_graph else ""
        if reason:
            _warn_once(reason)
        self._can_capture = model.config.cuda_graph and not reason
        self._graph: _Graph | None = None
        self._lengths: list[int] = []  # the cache's own list, which any other call replaces

    @property
    def is_captured(self) -> bool:
        return self._graph is not None and self._graph.replay is not None

    @torch.no_grad()
    def __call__(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """From `ids` [B, 1] to the logits [B, V]. The mask [B, 1] is on the host."""
        model, cache = self._model, self._cache
        if cache.lengths is not self._lengths:
            self._graph = None
        if (slots := self._next_slots(attention_mask)) is None:
            self._graph = None
            return model(ids, attention_mask, cache=cache)[:, 0]
        with cache.used_by(model.config):
            layout = Layout.of(ids, None, None, cache, Phase.DECODE)
            cache.begin_write()
            self._graph = self._graph or _Graph(model, cache, layout, slots)
            logits = self._graph.run(ids, layout, slots)
            for layer in cache.layers:
                layer.finish_step()
            layout.advance(cache, None)
        self._lengths = cache.lengths
        return logits

    def _next_slots(self, attention_mask: Tensor | None) -> NextSlots | None:
        """None if this step needs the model's own call, as one with padding does, or one at which a cache grows."""
        model, cache = self._model, self._cache
        if not self._can_capture or not cache.lengths or not (attention_mask is None or attention_mask.all()):
            return None
        if model.training or torch.is_autocast_enabled("cuda"):
            _warn_once("the model is in training mode or under autocast")
            return None
        if max(cache.positions) == model.config.position_limit:
            return None
        slots, dtype = NextSlots(), model.compute_dtype
        for layer in cache.layers:
            if (own := layer.next_slots(cache.positions, dtype)) is None:
                return None
            slots |= own
        if not self._graph and not all(has_span_kernel(model.device, dtype, layer.spec.head_dim) for layer in slots):
            _warn_once("the Triton kernel for attention cannot run here")
            return None
        return slots


class _Graph:
    """The steps over one set of the cache's buffers. The first runs as usual, which compiles its kernels."""

    def __init__(self, model: "LanguageModel", cache: Cache, layout: Layout, slots: NextSlots) -> None:
        self._model, self._caches, batch = model, cache.layers, len(layout.pasts)
        self._ids, self._positions = layout.positions.new_empty(2, batch, 1)
        self._spans = layout.positions.new_empty(len(slots), batch, 2, dtype=torch.int32)
        self._slots = layout.positions.new_empty(len(slots), batch)
        on_device = dict(zip(slots, map(DeviceSlots, self._spans, self._slots), strict=True))
        self._layout = replace(layout, positions=self._positions, slots=on_device)
        self._logits: Tensor | None = None
        self.replay: Callable[[], None] | None = None

    def run(self, ids: Tensor, layout: Layout, slots: NextSlots) -> Tensor:
        self._ids.copy_(ids)
        self._positions.copy_(layout.positions)
        table = torch.tensor(list(slots.values()))
        self._spans.copy_(table[..., :2].int(), non_blocking=True)
        self._slots.copy_(table[..., 2].contiguous(), non_blocking=True)
        if (logits := self._logits) is None:
            logits = self._logits = self._forward()
        else:
            self.replay = self.replay or capture(lambda: logits.copy_(self._forward()), ids.device)
            self.replay()
        return logits.clone()

    def _forward(self) -> Tensor:
        return self._model.head(self._model.hidden_states(self._ids, self._layout, self._caches))[:, 0]


def _why_not_capturable(model: "LanguageModel") -> str:
    config, dtype = model.config, model.compute_dtype
    if model.device.type != "cuda":
        return f"the model is on {model.device}"
    if config.backend not in ("auto", "triton"):
        return f"it attends with a Triton kernel, and model.backend is {config.backend}"
    if not config.has_uniform_steps:
        return "steps differ from each other under Beacon, routers, top-k attention, dynamic RoPE and LongRoPE"
    # Such weights and caches are converted for each call, and a graph would keep the memory of the copies for good.
    if config.is_quantized or model.embedding.weight.dtype != dtype:
        return "the weights are not in the dtype of the arithmetic (model.quantization, model.dtype)"
    if config.resolved_cache_dtype not in ("auto", DTYPE_NAMES.get(dtype)):
        return "the KV cache is not in the dtype of the arithmetic (model.cache_dtype)"
    if not all(map(_is_plain, model.modules())):
        return "a module is hooked, compiled, sharded or on another device, or has an adapter that is not merged"
    return ""


@lru_cache
def _warn_once(reason: str) -> None:
    log.warning("model.cuda_graph=true has no effect: %s.", reason)


def _is_plain(module: nn.Module) -> bool:
    """A replay runs no Python, so it would miss what a hook, an adapter or a sharded module does there."""
    is_ours = type(module).__module__.startswith(("longctx.models.", "torch.nn.modules."))
    return is_ours and not is_hooked(module) and module._compiled_call_impl is None

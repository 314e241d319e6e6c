"""Context parallelism: each rank holds a slice of every sequence.

To a slice, the slices before it are what a cache is to a chunk: the past. So the model runs as it always does, on
caches that fetch that past from the other ranks, with gradients. Every rank uses the result of every collective, if
only times zero, because all of them have to join it again in the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longctx import kernels
from longctx.config.arithmetic import ceil_div
from longctx.data.batches import Batch
from longctx.kernels import Backend
from longctx.models.attention_spec import AttentionSpec
from longctx.models.base import LanguageModel
from longctx.models.cache import Cache, KVCache, KVView, RecurrentState
from longctx.models.layout import Layout
from longctx.sharding.collectives import all_gather_with_partial_grad


class _ContextParallelKV(KVCache):
    """Gathers the keys and values of the earlier slices or, under a window, only their edges."""

    def __init__(self, spec: AttentionSpec, mesh: DeviceMesh) -> None:
        super().__init__(spec)
        self._mesh = mesh

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> KVView:
        own = torch.stack([k, v])
        edges = all_gather_with_partial_grad(own[:, :, -(self.window or k.shape[1]) :], self._mesh)
        earlier = edges[: self._mesh.get_local_rank()].movedim(0, 2).flatten(2, 3)
        if self.window is not None:
            earlier = earlier[:, :, -self.window :]
        keys, values = torch.cat([earlier, own], 2)
        return KVView(keys, values, layout.rows([earlier.shape[2]] * len(k)), self.window)


class _ContextParallelState(RecurrentState):
    """Retention is linear in its incoming state, so all ranks start from zero and add that state's part later."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh

    def retain(
        self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, backend: Backend, autotune: bool = False
    ) -> Tensor:
        out, state = kernels.gated_retention(q, k, v, log_gate, None, backend, autotune)
        decay = log_gate.cumsum(1).exp()
        summaries = all_gather_with_partial_grad(torch.cat([state.flatten(2), decay[:, -1, :, None]], 2), self._mesh)
        incoming = 0 * summaries[0, ..., :-1]
        for summary in summaries[: self._mesh.get_local_rank()]:
            incoming = summary[..., -1:] * incoming + summary[..., :-1]
        return out + torch.einsum("bthk,bhkv->bthv", q * decay[..., None], incoming.view(state.shape)).to(out.dtype)


def local_slice(model: LanguageModel, batch: Batch, mesh: DeviceMesh) -> dict[str, Any]:
    """The arguments of `model.loss` for this rank's slice. A length that does not divide is padded."""
    rows, length = batch["input_ids"].shape
    size = ceil_div(length, mesh.size())
    start, fill = size * mesh.get_local_rank(), {"input_ids": 0, "targets": kernels.IGNORE, "document_ids": -1}
    # Padding is on the right, where it needs no mask.
    padded = {
        name: F.pad(batch[name], (0, size * mesh.size() - length), value=fill[name]) for name in fill if name in batch
    }

    layers = model.layer_caches()
    cache = Cache(
        [
            _ContextParallelKV(each.spec, mesh) if isinstance(each, KVCache) else _ContextParallelState(mesh)
            for each in layers
        ]
    )
    cache.positions = [start] * rows
    if (documents := padded.get("document_ids")) is not None:
        same = documents[:, :start] == documents[:, start, None]
        cache.positions = same.flip(1).cumprod(1).sum(1).tolist()
    return {name: x[:, start : start + size] for name, x in padded.items()} | {"cache": cache}

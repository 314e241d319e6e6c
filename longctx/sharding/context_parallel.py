"""Context parallelism: each rank holds two slices of every sequence.

Of 2N slices, rank r has slice r and slice 2N - 1 - r. An early slice sees few keys and a late one many, so all ranks
attend to as many. The model takes the two as rows of one batch: the early slices of all sequences, then the late ones.

To a slice, the slices before it are what a cache is to a chunk: the past. So the model runs as it always does, with
stand-ins for `KVBatch` and `StateBatch` that fetch that past from the other ranks, with gradients. A late slice always
has a past, so every rank uses the result of every collective, and joins it again in the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longctx import kernels
from longctx.cache import KVCache
from longctx.config.arithmetic import ceil_div
from longctx.data.batches import Batch
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.kv import DenseKVView
from longctx.kernels.pages import HeadGroup
from longctx.kernels.transfer import to_host
from longctx.layout import Layout
from longctx.models.base import LanguageModel
from longctx.models.layers.slices import Rule, Slices
from longctx.sharding.collectives import all_gather_with_partial_grad


def _own_slices(mesh: DeviceMesh) -> tuple[int, int]:
    return mesh.get_local_rank(), 2 * mesh.size() - 1 - mesh.get_local_rank()


def _all_slices(x: Tensor, mesh: DeviceMesh) -> list[Tensor]:
    """From each rank's [2B, ...] to the 2N slices' [B, ...], in order."""
    early, late = zip(*(each.chunk(2) for each in all_gather_with_partial_grad(x, mesh).unbind()), strict=True)
    return [*early, *reversed(late)]


class _ContextParallelKV:
    """Gathers the keys and values of the other slices or, under a window, only their edges."""

    def __init__(self, group: HeadGroup, mesh: DeviceMesh) -> None:
        self._group, self._mesh, self.window = group, mesh, group.window

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> DenseKVView:
        own, places, (rows, size) = torch.stack([k, v], 2), _own_slices(self._mesh), k.shape[:2]
        edges = _all_slices(own[:, -(self.window or size) :], self._mesh)
        if self.window is None:  # the two slices of a single sequence read one copy
            entries = torch.cat(edges[: places[1] + 1], 1).expand(2, -1, -1, -1, -1, -1).flatten(0, 1)
            starts = [place * size for place in places]
        else:
            reach = ceil_div(self.window, size)
            pasts = [edges[max(place - reach, 0) : place] for place in places]
            seen = [torch.cat([*past, part], 1) for past, part in zip(pasts, own.chunk(2), strict=True)]
            starts = [each.shape[1] - size for each in seen]
            entries = torch.cat([F.pad(seen[0], (0, 0, 0, 0, 0, 0, 0, starts[1] - starts[0])), seen[1]])
        keys, values = entries.unbind(2)
        seen_by_row = layout.rows([start for start in starts for _ in range(rows // 2)])
        return DenseKVView(keys, values, seen_by_row, [self._group])


class _ContextParallelState(Slices):
    """A rule is affine in its incoming state, so all slices start from zero and add that state's part later."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._places = mesh, _own_slices(mesh)

    def preceding(self, x: Tensor, count: int, past: Tensor | None) -> Tensor:
        edges, zeros = _all_slices(x[:, -count:], self._mesh), x.new_zeros(len(x) // 2, count, x.shape[2])
        return torch.cat([torch.cat([zeros, *edges[:place]], 1)[:, -count:] for place in self._places])

    def retain(self, rule: Rule, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        q, *_, log_gate = inputs
        (out, written), decay = rule(*inputs, None), log_gate.cumsum(1).exp()
        incoming = self._incoming(written.flatten(2), decay[:, -1, :, None], torch.mul).view(written.shape)
        return _with_incoming(out, q * decay[..., None], incoming), written

    def scan_affine(self, rule: Rule, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Further value features, which start as the identity and get no values, trace what becomes of a state."""
        q, k, v, *gates = inputs
        (rows, _, heads, key_dim), value_dim = k.shape, v.shape[3]
        identity = F.pad(torch.eye(key_dim, dtype=accumulator_dtype(q), device=q.device), (value_dim, 0))
        results = rule(q, k, F.pad(v, (0, key_dim)), *gates, identity.expand(rows, heads, -1, -1))
        (out, reads), (written, transition) = (x.split([value_dim, key_dim], -1) for x in results)
        return _with_incoming(out, reads, self._incoming(written, transition, torch.matmul)), written

    def whole(self, x: Tensor) -> Tensor:
        return torch.cat(_all_slices(x, self._mesh)[: self._places[1] + 1], 1)

    def own(self, x: Tensor) -> Tensor:
        slices = x.chunk(self._places[1] + 1, 1)
        return torch.cat([slices[place] for place in self._places])

    def _incoming(self, written: Tensor, transition: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the state before each row, if a slice turns a state into product(transition, state) + written."""
        width, summaries = written.shape[-1], _all_slices(torch.cat([written, transition], -1), self._mesh)
        entering = [torch.zeros_like(summaries[0][..., :width])]
        with torch.autocast(written.device.type, enabled=False):  # bf16 would round slow decays to 1
            for summary in summaries[: self._places[1]]:
                entering.append(product(summary[..., width:], entering[-1]) + summary[..., :width])
        return torch.cat([entering[place] for place in self._places])


def _with_incoming(out: Tensor, reads: Tensor, incoming: Tensor) -> Tensor:
    return out + torch.einsum("bthk,bhkv->bthv", reads.to(incoming.dtype), incoming).to(out.dtype)


def local_slices(model: LanguageModel, batch: Batch, mesh: DeviceMesh) -> dict[str, Any]:
    """The arguments of `model.loss` for this rank's slices. A length that does not divide is padded."""
    rows, length = batch["input_ids"].shape
    size = ceil_div(length, 2 * mesh.size())
    starts, padding = [place * size for place in _own_slices(mesh)], 2 * mesh.size() * size - length
    targets, documents = to_host(batch["targets"], batch.get("document_ids"))
    if documents is None and padding:  # as a document of its own, the padding needs no further positions
        documents = torch.zeros(rows, length, dtype=torch.long)

    def own(x: Tensor, fill: int) -> Tensor:
        """Padding is on the right, where it needs no mask."""
        padded = F.pad(x, (0, padding), value=fill)
        return torch.cat([padded[:, start : start + size] for start in starts])

    def positions(start: int) -> list[int]:
        if documents is None:
            return [start] * rows
        padded = F.pad(documents, (0, padding), value=-1)
        return (padded[:, :start] == padded[:, start, None]).flip(1).cumprod(1).sum(1).tolist()

    caches = [
        _ContextParallelKV(each.groups[0], mesh) if isinstance(each, KVCache) else _ContextParallelState(mesh)
        for each in model.new_sequence().layers
    ]
    assert targets is not None
    return {
        "input_ids": own(batch["input_ids"], 0),
        "targets": own(targets, kernels.IGNORE),
        "document_ids": None if documents is None else own(documents, -1),
        "pasts": [position for start in starts for position in positions(start)],
        "caches": caches,
    }

"""Attention over a compressed past. The windows are a loop in here, so that a layer is called once for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from longctx import kernels
from longctx.cache import CacheDtype
from longctx.kernels.attention import masked_attention
from longctx.kernels.transfer import int32_like
from longctx.layout import Layout, pack_rows, pad_rows
from longctx.models.beacon.cache import BeaconBatch, BeaconCache
from longctx.models.beacon.plan import SlotLayout, WindowStep
from longctx.models.layers import Attention, Linear, Rotations, split_heads
from longctx.models.llama.beacon_config import BEACON
from longctx.models.splits import Splits

_Rounding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class BeaconAttention(Attention):
    fused_form = Attention.fused_form  # the model offers the kernel only the steps without a beacon

    def add_beacon_projections(self, names: Sequence[str]) -> None:
        for name in names:
            base = getattr(self, f"{name}_proj")
            beacon_proj = Linear(base.in_features, base.out_features, self.backend, base.bias is not None)
            self.add_module(f"{BEACON}{name}_proj", beacon_proj)

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, cache: Any = None) -> Tensor:
        assert isinstance(layout, SlotLayout)
        q, k, v = (split_heads(self._project(name, x, layout), self.spec.head_dim) for name in "qkv")
        q, k = self.encode_queries(q, rotations), self.encode_keys(k, rotations)
        if layout.groups:
            assert cache is None or isinstance(cache, BeaconBatch)
            out = self._by_window(q, k, v, layout, cache)
        elif cache is None:
            out = kernels.attention(q, k, v, layout.rows(), backend=self.backend)
        else:
            q, k, v = (pack_rows(each, layout.counts)[None] for each in (q, k, v))
            out = pad_rows(cache.update(k, v, layout).attend(q, self.backend)[0], layout.counts, x.shape[1])
        return self._project("o", out.flatten(2), layout)

    def new_cache(self, dtype: CacheDtype) -> BeaconCache:
        return BeaconCache(self.spec.head_groups(self.tp_group), self.spec.head_dim, dtype)

    def splits(self) -> Splits:
        splits = super().splits()
        return splits | {f"{BEACON}{name}_proj": splits[f"{name}_proj"] for name in "qkvo"}

    def _project(self, name: str, x: Tensor, layout: SlotLayout) -> Tensor:
        out, beacon_proj = getattr(self, f"{name}_proj")(x), getattr(self, f"beacon_{name}_proj", None)
        # In training the beacon projection runs even on no beacon, since every rank must have a gradient for it.
        if beacon_proj is None or not (len(layout.beacons[0]) or torch.is_grad_enabled()):
            return out
        put = out.index_put if torch.is_grad_enabled() else out.index_put_
        return put(layout.beacons, beacon_proj(x[layout.beacons]))

    def _by_window(self, q: Tensor, k: Tensor, v: Tensor, layout: SlotLayout, cache: BeaconBatch | None) -> Tensor:
        # A quantized cache rounds what one window leaves to the next, whether or not a call ends between them.
        outputs, rounded = {}, _unchanged if cache is None else cache.rounded
        k, v = rounded(k, v)
        for rows, steps in layout.groups.items():
            inputs = [x if len(rows) == len(x) else x[int32_like(x, list(rows))] for x in (q, k, v)]
            sizes = [step.slots for step in steps]
            *parts, (padding, *_) = zip(*(x.split([*sizes, q.shape[1] - sum(sizes)], 1) for x in inputs), strict=True)
            held = cache.read(rows, q.dtype) if cache and steps and steps[0].held else (inputs[1], inputs[2])
            attended = []
            for step, (queries, keys, values) in zip(steps, parts, strict=True):
                out, held = self._window(step, queries, keys, values, held, rounded)
                attended.append(out)
            if cache and steps:
                cache.replace(rows, *held)
            outputs[rows] = torch.cat([*attended, torch.zeros_like(padding)], 1)
        joined = torch.cat(list(outputs.values()))
        return joined if len(outputs) == 1 else joined[int32_like(q, list(sum(outputs, ()))).argsort()]

    def _window(
        self, step: WindowStep, q: Tensor, k: Tensor, v: Tensor, held: tuple[Tensor, Tensor], rounded: _Rounding
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if step.held:
            keys, values = rounded(*step.opening(*held)) if step.opening else held
            k, v = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        if step.beacon_mask is None:
            out = kernels.attention(q, k, v, backend=self.backend)
        else:
            count = len(step.beacon_mask)
            raw = kernels.attention(q[:, :-count], k[:, :-count], v[:, :-count], backend=self.backend)
            out = torch.cat([raw, masked_attention(q[:, -count:], k, v, step.beacon_mask)], 1)
        return out, rounded(*step.closing(k, v)) if step.closing else (k, v)


def _unchanged(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return keys, values

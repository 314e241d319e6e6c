"""A Llama-style decoder with windowed heads, and with upper caches that a prompt fills from a middle layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat, zip_longest
from operator import add, sub
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.sink_attention import sink_attention
from longctx.models.cache import HeadSplit, KVCache, LayerCache, SplitHeadCache
from longctx.models.config import CacheDtype
from longctx.models.costs import Costs, StepReads, attention_flops
from longctx.models.layers import Linear, split_heads
from longctx.models.layout import Layout
from longctx.models.llama.compression_config import FILL, CompressionConfig
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.model import Attention, Layer, Llama
from longctx.models.lora import projections
from longctx.models.rope import Rotation, Rotations
from longctx.models.splits import Splits, TensorParallelGroup


class CompressedAttention(Attention):
    """It has the source model's arithmetic for each head. Which keys a head sees is up to its cache."""

    def add_fill(self, dim: int) -> None:
        self.fill_k_proj = Linear(dim, self.spec.kv_dim, self.backend, bias=True)
        self.fill_v_proj = Linear(dim, self.spec.kv_dim, self.backend, bias=True)

    def fill(self, normed: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | SplitHeadCache) -> None:
        """Cache the keys and values that the fill predicts from the stream that enters the split."""
        k, v = (split_heads(each(normed), self.spec.head_dim) for each in (self.fill_k_proj, self.fill_v_proj))
        k = k if self.spec.qk_norm_eps is None else self.k_norm(k)
        cache.update(k if rotation is None else rotation(k), v, layout)


class CompressedLayer(Layer):
    attention_class = CompressedAttention


class _Uncached(NamedTuple):
    """Stands in for a `SplitHeadCache` in a call that has no cache."""

    heads: HeadSplit
    settings: CompressionConfig

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, backend: Backend, dropout: float) -> Tensor:
        full = partial(kernels.attention, rows=layout.rows(), backend=backend)
        windowed = partial(
            sink_attention, rows=layout.rows(), window=self.settings.window, sinks=self.settings.sinks, backend=backend
        )
        return self.heads.attend(q, k, v, full, windowed)


class CompressedLlama(Llama):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        assert config.compression is not None
        self.settings, self.tp_group = config.compression, TensorParallelGroup()
        self.model.layers = nn.ModuleList(CompressedLayer(config, spec) for spec in config.attention_specs)
        self.split_layer = self.settings.split or config.n_layers
        for attention in self._filled_attentions():
            attention.add_fill(config.dim)
        self.exact_tail = self.settings.tail if self.settings.split else 0

    def run_decoder(self, x: Tensor, layout: Layout, rotations: Rotations, caches: Sequence[Any] | None) -> Tensor:
        if caches is not None:
            return super().run_decoder(x, layout, rotations, caches)
        stand_ins = [heads and _Uncached(heads, self.settings) for heads in self._head_splits()]
        return self.run_layers(self.model.layers, x, layout, rotations, caches=stand_ins)

    def prefill_boundaries(self, length: int) -> list[int]:
        if not self.exact_tail or self.config.depends_on_call_length:
            return super().prefill_boundaries(length)
        filled = length - self.exact_tail
        return [*super().prefill_boundaries(filled), filled] if filled > 0 else []

    def fill_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """A document's first tokens have huge activations, which no fit predicts, so they run all layers."""
        if not self.exact_tail:
            return super().fill_cache(ids, layout, caches)
        starts, pasts = [0] * len(ids), layout.pasts
        for sizes in zip_longest(*layout.documents, fillvalue=0):
            exact = [min(max(self.settings.sinks - past, 0), size) for past, size in zip(pasts, sizes, strict=True)]
            for run, counts in ((self.hidden_states, exact), (self._fill, list(map(sub, sizes, exact)))):
                if any(counts):
                    part, columns = layout.part(starts, counts, pasts)
                    run(ids.gather(1, columns), part, caches)
                    starts, pasts = list(map(add, starts, counts)), list(map(add, pasts, counts))
            pasts = [0] * len(ids)
        return None

    def layer_caches(self, dtype: CacheDtype = "auto") -> list[LayerCache]:
        window, sinks = self.settings.window, self.settings.sinks
        layers = zip(self.config.attention_specs, self._head_splits(), strict=True)
        return [
            SplitHeadCache(spec, dtype, heads, window, sinks) if heads else KVCache(spec, dtype)
            for spec, heads in layers
        ]

    def splits(self) -> Splits:
        base = super().splits()
        return base | {f"*.{FILL}{name}_proj": base[f"*.self_attn.{name}_proj"] for name in "kv"}

    def costs(self, context: int) -> Costs:
        flops = []
        for spec, heads in zip(self.config.attention_specs, self._head_splits(), strict=True):
            share = len(heads.windowed) / spec.n_kv_heads if heads else 0
            windowed = attention_flops(spec.q_dim, context, self.settings.sinks + self.settings.window)
            flops.append(share * windowed + (1 - share) * attention_flops(spec.q_dim, context, spec.window))
        upper = tuple(f"model.layers.{index}." for index in range(self.split_layer, self.config.n_layers))
        skips = tuple(name for name in projections(self) if name.startswith(upper))
        return replace(
            super().costs(context),
            mixing_flops=sum(flops),
            prefill_skips=skips,
            prefill_skipped_flops=sum(flops[self.split_layer :]),
        )

    def step_reads(self, batch: int) -> StepReads:
        return StepReads(dict.fromkeys((name for name, _ in self.named_modules() if FILL in name), 0.0))

    def _fill(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        x = self.embed(ids)
        rotations = self.rotations(layout, x)
        x = self.run_layers(self.model.layers[: self.split_layer], x, layout, rotations, caches=caches)
        normed = kernels.rms_norm(x, None, self.config.norm_eps, self.config.backend)
        for attention, cache in zip(self._filled_attentions(), caches[self.split_layer :], strict=True):
            attention.fill(normed, layout, rotations.get(attention.spec.rope_theta), cache)

    def _filled_attentions(self) -> list[CompressedAttention]:
        return [cast(CompressedAttention, layer.self_attn) for layer in self.model.layers[self.split_layer :]]

    def _head_splits(self) -> list[HeadSplit | None]:
        """This rank's KV heads in each layer, or None where none is windowed. A sliding layer is left as it is."""
        total, group = self.config.kv_heads, self.tp_group
        first, splits = group.rank * total // group.size, list[HeadSplit | None]()
        own = range(max(total // group.size, 1))
        for window, full in zip(self.config.windows, self.settings.full_heads or repeat(range(total)), strict=False):
            windowed = [] if window else [head for head in own if first + head not in full]
            splits.append(HeadSplit([head for head in own if head not in windowed], windowed) if windowed else None)
        return splits

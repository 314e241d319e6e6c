"""The Llama-style decoder with beacons. They enter after the embedding and leave before the head."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from longctx.config.arithmetic import ceil_div
from longctx.kernels import IGNORE
from longctx.models.beacon.attention import BeaconAttention
from longctx.models.beacon.cache import CompressedCache, Cursors
from longctx.models.beacon.plan import plan_call
from longctx.models.beacon.windows import Cursor, Segment, WindowSchedule
from longctx.models.cache import CacheSize, LayerCache
from longctx.models.config import CacheDtype
from longctx.models.costs import Costs, StepReads
from longctx.models.layers import Embedding
from longctx.models.layout import Layout
from longctx.models.llama.beacon_config import BEACON
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.model import Layer, Llama
from longctx.models.rope import Rotations
from longctx.models.splits import Splits

_MIN_PREFILL_CHUNK = 1024


class RatioWarning(UserWarning):
    """A window is compressed at a ratio that the beacons were not trained for."""


class BeaconLayer(Layer):
    attention_class = BeaconAttention


class BeaconLlama(Llama):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        assert config.beacon is not None
        self.beacon = config.beacon
        self.eval_config = config.beacon  # a run may validate at other ratios than it trains at
        self.ratios_drawn: set[int] = set()  # in training, for the checkpoint to record
        self.model.layers = nn.ModuleList(BeaconLayer(config, spec) for spec in config.attention_specs)
        self.model.beacon_embed_tokens = Embedding(1, config.dim)
        windows = max(self.beacon.parallel_window, ceil_div(_MIN_PREFILL_CHUNK, self.beacon.window))
        self.prefill_chunk_size = windows * self.beacon.window

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        schedule, cursors = self._schedule(self.training and caches is None), caches[-1] if caches else Cursors()
        before = cursors.rows or [Cursor()] * len(ids)
        rows = [self._segments(schedule, cursor, layout, row) for row, cursor in enumerate(before)]
        plan = plan_call(self.config, rows, [cursor.held for cursor in before], ids, self.compute_dtype)
        if caches:
            cursors.rows = [
                segments[-1].after if segments else cursor for segments, cursor in zip(rows, before, strict=True)
            ]
            entries = cursors.entries_needed(schedule, layout.reached)
            for cache in caches[:-1]:
                cache.reserve_entries(entries)

        x = self.model.embed_tokens(ids.gather(1, plan.sources)).to(self.compute_dtype)
        beacon = self.model.get_submodule("beacon_embed_tokens")(ids.new_zeros(1)).to(x.dtype)
        x = x.index_put(plan.layout.beacons, beacon)
        rotations: Rotations = {self.config.rope_theta: plan.rotation}
        if plan.layout.groups:  # the fused step knows nothing of a window that closes
            x = self.run_layers(self.model.layers, x, plan.layout, rotations, caches=caches)
        else:
            x = self.run_decoder(x, plan.layout, rotations, caches)
        return self.model.norm(x.take_along_dim(plan.places[..., None], 1))

    def mask_targets(
        self, targets: Tensor, attention_mask: Tensor | None = None, document_ids: Tensor | None = None
    ) -> Tensor:
        """Appended beacons have no part in a document's first window, so training does not score it."""
        if not self.training or self.beacon.interleaves:
            return targets
        layout = Layout.of(targets, attention_mask, document_ids, None)
        first = layout.restore((layout.positions < self.beacon.window).expand_as(targets)[..., None])
        return targets.masked_fill(first[..., 0], IGNORE)

    def adaptation_to(self, length: int) -> int:
        return 0 if self.eval_config.headroom is None else self._schedule(False).ratio_for(Cursor(), length)

    def layer_caches(self, dtype: CacheDtype = "auto") -> list[LayerCache]:
        return [*(CompressedCache(spec, dtype) for spec in self.config.attention_specs), Cursors()]

    def splits(self) -> Splits:
        base = super().splits()
        return base | {f"*.{BEACON}{name}_proj": base[f"*.self_attn.{name}_proj"] for name in self.beacon.param}

    def cache_size(self, context: int, dtype: torch.dtype) -> CacheSize:
        beacon, (kept, added) = self.beacon, self._mean_rates(context)
        entry = super().cache_size(context, dtype).per_token
        open_window = min(beacon.window, context) * (1 + added) + beacon.sink_size - min(beacon.step, context) * kept
        return CacheSize(math.ceil(entry * kept), entry * math.ceil(open_window))

    def costs(self, context: int) -> Costs:
        config, beacon, (kept, added) = self.config, self.beacon, self._mean_rates(context)
        window = min(beacon.window, context) * (1 + added)
        keys = (max(context - beacon.window, 0) * kept + window) / 2
        sizes = {name: weight.numel() for name, weight in self.model.layers.named_parameters() if weight.ndim > 1}
        # The dense count has every matrix once a token. Beacons add tokens, and only those use the beacon projections.
        products = 2 * sum(-size if BEACON in name else size * added for name, size in sizes.items())
        dense = super().costs(context)
        return replace(
            dense,
            mixing_flops=(1 + added) * 4 * config.n_heads * config.resolved_head_dim * config.n_layers * keys
            + products,
            activations=tuple(math.ceil(size * (1 + added)) for size in dense.activations),
        )

    def step_reads(self, batch: int) -> StepReads:
        beacon_projs = (
            name for name, module in self.named_modules() if BEACON in name and isinstance(module, nn.Linear)
        )
        return StepReads(dict.fromkeys(beacon_projs, 0.0))

    def _mean_rates(self, context: int) -> tuple[float, float]:
        """For each raw token, the entries that stay in the cache and the beacons that are added."""
        beacon = self.beacon
        ratios = beacon.ratios if beacon.headroom is None else [self._schedule(False).ratio_for(Cursor(), context)]
        return fmean(1 / (ratio or 1) for ratio in ratios), fmean(1 / ratio if ratio else 0 for ratio in ratios)

    def _schedule(self, training: bool) -> WindowSchedule:
        beacon = self.beacon if training else self.eval_config
        seed = self.training_seed if training else beacon.seed
        return WindowSchedule(beacon, self.config.scaled_length or beacon.window, seed, training)

    def _segments(self, schedule: WindowSchedule, cursor: Cursor, layout: Layout, row: int) -> tuple[Segment, ...]:
        segments: list[Segment] = []
        for index, size in enumerate(sizes := layout.documents[row]):
            past = 0 if index else layout.pasts[row]
            upcoming = layout.upcoming[row] if layout.upcoming and index == len(sizes) - 1 else 0
            segments += schedule.segments(cursor if past else Cursor(), size, past + size + upcoming)
        used, known = {segment.ratio for segment in segments} - {0}, self.beacon.trained_ratios
        if schedule.training:
            self.ratios_drawn |= used
            return tuple(segments)
        in_progress = self.beacon.ratios if self.ratios_drawn else ()
        for ratio in used - {*known, *in_progress}:
            cause = "are untrained for these settings"
            if known or in_progress:
                cause = f"were trained at {sorted({*known, *self.ratios_drawn})}, not at ratio {ratio}"
            warnings.warn(f"The beacons {cause}, so they may lose much. Train them with task=beacon.", RatioWarning, 1)
        return tuple(segments)

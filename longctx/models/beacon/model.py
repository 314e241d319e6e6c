"""The Llama-style decoder with beacons. They enter after the embedding and leave before the head."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from longctx.cache import CacheSize, SequenceCache
from longctx.config.arithmetic import ceil_div
from longctx.kernels import IGNORE
from longctx.kernels.pages import PAGE
from longctx.layout import Layout, pack_rows, pad_rows
from longctx.models.beacon.attention import BeaconAttention
from longctx.models.beacon.cache import CursorCache
from longctx.models.beacon.plan import plan_call
from longctx.models.beacon.windows import Cursor, Segment, WindowSchedule
from longctx.models.costs import Costs, StepReads
from longctx.models.layers import Embedding
from longctx.models.llama.beacon_config import BEACON
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.model import Llama

_MIN_PREFILL_CHUNK = 1024


class RatioWarning(UserWarning):
    """A window is compressed at a ratio that the beacons were not trained for."""


class BeaconLlama(Llama):
    attention_class = BeaconAttention

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        assert config.beacon is not None
        self.beacon = config.beacon
        self.eval_config = config.beacon  # a run may validate at other ratios than it trains at
        self.ratios_drawn: set[int] = set()  # in training, for the checkpoint to record
        for attention in [each for each in self.modules() if isinstance(each, BeaconAttention)]:
            attention.add_beacon_projections(config.beacon.param)
        self.model.beacon_embed_tokens = Embedding(1, config.dim)
        windows = max(self.beacon.parallel_window, ceil_div(_MIN_PREFILL_CHUNK, self.beacon.window))
        self.prefill_chunk_size = windows * self.beacon.window

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        if layout.is_packed:  # the windows are planned by row
            ids = pad_rows(ids[0], layout.counts, max(layout.counts))
        schedule = self._schedule(self.training and caches is None)
        cursors: Sequence[CursorCache] = caches[-1] if caches else [CursorCache() for _ in layout.counts]
        rows = [self._segments(schedule, each.cursor, layout, row) for row, each in enumerate(cursors)]
        plan = plan_call(self.config, rows, [each.cursor.held for each in cursors], ids, self.compute_dtype)
        for each, segments in zip(cursors, rows, strict=True):
            each.cursor = segments[-1].after if segments else each.cursor

        x = self.model.embed_tokens(ids.gather(1, plan.sources)).to(self.compute_dtype)
        beacon = self.model.get_submodule("beacon_embed_tokens")(ids.new_zeros(1)).to(x.dtype)
        x, slots = self.scale_input(x.index_put(plan.layout.beacons, beacon)), plan.layout
        if not (slots.groups or len(slots.beacons[0]) or layout.is_packed):  # an ordinary step, which can be fused
            slots = replace(slots, run_fused=layout.run_fused)
        x = self.run_layers(self.model.layers, x, slots, dict.fromkeys(self._frequencies, plan.rotation), caches)
        x = self.head_input(x.take_along_dim(plan.places[..., None], 1))
        return pack_rows(x, layout.counts)[None] if layout.is_packed else x

    def mask_targets(
        self, targets: Tensor, attention_mask: Tensor | None = None, document_ids: Tensor | None = None
    ) -> Tensor:
        """Appended beacons have no part in a document's first window, so training does not score it."""
        if not self.training or self.beacon.interleaves:
            return targets
        layout = Layout.of(targets, attention_mask, document_ids)
        first = layout.restore((layout.positions < self.beacon.window).expand_as(targets)[..., None])
        return targets.masked_fill(first[..., 0], IGNORE)

    def cache_key_salt(self, length: int) -> int:
        return 0 if self.eval_config.headroom is None else self._schedule(False).ratio_for(Cursor(), length)

    def new_sequence(self) -> SequenceCache:
        return SequenceCache([*super().new_sequence().layers, CursorCache()])

    def cache_size(self, context: int, dtype: torch.dtype) -> CacheSize:
        beacon, (kept, added) = self.beacon, self._mean_rates(context)
        entry = super().cache_size(context, dtype).per_token
        open_window = min(beacon.window, context) * (1 + added) + beacon.sink_size - min(beacon.step, context) * kept
        return CacheSize(math.ceil(entry * kept), entry * (math.ceil(open_window) + PAGE - 1))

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

"""`task=beacon`: beacons for a trained Llama-style model."""

import logging
from typing import ClassVar

import numpy as np

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.arithmetic import ceil_div
from longctx.config.schema import LoraConfig
from longctx.data.batches import Order
from longctx.data.corpus import Corpus, StreamCorpus
from longctx.data.grouping import GroupedOrder
from longctx.data.record_corpus import RecordCorpus
from longctx.data.record_samples import Concatenation
from longctx.errors import ConfigError, DataError
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import BEACON, BeaconConfig, beacon_of, check_ratios, with_beacons
from longctx.tasks.finetune import Finetune

log = logging.getLogger(__name__)


class Beacon(Finetune):
    with_frozen_base: ClassVar = {"task.beacon.base": "lora"}

    @property
    def adapter(self) -> LoraConfig | None:
        return self.experiment.task.lora if self.experiment.task.beacon.base == "lora" else None

    def trains(self, parameter: str) -> bool:
        settings = self.experiment.task
        return BEACON in parameter or settings.beacon.base == "trained" or settings.lora.trains_in_full(parameter)

    def starting_config(self, source: ModelConfig | None) -> ModelConfig:
        config = super().starting_config(source)
        return config if source is None else with_beacons(config)

    def validated_config(self, config: ModelConfig) -> ModelConfig:
        settings, beacon = self.experiment.task.beacon, _beacon(config)
        ratio, mix = settings.eval_ratio or beacon.ratio, settings.eval_ratio_mix or beacon.ratio_mix
        if settings.eval_ratio:
            check_ratios("task.beacon.eval_ratio", settings.eval_ratio, beacon.step)
        return config.replace(beacon=beacon.replace(ratio=ratio, ratio_mix=mix))

    def shortest_sample(self, config: ModelConfig) -> int:
        """A window, a token that reads its beacons, and that token's target."""
        return _beacon(config).window + 2

    def sample_order(self, config: ModelConfig, corpus: Corpus) -> Order:
        settings, beacon = self.experiment.task.beacon, _beacon(config)
        if not (settings.group_by_stride or settings.sort_by_stride):
            return super().sample_order(config, corpus)
        if not isinstance(corpus, RecordCorpus) or corpus.sources[0].sharded:
            raise ConfigError(
                "Grouping by stride is for samples of one record each, from sources without weights. "
                "Set data.samples=records, or drop task.beacon.group_by_stride and sort_by_stride."
            )
        if corpus.config.retrieval.share:
            raise ConfigError("Needle prompts have their own length, so they cannot be grouped. Drop one of the two.")
        samples, size = Concatenation(corpus.train), corpus.config.global_batch_size
        windows = ceil_div((samples.lengths - 1 - beacon.window).clip(min=0), beacon.step) + 1
        strict = settings.group_by_stride == "strict"
        return GroupedOrder(samples, windows, size, self.experiment.seed, strict=strict, sort=settings.sort_by_stride)

    def check_model(self, config: ModelConfig) -> None:
        super().check_model(config)
        self.validated_config(config)
        beacon, seq_len = _beacon(config), self.experiment.data.seq_len
        if seq_len < (least := self.shortest_sample(config)):
            raise ConfigError(
                f"data.seq_len={seq_len} does not reach past one window of {beacon.window}, so no beacon would be "
                f"read. Raise it to {4 * beacon.window} or so, and at least {least}, or lower model.beacon.window."
            )
        if not any(beacon.ratios):
            raise ConfigError("model.beacon.ratio=0 makes no beacon to train. Give a ratio such as 8.")

    def check_data(self, start: Checkpoint, corpus: Corpus) -> None:
        """Short records are dropped. In a stream whose documents are kept apart, short ones just teach nothing."""
        super().check_data(start, corpus)
        if not isinstance(corpus, StreamCorpus) or (corpus.config.packing and not corpus.config.separate_documents):
            return
        short = np.concatenate([np.diff(span.edges()) for span in corpus.train]) < self.shortest_sample(start.config)
        problem = f"{short.sum():,} of {len(short):,} documents fit in one window, and teach beacons nothing."
        if short.all():
            raise DataError(f"{problem} Pack them together, give longer ones, or lower model.beacon.window.")
        if short.any():
            log.warning("%s", problem)


def _beacon(config: ModelConfig) -> BeaconConfig:
    return beacon_of(config) or BeaconConfig()

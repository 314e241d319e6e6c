"""What training with beacons asks of a run's settings and data."""

import logging

import numpy as np

from longctx.config.arithmetic import ceil_div
from longctx.config.schema import Experiment
from longctx.data.batches import Order, shuffled
from longctx.data.corpus import Corpus, StreamCorpus
from longctx.data.grouping import GroupedOrder
from longctx.data.record_corpus import RecordCorpus
from longctx.data.record_samples import Concatenation
from longctx.errors import ConfigError, DataError
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import beacon_of

log = logging.getLogger(__name__)


def check_beacons(config: ModelConfig, experiment: Experiment) -> None:
    if (beacon := beacon_of(config)) is None:
        return
    if experiment.mesh.cp_size > 1:
        raise ConfigError(
            "Each window needs the beacons of all before it, so a sequence cannot be split. Use strategy=fsdp."
        )
    if experiment.task.name != "beacon":
        return
    try:
        beacon.for_validation(experiment.task.beacon)
    except ConfigError as error:
        raise ConfigError(str(error).replace("model.beacon.ratio", "task.beacon.eval_ratio")) from None
    if experiment.data.seq_len < (least := shortest_useful(config, experiment)):
        raise ConfigError(
            f"data.seq_len={experiment.data.seq_len} does not reach past one window of {beacon.window}, so no beacon "
            f"would be read. Raise it to {4 * beacon.window} or so, and at least {least}, or lower model.beacon.window."
        )
    if not any(beacon.ratios):
        raise ConfigError("model.beacon.ratio=0 makes no beacon to train. Give a ratio such as 8.")


def shortest_useful(config: ModelConfig, experiment: Experiment) -> int:
    """The tokens of a sample that teaches beacons anything: a window, a token that reads them, and its target."""
    beacon = beacon_of(config)
    return beacon.window + 2 if beacon and experiment.task.name == "beacon" else 0


def check_documents(experiment: Experiment, config: ModelConfig, corpus: Corpus) -> None:
    """Short records are dropped. In a stream whose documents are kept apart, short ones just teach nothing."""
    data, shortest = corpus.config, shortest_useful(config, experiment)
    if not isinstance(corpus, StreamCorpus) or not shortest or (data.packing and not data.separate_documents):
        return
    lengths = np.concatenate([np.diff(span.edges()) for span in corpus.train])
    problem = (
        f"{(lengths < shortest).sum():,} of {len(lengths):,} documents fit in one window, and teach beacons nothing."
    )
    if lengths.max() < shortest:
        raise DataError(f"{problem} Pack them together, give longer ones, or lower model.beacon.window.")
    if lengths.min() < shortest:
        log.warning("%s", problem)


def order_for(experiment: Experiment, config: ModelConfig, corpus: Corpus) -> Order:
    task, beacon = experiment.task.beacon, beacon_of(config)
    if beacon is None or not (task.group_by_stride or task.sort_by_stride):
        return shuffled(corpus, experiment.seed)
    if not isinstance(corpus, RecordCorpus) or corpus.sources[0].sharded:
        raise ConfigError(
            "Grouping by stride is for samples of one record each, from sources without weights. "
            "Set data.samples=records, or drop task.beacon.group_by_stride and sort_by_stride."
        )
    if corpus.config.retrieval.share:
        raise ConfigError("Needle prompts have their own length, so they cannot be grouped. Drop the one or the other.")
    samples, size = Concatenation(corpus.train), corpus.config.global_batch_size
    windows = ceil_div((samples.lengths - 1 - beacon.window).clip(min=0), beacon.step) + 1
    return GroupedOrder(
        samples, windows, size, experiment.seed, strict=task.group_by_stride == "strict", sort=task.sort_by_stride
    )

"""The loss on what training scores in a record: a conversation's replies, or all of a text."""

import math
from dataclasses import dataclass
from statistics import fmean

from longctx.data.record_samples import Concatenation
from longctx.evaluation.batching import in_batches
from longctx.inference import Engine
from longctx.kernels import IGNORE
from longctx.models.scoring import perplexity_of


@dataclass(frozen=True)
class RecordLosses:
    perplexity: float  # exp of the mean of the records' mean losses
    loss: float  # the mean over all their targets
    scored_tokens: int


def score_records(engine: Engine, samples: Concatenation, batch_size: int, devices: int) -> RecordLosses:
    def score(places: list[int]) -> list[tuple[float, int]]:
        batch = [samples[place] for place in places]
        counts = (int((sample.targets != IGNORE).sum()) for sample in batch)
        return list(zip(map(math.fsum, engine.losses(batch)), counts, strict=True))

    rows = in_batches(score, range(len(samples)), samples.lengths.tolist(), batch_size, devices)
    total, tokens = map(sum, zip(*rows, strict=True))
    return RecordLosses(perplexity_of(fmean(loss / count for loss, count in rows)), total / tokens, tokens)

"""What a model predicts after a long prompt, beside what the source model does."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.cache import KVCache
from longctx.compression.samples import CalibrationSample
from longctx.errors import not_finite
from longctx.models.base import LanguageModel
from longctx.models.scoring import perplexity_of


class Predictions(NamedTuple):
    log_probabilities: Tensor  # [tokens, vocabulary], for the text after the prompt
    loss: float  # on that text
    answer_probabilities: list[float]  # of each code as a whole
    found: list[bool]  # whether greedy decoding gives it
    cache_bytes: int  # allocated after the prompt


@dataclass(frozen=True)
class Quality:
    kl: float
    perplexity: float
    retrieval: float  # the mean probability of a planted code
    retrieval_error: float  # the standard error of its difference from the source's, over the codes
    kept: float  # the share of the source's that is left, where a gain on one code makes up for no loss on another
    found: int
    asked: int


@torch.no_grad()
def predict(model: LanguageModel, sample: CalibrationSample) -> Predictions:
    ids, cache, first = sample.ids.to(model.device), model.new_cache(), sample.prompt
    last, cache_bytes = model.prefill(ids[:, :first], cache=cache), cache.nbytes
    scores = torch.cat([last, model(ids[:, first:-1], cache=cache)[0]]).float().log_softmax(-1).cpu()
    if not scores.isfinite().all():
        raise not_finite("logits")
    targets = sample.ids[0, first:]
    chosen, greedy = scores.gather(1, targets[:, None])[:, 0], scores.argmax(-1) == targets
    text, *answers = (slice(each.start - first, each.stop - first) for each in (sample.text, *sample.answers))
    probabilities = [chosen[each].sum().exp().item() for each in answers]
    found = [bool(greedy[each].all()) for each in answers]
    return Predictions(scores[text].clone(), -chosen[text].mean().item(), probabilities, found, cache_bytes)


def quality_of(actual: Sequence[Predictions], expected: Sequence[Predictions]) -> Quality:
    ours, theirs = (torch.cat([each.log_probabilities for each in side]) for side in (actual, expected))
    found = [hit for each in actual for hit in each.found]
    own, source = (torch.tensor([each.answer_probabilities for each in side]).double() for side in (actual, expected))
    return Quality(
        kl=F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
        perplexity=perplexity_of(fmean(each.loss for each in actual)),
        retrieval=own.mean().item(),
        retrieval_error=(own - source).std().item() / math.sqrt(own.numel()),
        kept=(own.minimum(source).sum() / source.sum()).item(),
        found=sum(found),
        asked=len(found),
    )


@torch.no_grad()
def speeds(model: LanguageModel, sample: CalibrationSample) -> tuple[float, float]:
    """Tokens a second of prefill and, by the median step, of decoding after it."""
    ids, cache, times = sample.ids.to(model.device), model.new_cache(sample.ids.shape[1]), [time.perf_counter()]
    for step, part in enumerate([ids[:, : sample.prompt], *ids[:, sample.text][:, :24].split(1, 1)]):
        (model(part, cache=cache) if step else model.prefill(part, cache=cache)).argmax(-1).tolist()
        times.append(time.perf_counter())
    prefill, *steps = (after - before for before, after in pairwise(times))
    return sample.prompt / prefill, 1 / median(steps)


@torch.no_grad()
def kept_shares(model: LanguageModel, sample: CalibrationSample) -> list[list[float]]:
    """Return the share of the prompt's tokens that each KV head of each layer sees after it."""
    model.prefill(sample.ids[:, : sample.prompt].to(model.device), cache=(cache := model.new_cache()))
    layers = (layer for layer in cache.sequences[0].layers if isinstance(layer, KVCache))
    held = [
        {n: min(x.length, x.group.window or x.length) for x in each.pages for n in x.group.heads} for each in layers
    ]
    return [[own[head] / sample.prompt for head in sorted(own)] for own in held]

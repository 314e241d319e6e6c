"""Driving a scheduler without HTTP."""

import random
from functools import cache
from typing import NamedTuple

from longctx.inference import GenerationConfig, Stops
from longctx.inference.jobs import Finished, Job, NewToken
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.scheduler import Scheduler
from longctx.runtime.sampling import Sampling
from tests.helpers import VOCAB, tiny_model
from tests.tuning import chat_tokenizer

PLENTY = 2**30
_ADAPTING = {"window": 8, "ratio": [2, 4, 8], "ratio_mix": "adapt-4", "trained_ratios": [2, 4, 8]}
# One model for each kind of cache.
KINDS = {
    **{name: (name, {}) for name in ("llama", "gpt2", "mistral", "qwen2", "yoco", "yoco_recall", "windowed_heads")},
    **{name: (name, {}) for name in ("beacon", "beacon_append", "qwen3_5")},
    "beacon_adapting": ("beacon", {"beacon": _ADAPTING, "max_position_embeddings": 32}),
    "dynamic_rope": ("llama", {"rope_method": "dynamic", "rope_factor": 2.0, "max_position_embeddings": 32}),
    "sparse": ("opt", {"sparse": {"trained": True, "attn_topk": 0.5, "mlp_density": 0.25}}),
}


class Answered(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int


@cache
def model_of(kind):
    variant, changes = KINDS.get(kind, (kind, {}))
    return tiny_model(variant, **changes).eval()


def text(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(1, VOCAB) for _ in range(length)]


def scheduler_for(model, memory=PLENTY, folder=None, disk=PLENTY, **limits):
    limits = {"max_batch_size": 16, "chunk_size": 24} | limits
    return Scheduler(model, chat_tokenizer(), PrefixCache(model, memory, folder, disk), **limits)


def job_for(prompt, new=5, stop_ids=(), **sampling):
    return Job(list(prompt), GenerationConfig(new, Sampling(**sampling), Stops(frozenset(stop_ids))), top_logprobs=0)


def submitted(scheduler, job):
    scheduler.submit([job], [(events := []).append])
    return events


def drain(scheduler):
    while scheduler.step():
        pass


def answered(events):
    assert isinstance(events[-1], Finished), events[-1]
    scores = [event.score for event in events if isinstance(event, NewToken)]
    return Answered([each.token for each in scores], [each.logprob for each in scores], events[-1].cached_tokens)


def ask(scheduler, prompt, *arguments, **options):
    events = submitted(scheduler, job_for(prompt, *arguments, **options))
    drain(scheduler)
    return answered(events)

"""Training samples that teach a model to look far back: some samples of text become needle prompts."""

import math
import random

import numpy as np

from longctx.config.schema import DataConfig
from longctx.data.draws import below
from longctx.data.needles import Needles
from longctx.data.recall import check_recall_room, recall_sample
from longctx.data.samples import Sample, SampleSource
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer


class WithRetrieval:
    """Evenly spaced samples become the filler of a prompt, and only its answers are scored."""

    def __init__(self, samples: SampleSource, config: DataConfig, tokenizer: Tokenizer, key: str) -> None:
        self._samples, self._config, self._seq_len, self._key = samples, config.retrieval, config.seq_len, key
        self._needles = Needles(tokenizer, "train")

    def __getitem__(self, index: int) -> Sample:
        text, share = self._samples[index], self._config.share
        if math.ceil((index + 1) * share) == math.ceil(index * share):
            return text
        rng = random.Random(f"{self._key}:{index}")
        if self._config.kind == "recall":
            most, lookalikes = self._config.needles, self._config.lookalikes
            return recall_sample(self._needles.tokenizer, rng, text.input_ids, self._seq_len, most, lookalikes)
        needles = self._needles.draw(rng, 1 + below(rng, self._config.needles))
        # The two ends are depths that tests use, and that a uniform draw would never give.
        depths = [min(max(1.1 * rng.random() - 0.05, 0), 1) for _ in needles]
        answer = self._needles.answer(needles[0])
        prompt = self._needles.prompt(needles, depths, text.input_ids, self._seq_len + 1 - len(answer))
        inputs, targets = np.concatenate([prompt, answer])[:-1], np.full(self._seq_len, IGNORE)
        targets[-len(answer) :] = answer
        return Sample(inputs, targets, np.zeros_like(inputs))


def check_room(config: DataConfig, tokenizer: Tokenizer) -> None:
    """Refuse a length that only some draws would fit."""
    if config.retrieval.kind == "recall":
        check_recall_room(tokenizer, config.seq_len)
        return
    needles = Needles(tokenizer, "train")
    longest = [needles.longest()] * config.retrieval.needles
    needles.prompt(
        longest, [0] * len(longest), np.zeros(1, np.int64), config.seq_len + 1 - len(needles.answer(longest[0]))
    )

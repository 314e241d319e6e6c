"""Our own models as an engine."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from longctx.cache import Cache
from longctx.data.batches import collate
from longctx.data.samples import Sample
from longctx.errors import not_finite
from longctx.inference.engine import GenerationConfig
from longctx.kernels import IGNORE
from longctx.kernels.cross_entropy import logit_rows
from longctx.models.base import LanguageModel
from longctx.runtime.generation import decode
from longctx.system.hardware import DTYPE_NAMES


class NativeEngine:
    """Runs one of our models. Each call is one batch. With a `cache`, `stream` goes on from it."""

    samples_rows_apart = False

    def __init__(self, model: LanguageModel, cache: Cache | None = None) -> None:
        self._model, self._cache, self.dtype = model, cache, DTYPE_NAMES[model.compute_dtype]
        self.approximations = model.config.approximations

    def stream(
        self, prompts: Sequence[list[int]], config: GenerationConfig, progress: Callable[[int], object] | None = None
    ) -> Iterator[Sequence[int]]:
        model, (most, sampling, _) = self._model, config
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1).to(model.device)
        mask = None if len(prompts) == 1 else ids >= 0
        cache = model.new_cache() if self._cache is None else self._cache
        steps = decode(model, cache, ids, mask, most, sampling=sampling, progress=progress)
        return (tokens.tolist() for tokens in steps)

    @torch.no_grad()
    def losses(self, samples: Sequence[Sample]) -> list[NDArray[np.float64]]:
        batch = {name: x.to(self._model.device) for name, x in collate(samples).items()}
        losses = self._model.token_losses(**batch, as_decoded=True).cpu().double().numpy()
        if not np.isfinite(losses).all():
            raise not_finite("losses")
        return [row[: len(sample.targets)] for row, sample in zip(losses, samples, strict=True)]

    @torch.no_grad()
    def loglikelihood(self, samples: Sequence[Sample]) -> list[tuple[float, bool]]:
        """For each sample, the log-probability of decoding its targets, and whether greedy decoding gives them."""
        model = self._model
        batch = {name: x.to(model.device) for name, x in collate(samples).items()}
        hidden, targets = model.teacher_forced_states(**batch)
        losses, missed = torch.zeros(2, len(targets), device=model.device)
        for rows in (targets != IGNORE).nonzero()[:, 0].split(logit_rows(model.config.vocab, model.device)):
            logits = model.head(hidden[rows]).float()
            losses[rows] = F.cross_entropy(logits, targets[rows], reduction="none")
            missed[rows] = (logits.argmax(-1) != targets[rows]).float()
        if not losses.isfinite().all():
            raise not_finite("losses")
        totals, misses = (x.cpu().double().view(len(samples), -1).sum(1).tolist() for x in (losses, missed))
        return [(-total, not miss) for total, miss in zip(totals, misses, strict=True)]

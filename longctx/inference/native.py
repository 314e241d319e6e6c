"""Our own models as an engine."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from longctx.data.batches import collate
from longctx.data.samples import Sample
from longctx.errors import not_finite
from longctx.inference.engine import GenerationConfig
from longctx.models.base import LanguageModel
from longctx.models.cache import Cache
from longctx.system.hardware import DTYPE_NAMES


class NativeEngine:
    """Each call is one batch. With a `cache`, `stream` goes on from it."""

    def __init__(self, model: LanguageModel, cache: Cache | None = None) -> None:
        self._model, self._cache, self.dtype = model, cache, DTYPE_NAMES[model.compute_dtype]

    def stream(self, prompt: list[int], decoding: GenerationConfig, progress: Callable[[int], object]) -> Iterator[int]:
        ids = torch.tensor([prompt], device=self._model.device)
        tokens = self._model.stream(
            ids, None, decoding.max_new_tokens, sampling=decoding.sampling, progress=progress, cache=self._cache
        )
        return map(int, tokens)

    def complete(self, prompts: Sequence[list[int]], decoding: GenerationConfig) -> list[list[int]]:
        rows = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        new = self._model.generate(
            pad_sequence(rows, batch_first=True),
            pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            decoding.max_new_tokens,
            stop_ids=list(decoding.stop_ids),
            **dict(decoding.sampling),
        )
        return [list(takewhile(lambda token: token not in decoding.stop_ids, row)) for row in new.tolist()]

    @torch.no_grad()
    def losses(self, samples: Sequence[Sample]) -> list[NDArray[np.float64]]:
        batch = {name: x.to(self._model.device) for name, x in collate(samples).items()}
        losses = self._model.token_losses(**batch, as_decoded=True).double().cpu().numpy()
        if not np.isfinite(losses).all():
            raise not_finite("losses")
        return [row[: len(sample.targets)] for row, sample in zip(losses, samples, strict=True)]

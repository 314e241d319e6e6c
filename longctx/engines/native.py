"""Our own models as an engine."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import torch
from torch.nn.utils.rnn import pad_sequence

from longctx.data.batches import collate
from longctx.data.samples import Sample
from longctx.engines.base import Decoding
from longctx.hardware import DTYPE_NAMES
from longctx.models.base import LanguageModel


class NativeEngine:
    """Each call is one batch."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.dtype = model, DTYPE_NAMES[model.compute_dtype]

    def stream(self, prompt: list[int], decoding: Decoding, progress: Callable[[int], object]) -> Iterator[int]:
        ids = torch.tensor([prompt], device=self._model.device)
        tokens = self._model.stream(ids, None, decoding.max_new_tokens, sampling=decoding.sampling, progress=progress)
        return map(int, tokens)

    def complete(self, prompts: Sequence[list[int]], decoding: Decoding) -> list[list[int]]:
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
    def losses(self, samples: Sequence[Sample]) -> list[float]:
        batch = {name: x.to(self._model.device) for name, x in collate(samples).items()}
        return self._model.token_losses(batch["input_ids"], batch["targets"], as_decoded=True).double().sum(1).tolist()

"""Batches of samples. One item of the training set is one optimizer step, in micro-batches."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from longctx.data.corpus import Corpus
from longctx.data.samples import Sample
from longctx.kernels import IGNORE

# The keyword arguments of `model.loss`.
Batch = dict[str, Tensor]
_Item = TypeVar("_Item")


def collate(samples: Sequence[Sample], *, separate_documents: bool) -> Batch:
    """Pad on the right, where a causal model needs no mask: no real token sees the padding, and it has no target."""
    length = max(len(sample.input_ids) for sample in samples)

    def stacked(field: str, padding: int) -> Tensor:
        rows = np.full((len(samples), length), padding)
        for row, sample in zip(rows, samples, strict=True):
            row[: len(sample.input_ids)] = getattr(sample, field)
        return torch.from_numpy(rows)

    batch = {"input_ids": stacked("input_ids", 0), "targets": stacked("targets", IGNORE)}
    return batch | {"document_ids": stacked("document_ids", -1)} if separate_documents else batch


class TrainingSteps(Dataset[list[Batch]]):
    """Step s trains on samples [s * G, (s + 1) * G) of the mixture. Of those G, this is one replica's share."""

    def __init__(self, corpus: Corpus, seed: int, steps: range, replica: int = 0, replicas: int = 1) -> None:
        self._config, self._mixture, self._steps = corpus.config, corpus.mixture(seed), steps
        self._replica, self._replicas = replica, replicas

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> list[Batch]:
        config, first = self._config, self._steps[index] * self._config.global_batch_size
        own = range(first + self._replica, first + config.global_batch_size, self._replicas)
        groups = _groups([self._mixture[i] for i in own], config.micro_batch(self._replicas))
        return [collate(group, separate_documents=config.separate_documents) for group in groups]


class ValidationBatches(Dataset[Batch]):
    """One replica's share of one pass over the validation text."""

    def __init__(self, corpus: Corpus, replica: int = 0, replicas: int = 1) -> None:
        self._config, self._replica, self._replicas = corpus.config, replica, replicas
        places = [(samples, i) for samples in map(corpus.samples, corpus.validation) for i in range(len(samples))]
        self._groups = _groups(places, corpus.config.micro_batch(replicas))

    def __len__(self) -> int:
        return -(-len(self._groups) // self._replicas)

    def __getitem__(self, index: int) -> Batch:
        own = index * self._replicas + self._replica
        group = self._groups[min(own, len(self._groups) - 1)]
        batch = collate([samples[i] for samples, i in group], separate_documents=self._config.separate_documents)
        if own >= len(self._groups):  # FSDP needs every rank to take as many batches, so this one scores nothing
            batch["targets"].fill_(IGNORE)
        return batch


def _groups(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

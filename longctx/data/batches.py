"""Batches of samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.config.arithmetic import ceil_div
from longctx.config.schema import DataConfig
from longctx.data.corpus import Corpus
from longctx.data.retrieval import WithRetrieval
from longctx.data.samples import Ids, Sample, SampleSource
from longctx.errors import DataError
from longctx.kernels import IGNORE

# The keyword arguments of `model.loss`.
Batch = dict[str, Tensor]
# From a step to some samples, and the places among them of those that it trains on.
Order = Callable[[int], tuple[SampleSource, Sequence[int]]]


def shuffled(corpus: Corpus, seed: int) -> Order:
    """Step s trains on samples [s * G, (s + 1) * G) of the mixture."""
    mixture, size = _mixed(corpus.mixture(seed), corpus, str(seed)), corpus.config.global_batch_size
    return lambda step: (mixture, range(step * size, (step + 1) * size))


def collate(samples: Sequence[Sample], *, separate_documents: bool = False, padding_side: str = "right") -> Batch:
    """Pad samples to tensors [B, T]. Padding has no target, and gets an attention mask."""
    length = max(len(sample.input_ids) for sample in samples)

    def stacked(columns: Iterable[Ids], padding: int) -> Tensor:
        rows = np.full((len(samples), length), padding)
        for row, values in zip(rows, columns, strict=True):
            start = length - len(values) if padding_side == "left" else 0
            row[start : start + len(values)] = values
        return torch.from_numpy(rows)

    input_ids, targets, document_ids = zip(*samples, strict=True)
    batch = {"input_ids": stacked(input_ids, 0), "targets": stacked(targets, IGNORE)}
    if any(len(ids) < length for ids in input_ids):
        batch["attention_mask"] = stacked(map(np.ones_like, input_ids), 0)
    return batch | {"document_ids": stacked(document_ids, -1)} if separate_documents else batch


def with_targets(batch: Mapping[str, Tensor]) -> Batch:
    """Check a batch from any loader, and turn transformers' unshifted `labels` into targets."""
    keys = set(batch) if isinstance(batch, Mapping) else set()
    if keys - {"attention_mask", "document_ids"} not in ({"input_ids", "labels"}, {"input_ids", "targets"}):
        found = sorted(keys) or f"a {type(batch).__name__}"
        raise DataError(
            f"A batch is a dict of input_ids and labels, and may have attention_mask and document_ids. Got {found}."
        )
    batch = dict(batch)
    if "labels" in batch:
        batch["targets"] = F.pad(batch.pop("labels")[..., 1:], (0, 1), value=IGNORE)
    return batch


class TrainingBatches:
    """One replica's micro-batches, `length` on each pass. A pass goes on where the last one stopped."""

    def __init__(
        self, config: DataConfig, order: Order, length: int, first_step: int = 0, replica: int = 0, replicas: int = 1
    ) -> None:
        self._config, self._order, self._length = config, order, length
        self._replica, self._replicas = replica, replicas
        self._per_step = config.micro_batches_per_step(replicas)
        self._position = first_step * self._per_step

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._length):
            self._position += 1
            yield self._micro_batch(*divmod(self._position - 1, self._per_step))

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._position = state["position"]

    def _micro_batch(self, step: int, index: int) -> Batch:
        (samples, places), size = self._order(step), self._config.micro_batch(self._replicas)
        own = [samples[place] for place in places[self._replica :: self._replicas][index * size :][:size]]
        if not own:  # a short step. Every rank must take as many micro-batches, so this one scores nothing
            own.append((spare := samples[places[0]])._replace(targets=np.full_like(spare.targets, IGNORE)))
        return _collated(own, self._config)


class ValidationBatches:
    """One replica's share of one pass over the validation text."""

    def __init__(self, corpus: Corpus, batch_size: int, replica: int = 0, replicas: int = 1) -> None:
        self._config, self._replica, self._replicas = corpus.config, replica, replicas
        sources = [(_mixed(samples, corpus, "validation"), len(samples)) for samples in corpus.validation_samples()]
        places = [(samples, i) for samples, count in sources for i in range(count)]
        self._groups = [places[start : start + batch_size] for start in range(0, len(places), batch_size)]

    def __len__(self) -> int:
        return ceil_div(len(self._groups), self._replicas)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, range(len(self)))

    def _batch(self, index: int) -> Batch:
        own = index * self._replicas + self._replica
        group = self._groups[min(own, len(self._groups) - 1)]
        batch = _collated([samples[i] for samples, i in group], self._config)
        if own >= len(self._groups):  # FSDP needs every rank to take as many batches, so this one scores nothing
            batch["targets"].fill_(IGNORE)
        return batch


def _mixed(samples: SampleSource, corpus: Corpus, key: str) -> SampleSource:
    return WithRetrieval(samples, corpus.config, corpus.tokenizer, key) if corpus.config.retrieval.share else samples


def _collated(samples: Sequence[Sample], config: DataConfig) -> Batch:
    return collate(samples, separate_documents=config.separate_documents, padding_side=config.padding_side)

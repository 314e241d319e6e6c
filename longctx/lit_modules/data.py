"""Text files as a LightningDataModule."""

import os
from collections.abc import Sequence
from typing import Any, Self, cast

from lightning.pytorch import LightningDataModule

from longctx.config.arithmetic import ceil_div
from longctx.config.schema import DataConfig, Experiment
from longctx.data.batches import Order, TrainingBatches, ValidationBatches, shuffled
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import corpus_for
from longctx.errors import ConfigError
from longctx.tokenizers import Tokenizer, open_tokenizer

_Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class TextDataModule(LightningDataModule):
    """Tokenizes files once, and gives batches of `input_ids` and `targets`, both [B, T].

    Batch i depends only on the data, the seed and i. So any number of ranks sees the same samples, and a resumed fit
    goes on exactly. An epoch is one pass over the text, or `max_steps` if that is less, so that a fit validates.

    Args:
        path: files, folders or globs, as in `data.path`. None is Python's standard library.
        tokenizer: from `longctx.load_tokenizer`, or a name or a file as in `tokenizer.path`.
        seq_len: the most tokens in a row.
        batch_size: the rows of one batch, on all data-parallel ranks together.
        val_path: the validation text. By default the end of the training text is held out.
        seed: of the order of samples.
        settings: any other `data.*` setting, such as `val_fraction`, or `samples="records"` for conversations.
    """

    corpus: Corpus

    def __init__(
        self,
        path: _Paths,
        tokenizer: Tokenizer | str | os.PathLike[str],
        seq_len: int = 256,
        batch_size: int = 8,
        *,
        val_path: _Paths = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        if sizes := settings.keys() & {"global_batch_size", "micro_batch_size"}:
            raise ConfigError(f"In place of {min(sizes)}, use batch_size and the Trainer's accumulate_grad_batches.")
        given = {"path": _listed(path), "val_path": _listed(val_path), "seq_len": seq_len}
        self.config = DataConfig.parse(given | {"global_batch_size": batch_size} | settings, "data.")
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(os.fspath(tokenizer))
        self._seed, self._val_batch_size = seed, cast(int | None, None)
        self._order: Order | None = None
        self._steps: range | None = None

    @classmethod
    def for_steps(cls, corpus: Corpus, order: Order, steps: range, val_batch_size: int) -> Self:
        """The data of some steps of a run, as one epoch of micro-batches."""
        data = cls(None, corpus.tokenizer)
        data.config, data.corpus, data._order = corpus.config, corpus, order
        data._steps, data._val_batch_size = steps, val_batch_size
        return data

    def setup(self, stage: str) -> None:
        if self._order is None:
            self.corpus = corpus_for(Experiment(model={}, data=self.config, seed=self._seed), self.tokenizer)
            self._order = shuffled(self.corpus, self._seed)

    def train_dataloader(self) -> TrainingBatches:
        assert self._order is not None, "call setup first"
        replica, replicas = self._share()
        if self._steps is not None:
            length = len(self._steps) * self.config.micro_batches_per_step(replicas)
            return TrainingBatches(self.config, self._order, length, self._steps.start, replica, replicas)
        accumulated = self.trainer.accumulate_grad_batches if self.trainer else 1
        max_steps = self.trainer.max_steps if self.trainer else -1
        samples = sum(source["samples"] for source in self.corpus.summary())
        steps = ceil_div(samples, self.config.global_batch_size * accumulated)
        length = accumulated * (min(steps, max_steps) if max_steps > 0 else steps)
        return TrainingBatches(self.config, self._order, length, 0, replica, replicas)

    def val_dataloader(self) -> ValidationBatches:
        replica, replicas = self._share()
        size = self._val_batch_size or self.config.micro_batch(replicas)
        return ValidationBatches(self.corpus, size, replica, replicas)

    def _share(self) -> tuple[int, int]:
        """This rank's place among the data-parallel ranks, and their number."""
        sampler = (self.trainer and self.trainer.distributed_sampler_kwargs) or {"rank": 0, "num_replicas": 1}
        size, replicas = self.config.global_batch_size, sampler["num_replicas"]
        if size % replicas:
            raise ConfigError(
                f"batch_size={size} does not split over {replicas} data-parallel ranks. Try {size + -size % replicas}."
            )
        return sampler["rank"], replicas


def _listed(paths: _Paths) -> list[str] | None:
    if paths is None:
        return None
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]

"""The data of an experiment: its training mixture and its validation text."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longctx.config.schema import DataConfig
from longctx.data.mixture import Mixture
from longctx.data.samples import SampleList, Samples, SourceTokens, Span
from longctx.data.source_files import Source
from longctx.data.sources import find_sources, python_source, split_index
from longctx.data.token_cache import cached_tokens
from longctx.errors import DataError, abridge
from longctx.files import cache_root
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus(ABC):
    config: DataConfig
    tokenizer: Tokenizer
    sources: list[Source]
    validation_sources: list[Source]  # none where the end of the training text is held out
    train: Sequence[SourceTokens]  # one for each source
    validation: Sequence[SourceTokens]

    @property
    def train_tokens(self) -> int:
        return sum(each.n_tokens for each in self.train)

    @property
    def validation_tokens(self) -> int:
        return sum(each.n_tokens for each in self.validation)

    def validation_texts(self) -> Iterator[str]:
        return filter(None, (self.tokenizer.decode(ids) for each in self.validation for ids in each.documents()))

    @property
    @abstractmethod
    def longest(self) -> int:
        """The most inputs that a sample may have."""

    @abstractmethod
    def mixture(self, seed: int) -> Mixture: ...

    @abstractmethod
    def validation_samples(self) -> Sequence[SampleList]: ...

    @abstractmethod
    def summary(self) -> list[dict[str, Any]]:
        """The sizes of each source."""


@dataclass(frozen=True)
class StreamCorpus(Corpus):
    """Samples are windows on a stream of text."""

    train: list[Span]
    validation: list[Span]

    @property
    def longest(self) -> int:
        return self.config.seq_len

    def mixture(self, seed: int) -> Mixture:
        return Mixture([self.samples(span) for span in self.train], [source.weight for source in self.sources], seed)

    def validation_samples(self) -> list[Samples]:
        return [self.samples(span) for span in self.validation]

    def samples(self, span: Span) -> Samples:
        return Samples(span, self.config.seq_len, packed=self.config.packing)

    def summary(self) -> list[dict[str, Any]]:
        return [
            {"source": source.name, "files": len(source.files), "documents": len(span.cache.offsets) - 1}
            | {"tokens": len(span), "samples": len(self.samples(span)), "weight": source.weight}
            for source, span in zip(self.sources, self.train, strict=True)
        ]


def open_corpus(config: DataConfig, tokenizer: Tokenizer, *, parse_special: bool = False) -> StreamCorpus:
    def tokenized(source: Source) -> Span:
        root = cache_root(config.cache_dir)
        return Span.whole(cached_tokens(source, tokenizer, root, config.text_field, parse_special))

    sources, given = training_sources(config), validation_sources(config)
    train = [tokenized(source) for source in sources]
    if given:
        whole = [tokenized(source) for source in given]
        validation = [span.head(budget) for span, budget in zip(whole, validation_budgets(config, given), strict=True)]
        if (used := sum(map(len, validation))) < (total := sum(map(len, whole))):
            log.info("Validating on the first %s of %s tokens (data.val_max_tokens)", f"{used:,}", f"{total:,}")
    else:
        parts = [
            span.hold_out(min(int(len(span) * config.val_fraction), budget))
            for span, budget in zip(train, validation_budgets(config, sources), strict=True)
        ]
        train, validation = [kept for kept, _ in parts], [held for _, held in parts]
    return StreamCorpus(config, tokenizer, sources, given, train, [span for span in validation if len(span) > 1])


def training_sources(config: DataConfig, find: Callable[[list[str]], list[Source]] = find_sources) -> list[Source]:
    """The sources of `data.path`, without the files that validation takes."""
    if config.path is None:
        return [python_source(cache_root(config.cache_dir))]
    held_out, sources = {file.resolve() for source in validation_sources(config) for file in source.files}, []
    for source in find(config.path):
        if piped := [str(file) for file in source.files if not file.is_file()]:
            raise DataError(
                f"{abridge(piped)} is not a regular file, and training reads its data twice. Save it as one."
            )
        kept = tuple(file for file in source.files if file.resolve() not in held_out)
        if not kept:
            log.warning("%s is the validation text too, so validation will flatter the model.", source.name)
        elif len(kept) < len(source.files):
            log.info(
                "%s: %d files are validation text, and are not trained on", source.name, len(source.files) - len(kept)
            )
        sources.append(replace(source, files=kept or source.files))
    return sources


def validation_sources(config: DataConfig) -> list[Source]:
    if config.val_path is not None:
        return find_sources(config.val_path, "valid")
    if config.path and split_index(Path(config.path[0]).expanduser(), "valid"):
        return find_sources(config.path, "valid")
    return []


def validation_budgets(config: DataConfig, sources: Sequence[Source]) -> list[int]:
    total = sum(source.weight for source in sources)
    return [int(config.val_max_tokens * source.weight / total) for source in sources]

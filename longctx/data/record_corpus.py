"""Data for fine-tuning, in which each record is one sample."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from longctx.config.schema import DataConfig, EvalConfig, Experiment
from longctx.data.chat_templates import with_chat_template
from longctx.data.corpus import Corpus, open_corpus, training_sources, validation_budgets, validation_sources
from longctx.data.mixture import Mixture
from longctx.data.record_cache import Kind, RecordCache, cached_records
from longctx.data.record_samples import Concatenation, Counts, Limits, RecordSamples, within_limits
from longctx.data.records import Record, records_of
from longctx.data.source_files import Source
from longctx.data.sources import separate_sources
from longctx.errors import ConfigError
from longctx.files import cache_root
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Some of a source's records."""

    source: Source
    cache: RecordCache
    records: range


@dataclass(frozen=True)
class RecordCorpus(Corpus):
    train: list[RecordSamples]
    validation: list[RecordSamples]
    counts: list[Counts]  # for each source
    held_out: list[Part]  # before any length limit

    @property
    def longest(self) -> int:
        return max(int(samples.lengths.max()) - 1 for samples in self.train + self.validation)

    @property
    def has_conversations(self) -> bool:
        return any((samples.cache.entries["kind"] == Kind.CONVERSATION).any() for samples in self.train)

    def mixture(self, seed: int) -> Mixture:
        if self.sources[0].sharded:
            return Mixture(self.train, [source.weight for source in self.sources], seed)
        return Mixture([Concatenation(self.train)], [1], seed)

    def validation_samples(self) -> list[RecordSamples]:
        return self.validation

    def held_out_records(self) -> Iterator[tuple[str, Record]]:
        return chain.from_iterable(
            islice(records_of(source, self.config.text_field), records.start, records.stop)
            for source, _, records in self.held_out
        )

    def summary(self) -> list[dict[str, Any]]:
        return [
            {"source": source.name, **asdict(counts), "samples": len(samples), "tokens": samples.n_tokens}
            for source, samples, counts in zip(self.sources, self.train, self.counts, strict=True)
        ]


def corpus_for(
    experiment: Experiment, tokenizer: Tokenizer, shortest: int = 0, *, prefer_records: bool = False
) -> Corpus:
    """Open the experiment's data, with the chat template that it names. Records under `shortest` tokens are dropped."""
    data, parse_special = experiment.data, experiment.tokenizer.parse_special
    tokenizer = with_chat_template(tokenizer, data.chat_template).with_fixed_date()
    if _takes_records(data, prefer_records):
        data = data.replace(min_length=max(data.min_length, shortest))
        return open_records(data, experiment.eval, tokenizer, experiment.seed, parse_special=parse_special)
    unused = [f"eval.{name}" for name in experiment.eval.changed() if name not in ("batch_size", "log_path")]
    if unused := unused + ["data.min_length"] * bool(data.min_length):
        raise ConfigError(
            f"{unused[0]} is for samples of one record each, and this run reads its data as a stream of text. "
            "Drop it, or set data.samples=records."
        )
    return open_corpus(data, tokenizer, parse_special=parse_special)


def open_records(
    config: DataConfig, evaluation: EvalConfig, tokenizer: Tokenizer, seed: int, *, parse_special: bool = False
) -> RecordCorpus:
    whole = partial(whole_source, config=config, tokenizer=tokenizer, parse_special=parse_special)
    sources, given = training_sources(config, separate_sources), validation_sources(config)
    parts, held_out = list(map(whole, sources)), list(map(whole, given))
    if not held_out:
        budgets = validation_budgets(config, sources)
        splits = [_hold_out(part, config, budget) for part, budget in zip(parts, budgets, strict=True)]
        parts, held_out = [kept for kept, _ in splits], [held for _, held in splits]
    held_out = first_records(held_out, evaluation.max_samples)

    limits, train, counts = Limits(config.min_length, config.seq_len, "data.min_length", "data.seq_len"), [], []
    for source, cache, records in parts:
        samples, count = within_limits(cache, records, limits, tokenizer)
        count.report(source.name, limits)
        train.append(samples if source.draw is None else samples.drawn(source.draw, seed))
        counts.append(count)
    validation = validation_samples(held_out, config, evaluation, tokenizer)
    return RecordCorpus(config, tokenizer, sources, given, train, validation, counts, held_out)


def whole_source(source: Source, config: DataConfig, tokenizer: Tokenizer, parse_special: bool = False) -> Part:
    cache = cached_records(source, tokenizer, cache_root(config.cache_dir), config.text_field, parse_special)
    return Part(source, cache, range(len(cache.entries)))


def first_records(parts: Sequence[Part], most: int | None) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        room = None if most is None else most - sum(len(each.records) for each in kept)
        kept.append(part._replace(records=part.records[:room]))
    return [part for part in kept if part.records]


def validation_limits(config: DataConfig, evaluation: EvalConfig) -> Limits:
    return Limits(evaluation.min_length, evaluation.max_length or config.seq_len, "eval.min_length", "eval.max_length")


def _takes_records(data: DataConfig, preferred: bool) -> bool:
    """Text files are a stream even where records are preferred: as a record, a book would lose all but its start."""
    if data.samples != "auto":
        return data.samples == "records"
    if not preferred or data.path is None:
        return False
    sources = separate_sources(data.path)
    return any(source.draw for source in sources) or all(
        source.holds_records(file, data.text_field) for source in sources for file in source.files
    )


def _hold_out(part: Part, config: DataConfig, budget: int) -> tuple[Part, Part]:
    sizes = np.minimum(np.diff(part.cache.offsets), config.seq_len)
    cut = len(sizes) - min(int(len(sizes) * config.val_fraction), _how_many_fit(sizes[::-1], budget))
    return part._replace(records=part.records[:cut]), part._replace(records=part.records[cut:])


def validation_samples(
    parts: Sequence[Part], config: DataConfig, evaluation: EvalConfig, tokenizer: Tokenizer
) -> list[RecordSamples]:
    limits, validation = validation_limits(config, evaluation), []
    budgets = validation_budgets(config, [part.source for part in parts])
    for (source, cache, records), budget in zip(parts, budgets, strict=True):
        samples, counts = within_limits(cache, records, limits, tokenizer)
        # Questions need no reply that fits, and a held-out few are no reason to stop a run.
        counts.report(f"Validation on {source.name}", limits, may_be_empty=True)
        if (fitting := _how_many_fit(samples.lengths, budget)) < len(samples):
            log.info("The validation loss is that of the first %d of them (data.val_max_tokens)", fitting)
        validation.append(samples.only(slice(fitting)))
    return [samples for samples in validation if len(samples)]


def _how_many_fit(sizes: np.ndarray, budget: int) -> int:
    """How many of the first samples fit in `budget` tokens, and at least one."""
    return max(int((sizes.cumsum() <= budget).sum()), 1)

"""What can be done ahead of a run: `prepare` fills the token cache, and `init` writes an untrained checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from longctx.config.schema import Experiment
from longctx.conversion import Written, save
from longctx.data.corpus import open_corpus, tokenizer_for
from longctx.data.sources import cache_root
from longctx.files import check_writable
from longctx.loading import starting_point
from longctx.models.registry import parse_model_config


@dataclass(frozen=True)
class Prepared:
    cache: Path
    vocab_size: int
    train_tokens: int
    validation_tokens: int
    sources: list[dict[str, object]]


def prepare(experiment: Experiment) -> Prepared:
    if experiment.checkpoint is None:
        parse_model_config(experiment.model)  # a mistake here should not wait for the run
        tokenizer = tokenizer_for(experiment.tokenizer, experiment.data)
    else:
        tokenizer = starting_point(experiment).tokenizer()
    corpus = open_corpus(experiment.data, tokenizer, parse_special=experiment.tokenizer.parse_special)
    sources = [
        {"source": source.name, "files": len(source.files), "documents": len(span.cache.offsets) - 1}
        | {"tokens": len(span), "samples": len(corpus.samples(span)), "weight": source.weight}
        for source, span in zip(corpus.sources, corpus.train, strict=True)
    ]
    train_tokens, validation_tokens = sum(map(len, corpus.train)), sum(map(len, corpus.validation))
    return Prepared(
        cache_root(experiment.data.cache_dir), tokenizer.vocab_size, train_tokens, validation_tokens, sources
    )


def initialize(experiment: Experiment, destination: Path, *, force: bool) -> Written:
    check_writable(destination, force=force, inputs=experiment.inputs)
    return save(starting_point(experiment), destination, force=force)

"""What can be done ahead of a run: `prepare` fills the token cache, and `init` writes an untrained checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from longctx.config.schema import Experiment
from longctx.conversion import Written, save
from longctx.data.corpus import tokenizer_for
from longctx.data.record_corpus import corpus_for
from longctx.data.sources import cache_root
from longctx.files import check_writable
from longctx.models.registry import parse_model_config
from longctx.tasks.selection import starting_point
from longctx.training.run_folder import inputs_of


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
    corpus = corpus_for(experiment, tokenizer)
    sizes = tokenizer.vocab_size, corpus.train_tokens, corpus.validation_tokens
    return Prepared(cache_root(experiment.data.cache_dir), *sizes, corpus.summary())


def initialize(experiment: Experiment, destination: Path, *, force: bool) -> Written:
    check_writable(destination, force=force, inputs=inputs_of(experiment))
    return save(starting_point(experiment), destination, force=force)

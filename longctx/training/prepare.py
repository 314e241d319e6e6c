"""What can be done ahead of a run: `prepare` fills the token cache, and `init` writes an untrained checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from longctx.config.schema import Experiment
from longctx.conversion import Written, save_checkpoint
from longctx.data.record_corpus import corpus_for
from longctx.files import cache_root, check_writable
from longctx.tasks import task_for
from longctx.training.run_folder import inputs_of


@dataclass(frozen=True)
class Prepared:
    cache: Path
    vocab_size: int
    train_tokens: int
    validation_tokens: int
    sources: list[dict[str, object]]


def prepare(experiment: Experiment) -> Prepared:
    task = task_for(experiment)
    tokenizer = task.starting_point().tokenizer()
    corpus = corpus_for(experiment, tokenizer, prefer_records=task.tunes)
    sizes = tokenizer.vocab_size, corpus.train_tokens, corpus.validation_tokens
    return Prepared(cache_root(experiment.data.cache_dir), *sizes, corpus.summary())


def initialize(experiment: Experiment, destination: Path, config: Path | None, *, force: bool) -> Written:
    check_writable(destination, force=force, inputs=[*inputs_of(experiment), config])
    return save_checkpoint(task_for(experiment).starting_point(), destination, force=force)

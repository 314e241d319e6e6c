"""The held-out questions of a run with `eval.method=generation`."""

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import Experiment
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus, validation_limits
from longctx.errors import DataError
from longctx.evaluation.qa import QADataset, qa_dataset


def qa_dataset_for(experiment: Experiment, start: Checkpoint, corpus: Corpus) -> QADataset | None:
    settings = experiment.eval
    if settings.method != "generation":
        return None
    assert isinstance(corpus, RecordCorpus)
    if not corpus.held_out:
        raise DataError(
            "eval.method=generation has no held-out records to ask. Set data.val_path or data.val_fraction."
        )
    name, limits = ", ".join(part.source.name for part in corpus.held_out), validation_limits(experiment.data, settings)
    records, parse_special = corpus.held_out_records(), experiment.tokenizer.parse_special
    return qa_dataset(name, records, start, corpus.tokenizer, settings, limits, experiment.seed, parse_special)

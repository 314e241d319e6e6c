"""What a run held out, which the evaluations read when they are given no data."""

import filecmp
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from longctx.checkpoints.runs import Run, run_of
from longctx.data.conversations import Conversation
from longctx.data.record_corpus import validation_samples, whole_source
from longctx.data.record_samples import Concatenation
from longctx.data.records import records_of
from longctx.data.sources import find_sources
from longctx.errors import DataError
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


def held_out_file(model: str, *, records: bool) -> Path:
    """The validation text of the run that a model is from, or its held-out `records`."""
    run = run_of(Path(model))
    if run is None or not (file := run.validation_records if records else run.validation_text).is_file():
        what = "held-out records" if records else "validation text"
        raise DataError(f"{model} comes with no {what}. Pass --data with a file, a folder or a glob.")
    return file


def has_conversations(run: Run) -> bool:
    sources = find_sources([str(run.validation_records)], "valid") if run.validation_records.is_file() else []
    return any(isinstance(record, Conversation) for source in sources for _, record in records_of(source))


def validated_records(run: Run, tokenizer: Tokenizer) -> Concatenation | None:
    """The held-out records within the run's own limits, as it validated on them. None if none is left."""
    experiment, (source,) = run.experiment(), find_sources([str(run.validation_records)], "valid")
    data = experiment.data.replace(text_field=None, cache_dir=None)  # the run has stored them in its own form
    part = whole_source(source, data, tokenizer, experiment.tokenizer.parse_special)
    samples = validation_samples([part], data, experiment.eval, tokenizer)
    return Concatenation(samples) if samples else None


def warn_of_other_validation(models: Sequence[str], file_of: Callable[[Run], Path]) -> None:
    """All models are scored on what the first one's run held out, and the others may have trained on that."""
    first, *others = (run_of(Path(model)) for model in models)
    assert first is not None
    for run in filter(None, others):
        if not (file_of(run).is_file() and filecmp.cmp(file_of(first), file_of(run), shallow=False)):
            log.warning(
                "All models are scored on what %s held out. %s held out other data, and may have trained on this. "
                "For a fair comparison, pass --data.",
                first.folder,
                run.folder,
            )

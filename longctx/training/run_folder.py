"""Creating, claiming and rewinding a run folder."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

import yaml

from longctx.checkpoints.runs import RUNS, Run
from longctx.config.schema import Experiment
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus
from longctx.data.sources import separate_sources
from longctx.errors import CheckpointError
from longctx.files import check_writable, exclusive, new_folder, read_lines, write_lines, write_text
from longctx.loading.sources import paths_read
from longctx.training.manifest import RunManifest, base_checksum


def inputs_of(experiment: Experiment) -> Iterator[str | Path | None]:
    """The paths that the experiment reads, which --force must spare."""
    yield from (*experiment.inputs, *paths_read(experiment.checkpoint))
    for paths, split in ((experiment.data.path, "train"), (experiment.data.val_path, "valid")):
        for source in separate_sources(paths, split) if paths else ():
            yield from source.files


def check_new(experiment: Experiment, *, force: bool) -> None:
    if experiment.run_dir is None:
        return
    run = Run(Path(experiment.run_dir).expanduser())
    if run.manifest.is_file() and not force:
        raise CheckpointError(
            f"{run.folder} already holds a run. Go on with `{run.resume_command()}`, "
            "name another run_dir, or pass --force to replace it."
        )
    check_writable(run.folder, force=force, inputs=inputs_of(experiment))


def create(experiment: Experiment, corpus: Corpus, accelerator: str, *, force: bool) -> Run:
    manifest = RunManifest.of(experiment, corpus).replace(base=base_checksum(experiment), accelerator=accelerator)
    run = Run(_reserve_name() if experiment.run_dir is None else Path(experiment.run_dir).expanduser())
    with new_folder(run.folder, force=force) as folder:
        new = Run(folder)
        _save_config(new, experiment.replace(run_dir=str(run.folder)))
        new.tokenizer.mkdir()
        corpus.tokenizer.save(new.tokenizer)
        if texts := [{"text": text} for text in corpus.validation_texts()]:
            write_lines(new.validation_text, texts)
        if isinstance(corpus, RecordCorpus) and corpus.held_out:
            write_lines(new.validation_records, (record._asdict() for _, record in corpus.held_out_records()))
        manifest.write(new)
    return run


def claim(run: Run) -> AbstractContextManager[None]:
    return exclusive(run.folder, f"Another process is training in {run.folder}. Stop it, or name another run_dir.")


def rewind(run: Run, manifest: RunManifest, experiment: Experiment, step: int) -> None:
    """Drop what an interrupted run wrote after its checkpoint at `step`, and note the settings from here on."""
    _save_config(run, experiment)
    manifest.replace(settings=experiment.to_dict()).write(run)
    write_lines(run.metrics, (record for record in read_lines(run.metrics) if step and record["step"] <= step))


def _reserve_name() -> Path:
    """Make a folder that is named after the time. Several runs may start in one second."""
    stamp, numbers = datetime.now().strftime("%Y%m%d-%H%M%S"), count(1)
    RUNS.mkdir(exist_ok=True)
    while True:
        folder = RUNS / (f"{stamp}-{number}" if (number := next(numbers)) > 1 else stamp)
        with suppress(FileExistsError):
            folder.mkdir()
            return folder


def _save_config(run: Run, experiment: Experiment) -> None:
    write_text(run.config, yaml.safe_dump(experiment.to_dict(), sort_keys=False, allow_unicode=True))

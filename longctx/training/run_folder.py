"""Creating, claiming and rewinding a run folder."""

import json
import shutil
from contextlib import AbstractContextManager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from longctx import __version__
from longctx.checkpoints.runs import FORMAT_VERSION, RUNS, Run
from longctx.config.schema import Experiment
from longctx.data.corpus import Corpus
from longctx.data.record_corpus import RecordCorpus
from longctx.errors import CheckpointError, DataError
from longctx.files import check_writable, exclusive, new_folder, read_versioned, write_json, write_text


def choose_folder(experiment: Experiment, *, force: bool) -> Run:
    if experiment.run_dir is None:
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        folders = (RUNS / (f"{stamp}-{n}" if n > 1 else stamp) for n in count(1))
        return Run(next(folder for folder in folders if not folder.exists()))
    run = Run(Path(experiment.run_dir).expanduser())
    if run.manifest.is_file():
        if not force:
            raise CheckpointError(
                f"{run.folder} already holds a run. Go on with `longctx train --resume {run.folder}`, "
                "name another run_dir, or pass --force to replace it."
            )
        with claim(run):
            pass
    check_writable(run.folder, force=force, inputs=experiment.inputs)
    return run


def create(run: Run, experiment: Experiment, corpus: Corpus, *, force: bool) -> None:
    with new_folder(run.folder, force=force) as folder:
        new = Run(folder)
        save_config(new, experiment)
        new.tokenizer.mkdir()
        corpus.tokenizer.save(new.tokenizer)
        if lines := [json.dumps({"text": text}) + "\n" for text in corpus.validation_texts()]:
            write_text(new.validation_text, "".join(lines))
        if isinstance(corpus, RecordCorpus) and corpus.held_out:
            records = (json.dumps(record._asdict()) + "\n" for _, record in corpus.held_out_records())
            write_text(new.validation_records, "".join(records))
        write_json(new.manifest, {"format_version": FORMAT_VERSION, "longctx": __version__, "data": corpus.identity()})


def save_config(run: Run, experiment: Experiment) -> None:
    write_text(run.config, yaml.safe_dump(experiment.to_dict(), sort_keys=False, allow_unicode=True))


def claim(run: Run) -> AbstractContextManager[None]:
    return exclusive(run.folder, f"Another process is training in {run.folder}. Stop it, or name another run_dir.")


def check_same_data(run: Run, corpus: Corpus) -> None:
    before, now = read_versioned(run.manifest, FORMAT_VERSION)["data"], corpus.identity()
    if before != now:
        changed = [source.name for source, entry in zip(corpus.sources, now, strict=True) if entry not in before]
        then_tokens, now_tokens = (sum(entry["tokens"] for entry in side) for side in (before, now))
        raise DataError(
            f"The data has changed since {run.folder} began, in {', '.join(changed) or 'its list of sources'} "
            f"({then_tokens:,} tokens then, {now_tokens:,} now). Restore it, or start a new run from these weights "
            f"with checkpoint={run.folder}."
        )


def rewind(run: Run, experiment: Experiment, step: int) -> None:
    """Drop what an interrupted run wrote after its checkpoint at `step`, and note the settings from here on."""
    save_config(run, experiment)
    for partial in run.folder.glob("checkpoints/.*.partial"):
        shutil.rmtree(partial)
    write_text(
        run.metrics, "".join(json.dumps(record) + "\n" for record in read_metrics(run) if record["step"] <= step)
    )


def read_metrics(run: Run) -> list[dict[str, Any]]:
    lines = run.metrics.read_text().splitlines(keepends=True) if run.metrics.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a killed run may have left half a line

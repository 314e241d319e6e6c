"""The finished trials of a test, kept on disk so that an interrupted test goes on."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from longctx import files
from longctx.checkpoints import migrations
from longctx.errors import CheckpointError, LongctxError, abridge
from longctx.models.base import LanguageModel
from longctx.sharding import ranks

FORMAT_VERSION = 2
RESULTS_FILE = "results.json"

# A named tuple, whose first three fields say which trial it is.
_Trial = TypeVar("_Trial", bound=NamedTuple)


class LogFormat(NamedTuple, Generic[_Trial]):
    test: str  # its name
    trial: Callable[..., _Trial]
    derived: tuple[str, ...] = ()  # the files that the test makes from its trials

    @property
    def header(self) -> str:
        return f"{self.test}.json"


class Setup:
    """All that a trial's outcome depends on. `values["model"]` lists the identity of each rank's part of the model."""

    def __init__(self, model: LanguageModel, values: Mapping[str, Any]) -> None:
        self.values, self._model_v1 = dict(values), ranks.all_gather_object(migrations.identity_v1(model))

    def differences(self, header: Path) -> list[str]:
        """Return the names of the values in which the test with this header differs."""
        stored = files.read_versioned(header, FORMAT_VERSION)
        if migrations.is_same_model_v1(stored.get("model") or [], self._model_v1):
            stored["model"] = self.values["model"]
        return [name for name, value in self.values.items() if stored.get(name) != value]


class TrialLog(dict[tuple[Any, ...], _Trial]):
    """The finished trials, by their first three fields. Only rank 0 touches the folder."""

    def __init__(self, folder: Path, form: LogFormat[_Trial], setup: Setup, *, force: bool) -> None:
        self._folder, self._form, self._setup, self._force = folder, form, setup, force
        self._header, self._lines, self._lock = folder / form.header, folder / "trials.jsonl", ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self._lock)
            self.update({trial[:3]: trial for trial in ranks.on_rank_zero(self._open)})
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def add(self, trial: _Trial) -> None:
        self[trial[:3]] = trial
        ranks.on_rank_zero(lambda: files.append_line(self._lines, _record(trial)))

    def _open(self) -> list[_Trial]:
        folder, header = self._folder, {"format_version": FORMAT_VERSION, **self._setup.values}
        if not self._header.is_file():
            if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
                raise CheckpointError(
                    f"{folder} holds something other than a {self._form.test} test. Name a new folder with --out."
                )
            with files.new_folder(folder) as new:
                files.write_json(new / self._header.name, header)
        self._lock.enter_context(
            files.exclusive(folder, f"Another test is running in {folder}. Stop it, or name another folder.")
        )
        if self._force:
            for name in (self._lines.name, *self._form.derived):
                (folder / name).unlink(missing_ok=True)
            files.write_json(self._header, header)
        if differing := self._setup.differences(self._header):
            raise CheckpointError(
                f"{self._folder} holds a test that differs in its {abridge(differing)}. "
                "Name another folder with --out, or pass --force to replace it."
            )
        with files.interpreting(self._lines):
            trials = [self._form.trial(**record) for record in files.read_lines(self._lines)]
        files.write_lines(self._lines, map(_record, trials))
        return trials


def _record(trial: NamedTuple) -> dict[str, Any]:
    return {name: value for name, value in trial._asdict().items() if value != ()}


def default_folder(parent: Path, form: LogFormat[Any], setup: Setup) -> Path:
    """The folder in `parent` that holds this test already, or else a new one that is named after it."""
    for header in sorted(parent.glob(f"*/{form.header}")):
        with suppress(LongctxError):  # a damaged folder is reported to whoever names it
            if not setup.differences(header):
                return header.parent
    return parent / hashlib.sha256(json.dumps(setup.values, sort_keys=True).encode()).hexdigest()[:8]

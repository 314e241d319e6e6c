"""`eval harness`: the tasks of lm-evaluation-harness."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter

from longctx.config.schema import ChatTemplate
from longctx.data.chat_templates import with_chat_template
from longctx.errors import ConfigError, DataError, LongctxError, is_out_of_memory, suggest
from longctx.files import FileKind, check_result_file, read_json_object, write_json, write_text
from longctx.loading.distributed import build_on_ranks
from longctx.sharding import ranks
from longctx.system.extras import import_extra
from longctx.tasks.selection import select
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_LENGTH_OF_UNKNOWN_MODEL = 2048
_RULER_LENGTHS = [4096 << doublings for doublings in range(6)]  # those that the harness's RULER has metrics for


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    filter: str | None
    value: float
    standard_error: float | None


@dataclass(frozen=True)
class HarnessResult:
    model: str
    sparse: bool | None  # after each prompt, in a batch of one
    approximations: list[str]
    ended_while_thinking: int  # of the generated replies
    max_length: int
    samples: Path | None
    scores: list[Score]


def run_harness(
    checkpoint: str | None,
    overrides: Sequence[str],
    tasks: Sequence[str],
    *,
    include_paths: Sequence[Path],
    limit: int | None,
    num_fewshot: int | None,
    metadata: str,
    batch_size: int,
    max_length: int | None,
    chat_template: ChatTemplate | None,
    samples: Path | None,
    seed: int,
    device: str,
    world_size: int,
    fast: bool,
    force: bool,
) -> HarnessResult:
    harness = import_extra("lm_eval", "harness", "`eval harness`")
    from longctx.evaluation.harness_model import HarnessModel

    chosen = select(checkpoint, overrides, fast=fast, device=device, world_size=world_size)
    tokenizer = with_chat_template(chosen.tokenizer(), chat_template or "hf").with_fixed_date()
    if samples is not None:
        check_result_file(samples, FileKind("a harness's samples", rb'\{"task": "[^"]*", "doc_id"'), force=force)
    length = max_length or chosen.config.trained_length or _LENGTH_OF_UNKNOWN_MODEL
    patterns = [name.strip() for given in tasks for name in given.split(",")]
    # With a seed of 0 these are the harness's own.
    seeds = dict.fromkeys(("numpy_random_seed", "torch_random_seed", "fewshot_random_seed"), 1234 + seed)
    with _task_metadata(metadata, tokenizer, length) as for_tasks:
        manager, names = _find_tasks(patterns, include_paths, for_tasks)
        model = build_on_ranks(chosen, device, tp_size=world_size)
        model.check_length(length)
        asked = HarnessModel(model, tokenizer, length, batch_size, seed)
        try:
            with redirect_stdout(sys.stderr):
                found = harness.simple_evaluate(
                    asked,
                    tasks=names,
                    task_manager=manager,
                    limit=limit,
                    num_fewshot=num_fewshot,
                    apply_chat_template=chat_template is not None,
                    log_samples=samples is not None,
                    random_seed=seed,
                    **seeds,
                )
        except LongctxError:
            raise
        except Exception as error:  # a task is other people's code and data, and may fail in any way
            if is_out_of_memory(error):
                raise
            raise DataError(
                f"The harness could not run {', '.join(tasks)}: {type(error).__name__}: {error}\n"
                "Check the task's file and, for data from the Hub, the network."
            ) from error
    if ranks.rank() > 0:  # the harness gives its results to a node's first rank alone
        return HarnessResult(chosen.name, None, [], 0, length, None, [])
    if samples is not None:
        lines = (
            json.dumps({"task": task, **sample}, default=_plain)
            for task, own in found["samples"].items()
            for sample in own
        )
        write_text(samples, "".join(f"{line}\n" for line in lines))
    return HarnessResult(
        chosen.name,
        chosen.config.decodes_sparsely or None,
        model.config.approximations,
        asked.unanswered,
        length,
        samples,
        [score for item in found["results"].items() for score in _scores(*item)],
    )


@contextmanager
def _task_metadata(given: str, tokenizer: Tokenizer, max_length: int) -> Iterator[dict[str, Any]]:
    """Tasks that make their own data, as RULER's do, need lengths and a tokenizer that transformers can open."""
    try:
        metadata = TypeAdapter(dict[str, Any]).validate_json(given)
    except ValueError:
        raise ConfigError(f"""--metadata {given} is no JSON object. Try '{{"max_seq_lengths": [4096]}}'.""") from None
    if lengths := [length for length in _RULER_LENGTHS if length <= max_length]:
        metadata.setdefault("max_seq_lengths", lengths)
    with TemporaryDirectory() as folder:
        try:
            _export(tokenizer, Path(folder))
            metadata.setdefault("tokenizer", folder)
        except DataError:  # most tasks need none
            log.info("transformers cannot hold this tokenizer. If a task needs one, name it in --metadata.")
        yield metadata


def _export(tokenizer: Tokenizer, folder: Path) -> None:
    for name, content in tokenizer.hf_files().items():
        (folder / name).write_bytes(content)
    # The harness opens the folder with trust_remote_code, and would run whatever a stranger's `auto_map` names.
    for path in folder.glob("*config.json"):
        write_json(path, {name: value for name, value in read_json_object(path).items() if name != "auto_map"})


def _find_tasks(tasks: Sequence[str], include_paths: Sequence[Path], metadata: dict[str, Any]) -> tuple[Any, list[str]]:
    """A task is a name, a pattern or a YAML file. Listing the harness's own takes seconds, so local ones come first."""
    files = [task for task in tasks if task.lower().endswith((".yaml", ".yml"))]
    if missing := [path for path in (*map(Path, files), *include_paths) if not path.exists()]:
        raise ConfigError(f"{missing[0]} does not exist. Check the path.")
    manager_of = import_extra("lm_eval.tasks", "harness", "`eval harness`").TaskManager
    for with_defaults in (False, True):
        manager = manager_of(include_path=list(include_paths), include_defaults=with_defaults, metadata=metadata)
        matches = {task: [task] if task in files else manager.match_tasks([task]) for task in tasks}
        if all(matches.values()):
            return manager, list(dict.fromkeys(name for names in matches.values() for name in names))
    unknown = next(task for task, names in matches.items() if not names)
    near = suggest(unknown, manager.all_tasks)
    raise ConfigError(
        f"The harness has no task {unknown}. {near if near.startswith('Did') else '`lm-eval ls tasks` lists them.'} "
        "For your own, give its YAML file, or its folder as --include-path."
    )


def _scores(task: str, values: dict[str, Any]) -> list[Score]:
    scores = []
    for key, value in values.items():
        metric, found, name = key.partition(",")
        if found and not metric.endswith("_stderr"):
            error = values.get(f"{metric}_stderr,{name}")
            known = float(error) if isinstance(error, int | float) else None
            scores.append(Score(task, metric, None if name == "none" else name, _plain(value), known))
    return scores


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and what JSON cannot hold as text."""
    return value.tolist() if hasattr(value, "tolist") else value if isinstance(value, int | float) else str(value)

"""`eval ruler`: running the tasks on one model or several, and reporting by length."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count, product, takewhile
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate, Seed
from longctx.config.settings import Settings
from longctx.data.chat_templates import with_chat_template
from longctx.display.plots import plot_scores
from longctx.display.progress import progress_bar
from longctx.errors import CheckpointError, ConfigError, suggest
from longctx.evaluation.replies import (
    ASK_PLAINLY,
    check_shared_readings,
    count_unanswered,
    greedy_reply,
    model_setup,
    read_once,
)
from longctx.evaluation.ruler.prompts import Prompt, Prompts
from longctx.evaluation.ruler.tasks import TASKS
from longctx.evaluation.ruler.texts import read_hotpotqa, read_prose, read_squad
from longctx.evaluation.trial_log import RESULTS_FILE, LogFormat, Setup, TrialLog, default_folder
from longctx.evaluation.variants import Mean, Variant, difference_of, mean_of
from longctx.files import write_json
from longctx.loading.distributed import build_on_ranks
from longctx.models.base import LanguageModel
from longctx.models.registry import meta_model
from longctx.planning.inference import check_cache_fits
from longctx.sharding import ranks
from longctx.system.hardware import pick_device

log = logging.getLogger(__name__)

_SHORTEST_DEFAULT, _LONGEST_DEFAULT = 4096, 32_768
_PLOT_FILE = "ruler.png"


class RulerGrid(Settings):
    """Which samples to run. None of this changes the outcome of a sample."""

    tasks: tuple[str, ...] | None = None
    lengths: tuple[PositiveInt, ...] | None = None
    samples: PositiveInt = 20
    threshold: Annotated[float, Field(ge=0, le=100)] | None = None

    @field_validator("tasks")
    @classmethod
    def _tasks_exist(cls, tasks: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if unknown := [name for name in tasks or () if name not in TASKS]:
            raise ValueError(f"RULER has no task {unknown[0]}. {suggest(unknown[0], TASKS)}")
        return tasks


class RulerSettings(Settings):
    questions: PositiveInt = 1  # at most, about each haystack
    remove_haystack: bool = False
    chat: bool | None = None  # None uses a chat template if there is one
    chat_template: ChatTemplate = "hf"
    seed: Seed = 0


class Trial(NamedTuple):
    task: str
    length: int
    sample: int
    text: str | None  # the digest of the text that the task drew on, and any later revision of the task
    prompt_tokens: int
    references: list[str]
    reply: str  # with any reasoning
    score: float
    further: Sequence[tuple[list[str], str]] = ()  # the references and the reply of each further question

    @property
    def answers(self) -> list[tuple[list[str], str]]:
        return [(self.references, self.reply), *self.further]


_LOG = LogFormat("ruler", Trial)


@dataclass(frozen=True)
class RulerResult:
    samples_per_cell: int
    out: Path
    by_task: list[dict[str, Any]]  # for each model and task, the score out of 100 at each length, and its error
    models: list[dict[str, Any]]  # for each model, the mean over the tasks at each length, and how it was run
    differences: list[dict[str, Any]] | None  # of each further model's mean from the first's


def run_ruler(
    variants: Sequence[Variant],
    settings: RulerSettings,
    grid: RulerGrid,
    *,
    haystack: Sequence[str],
    squad: Path | None,
    hotpotqa: Path | None,
    out: Path,
    device: str,
    world_size: int,
    force: bool,
) -> RulerResult:
    chosen = [each.checkpoint for each in variants]
    out = out.expanduser()
    tasks, texts = _tasks_and_texts(grid, haystack, squad, hotpotqa)
    lengths = sorted(set(grid.lengths or _default_lengths(chosen)))
    cells = list(product(tasks, lengths, range(grid.samples)))
    prompts = [_prompts_for(each, texts, settings) for each in chosen]
    for each, own in zip(chosen, prompts, strict=True):  # a mistake in the last model need not wait for the first
        meta_model(each.config).check_length(lengths[-1])
        check_cache_fits(each.config, lengths[-1], 1, pick_device(device), world_size)
        if settings.questions > 1:
            check_shared_readings(each.config)
        for cell in cells:
            own.smallest(*cell)
    if out.is_file() or (any(out.glob("[!.]*")) and not any(out.glob(f"*/{_LOG.header}"))):
        raise CheckpointError(f"{out} holds something other than RULER's results. Name a new folder with --out.")

    by_task, models, curves, samples = [], [], [], []
    for (name, each), own in zip(variants, prompts, strict=True):
        model = build_on_ranks(each, device, tp_size=world_size)
        approximations, (folder, trials) = model.config.approximations, _run(model, own, cells, out, force=force)
        del model  # before the next is loaded
        scores = {n: [[_score(trials[task, n, i]) for i in range(grid.samples)] for task in tasks] for n in lengths}
        table = {task: {n: mean_of(scores[n][row]) for n in lengths} for row, task in enumerate(tasks)}
        totals = {n: mean_of(*scores[n]) for n in lengths}
        bar = grid.threshold
        effective = None if bar is None else max((n for n in lengths if totals[n].value > bar), default=0)
        replies = {
            "{} at {}, sample {}".format(*cell) + (f", question {index + 1}" if index else ""): reply
            for cell in cells
            for index, (_, reply) in enumerate(trials[cell].answers)
        }
        notes = {"approximations": approximations, "ended_while_thinking": count_unanswered(replies, ASK_PLAINLY)}
        by_task += [{"model": name, "task": task, **_columns(row)} for task, row in table.items()]
        models.append(
            {"model": name, **_columns(totals), "effective_length": effective, **notes, "trials": str(folder)}
        )
        curves.append((name, [(n, total.value) for n, total in totals.items()]))
        samples.append(scores)
    differences = [
        {"model": name, **_columns({n: difference_of(own[n], samples[0][n]) for n in lengths})}
        for (name, _), own in zip(variants[1:], samples[1:], strict=True)
    ]
    result = RulerResult(grid.samples, out, by_task, models, differences or None)
    if ranks.rank() == 0:
        write_json(out / RESULTS_FILE, asdict(result) | {"out": str(out)})
        plot_scores(curves, grid.threshold, out / _PLOT_FILE)
    return result


def _run(
    model: LanguageModel, prompts: Prompts, cells: Sequence[tuple[str, int, int]], out: Path, *, force: bool
) -> tuple[Path, Mapping[tuple[Any, ...], Trial]]:
    """Run what the model's folder lacks. A sample that was made from another text, or in another way, is run again."""
    asking = {"chat": prompts.chat and prompts.frame(), "remove_haystack": prompts.remove_haystack}
    values = model_setup(model, prompts.tokenizer) | asking | {"seed": prompts.seed}
    values["questions"] = prompts.questions if prompts.questions > 1 else None
    setup = Setup(model, json.loads(json.dumps(values)))
    digests = {name: hashlib.sha256(json.dumps(text).encode()).hexdigest()[:16] for name, text in prompts.texts.items()}
    text_of = {name: task.needs and digests.get(task.needs) for name, task in TASKS.items()}
    text_of |= {name: f"{text_of[name] or ''}/{task.revision}" for name, task in TASKS.items() if task.revision > 1}
    folder = ranks.on_rank_zero(lambda: default_folder(out, _LOG, setup))
    with TrialLog(folder, _LOG, setup, force=force) as done:
        left = [cell for cell in cells if cell not in done or done[cell].text != text_of[cell[0]]]
        log.info(
            "%d of %d samples to run. They are kept in %s, so the same command goes on.", len(left), len(cells), folder
        )
        with progress_bar("Reading", sum(length for _, length, _ in left), unit="tokens") as advance:
            for name, length, index in left:
                task, asked = TASKS[name], prompts.make(name, length, index)
                replies = _replies(model, prompts, asked, length, task.max_new_tokens, advance)
                (references, reply), *further = zip((each.references for each in asked), replies, strict=True)
                score, tokens = task.score(reply, references), len(asked[0].ids)
                done.add(Trial(name, length, index, text_of[name], tokens, references, reply, score, tuple(further)))
    return folder, done


def _replies(
    model: LanguageModel,
    prompts: Prompts,
    asked: Sequence[Prompt],
    length: int,
    max_new_tokens: int,
    progress: Callable[[int], object],
) -> list[str]:
    """Reply to each prompt within `length`. What several prompts start with is read once."""
    reply = partial(greedy_reply, model, prompts.tokenizer, chat=prompts.chat)
    if len(asked) == 1:
        progress(length - len(asked[0].ids))
        return [reply(asked[0].ids, max_new_tokens, progress=progress)]
    columns = zip(*(ids[:-1] for ids, _ in asked), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    read = read_once(model, shared, progress)
    progress(length - len(shared))
    return [reply(ids[len(shared) :], min(max_new_tokens, length - len(ids)), cache=read.fork()) for ids, _ in asked]


def _score(trial: Trial) -> float:
    return 100 * fmean(TASKS[trial.task].score(reply, references) for references, reply in trial.answers)


def _tasks_and_texts(
    grid: RulerGrid, haystack: Sequence[str], squad: Path | None, hotpotqa: Path | None
) -> tuple[list[str], dict[str, Any]]:
    """By default, every task whose text is at hand."""
    given = {"haystack": haystack, "squad": squad, "hotpotqa": hotpotqa}
    lacking = {name: task.needs for name, task in TASKS.items() if task.needs and given[task.needs] is None}
    tasks = [name for name in TASKS if name in (grid.tasks or TASKS.keys() - lacking)]
    for name, option in lacking.items():
        if name in tasks:
            raise ConfigError(f"{name} asks the questions of a data set. Name its JSON file with --{option}.")
        if not grid.tasks:
            log.warning("%s is left out, and so is not in the total. Name its data with --%s.", name, option)
    needed = {TASKS[name].needs for name in tasks}
    if unused := [option for option, value in given.items() if value and option not in needed]:
        raise ConfigError(f"None of the tasks {', '.join(tasks)} reads --{unused[0]}. Drop it, or add a --task.")
    texts = {
        "haystack": "haystack" in needed and read_prose(haystack),
        "squad": squad and read_squad(squad),
        "hotpotqa": hotpotqa and read_hotpotqa(hotpotqa),
    }
    return tasks, {name: text for name, text in texts.items() if text}


def _default_lengths(chosen: Sequence[Checkpoint]) -> list[int]:
    """Doubling, up to what all the models were trained on."""
    longest = min(_LONGEST_DEFAULT, *(each.config.trained_length or _LONGEST_DEFAULT for each in chosen))
    return list(takewhile(lambda n: n <= longest, (_SHORTEST_DEFAULT << n for n in count()))) or [longest]


def _prompts_for(checkpoint: Checkpoint, texts: Mapping[str, Any], settings: RulerSettings) -> Prompts:
    tokenizer = with_chat_template(checkpoint.tokenizer(), settings.chat_template).with_fixed_date()
    chat = tokenizer.chat_template is not None if settings.chat is None else settings.chat
    return Prompts(tokenizer, texts, chat, settings.seed, settings.remove_haystack, settings.questions)


def _columns(scores: Mapping[int, Mean]) -> dict[str, float | None]:
    columns = dict[str, float | None]()
    for length, (score, error) in scores.items():
        columns |= {str(length): round(score, 1), f"{length}_error": error and round(error, 1)}
    return columns

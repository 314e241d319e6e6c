"""The needle test: can a model find a number that is hidden at some depth in a long text?"""

import hashlib
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, count, islice, product, takewhile
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate, Seed, Share
from longctx.config.settings import Settings
from longctx.data.chat_templates import with_chat_template
from longctx.data.draws import below
from longctx.data.needles import MAX_NEEDLES, PASSKEY_FILLER, Needle, Needles, mentions, numbers_in
from longctx.data.samples import Ids
from longctx.data.sources import find_sources, python_help
from longctx.display.plots import plot_heat_map
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError, DataError
from longctx.evaluation.replies import (
    ASK_PLAINLY,
    check_shared_readings,
    count_unanswered,
    greedy_reply,
    model_setup,
    read_once,
)
from longctx.evaluation.trial_log import RESULTS_FILE, LogFormat, Setup, TrialLog, default_folder
from longctx.evaluation.variants import Variant, difference_of, mean_of
from longctx.files import write_json
from longctx.loading.distributed import build_on_ranks
from longctx.models.base import LanguageModel
from longctx.planning.inference import check_cache_fits
from longctx.sharding import ranks
from longctx.system.hardware import pick_device
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.chat import FIXED_DATE
from longctx.tokenizers.reasoning import answer_in, opens_reasoning
from longctx.tokenizers.streaming import split_into_chunks

log = logging.getLogger(__name__)

_ANSWER_TOKENS = 20
_HAYSTACK_TOKENS = 1 << 22  # no more is read, so that a trial does not depend on the other lengths of its run
_LONGEST_DEFAULT = 32_768
_REDRAWS = 100
_PLOT_FILE = "heatmap.png"


class Trial(NamedTuple):
    length: int
    depth: float
    trial: int
    number: int
    reply: str  # with any reasoning
    found: bool = False

    def scored(self) -> "Trial":
        return self._replace(found=mentions(answer_in(self.reply), self.number))


_LOG = LogFormat("needle", Trial, derived=(RESULTS_FILE, _PLOT_FILE))


class NeedleGrid(Settings):
    """Which trials to run. None of this changes the outcome of a trial."""

    lengths: tuple[PositiveInt, ...] | None = None
    depths: tuple[Share, ...] | None = None
    trials: PositiveInt | None = None
    threshold: Share = 0.9


class NeedleTask(Settings):
    needles: Annotated[int, Field(ge=1, le=MAX_NEEDLES)] = 1
    questions: PositiveInt | None = None  # that share one reading of a prompt; None gives each trial its own prompt
    passkey: bool = False
    remove_needle: bool = False
    chat: bool | None = None  # None uses a chat template if there is one
    chat_template: ChatTemplate = "hf"
    seed: Seed = 0

    @model_validator(mode="after")
    def _needles_suit_the_task(self) -> Self:
        if self.passkey and self.needles > 1:
            raise ValueError("There is one pass key. Drop --passkey or --needles.")
        if self.questions and self.questions > self.needles:
            raise ValueError(
                f"--questions {self.questions} needs as many needles, not {self.needles}. Raise --needles."
            )
        return self


@dataclass(frozen=True)
class Retrieval:
    model: str
    task: dict[str, Any]
    trials_per_cell: int
    accuracy: float
    standard_error: float | None  # of the accuracy, from the spread between readings
    effective_length: int  # the longest at which accuracy reaches the threshold, as it does at all shorter ones; or 0
    threshold: float
    out: Path
    by_length: list[dict[str, float]]
    approximations: list[str]
    ended_while_thinking: int  # of the trials
    versus: list[dict[str, Any]] | None = None  # other settings, on the same trials


def needle_test(
    variants: Sequence[Variant],
    haystack: Sequence[str],
    task: NeedleTask,
    grid: NeedleGrid,
    *,
    out: Path | None,
    device: str,
    world_size: int,
    force: bool,
) -> Retrieval:
    """Test the first variant, and then the others beside it. Their folders are inside its own."""
    run = partial(_test, haystack=haystack, task=task, device=device, world_size=world_size, force=force)
    lengths = _with_defaults(grid, task, variants[0].checkpoint.config.trained_length)[0]
    grid = grid.replace(lengths=tuple(lengths))
    (result, first), rows = run(variants[0].checkpoint, grid=grid, out=out, parent=Path("needle")), []
    for name, chosen in variants[1:]:
        own, readings = run(chosen, grid=grid, out=None, parent=result.out)
        difference, error = difference_of(readings, first)
        row = {"model": name, "accuracy": own.accuracy, "standard_error": own.standard_error}
        rows.append(row | {"difference": difference, "difference_error": error, "out": str(own.out)})
    if rows:
        _write(result := replace(result, versus=rows))
    return result


def _write(result: Retrieval) -> None:
    if ranks.rank() == 0:
        write_json(result.out / RESULTS_FILE, asdict(result) | {"out": str(result.out)})


def _test(
    chosen: Checkpoint,
    haystack: Sequence[str],
    task: NeedleTask,
    grid: NeedleGrid,
    *,
    out: Path | None,
    parent: Path,
    device: str,
    world_size: int,
    force: bool,
) -> tuple[Retrieval, list[list[float]]]:
    """Return the result and, for each length, the accuracy of each trial over the depths."""
    tokenizer = with_chat_template(chosen.tokenizer(), task.chat_template).with_fixed_date()
    task = task.replace(chat=tokenizer.chat_template is not None) if task.chat is None else task
    trials = _Trials(tokenizer, task, _haystack(haystack, tokenizer, task))
    lengths, depths, repeats = _with_defaults(grid, task, chosen.config.trained_length)
    check_cache_fits(chosen.config, lengths[-1], 1, pick_device(device), world_size)
    trials.check_room(lengths[0])
    if task.questions:
        check_shared_readings(chosen.config)
    model = build_on_ranks(chosen, device, tp_size=world_size)
    model.check_length(lengths[-1], _ANSWER_TOKENS)

    digest = hashlib.sha256(trials.haystack.tobytes()).hexdigest()
    closes = (task.chat and opens_reasoning(tokenizer.chat_frame()[1])) or None
    date = FIXED_DATE.isoformat() if task.chat and tokenizer.prints_date else None
    prompting = {"haystack": digest, "closed_think": closes, "date": date}
    setup = Setup(model, task.to_dict() | model_setup(model, tokenizer) | prompting)
    out = out.expanduser() if out else ranks.on_rank_zero(lambda: default_folder(parent, _LOG, setup))
    cells = list(product(lengths, depths, range(repeats)))
    with TrialLog(out, _LOG, setup, force=force) as done:
        left = [cell for cell in cells if cell not in done]
        log.info(
            "%d of %d trials to run. They are kept in %s, so the same command goes on.", len(left), len(cells), out
        )
        for trial in trials.run(model, left):
            done.add(trial)
        found = {cell: done[cell].scored().found for cell in cells}
        table = [
            [fmean(found[length, depth, index] for index in range(repeats)) for length in lengths] for depth in depths
        ]
        means = [fmean(column) for column in zip(*table, strict=True)]
        holding = list(takewhile(lambda index: means[index] >= grid.threshold - 1e-9, range(len(lengths))))
        rows = [
            {"length": length, "accuracy": means[index]}
            | {f"{100 * depth:.4g}%": row[index] for depth, row in zip(depths, table, strict=True)}
            for index, length in enumerate(lengths)
        ]
        effective = lengths[holding[-1]] if holding else 0
        replies = {"length {}, depth {:g}, trial {}".format(*cell): done[cell].reply for cell in cells}
        readings = [
            [fmean(found[length, depth, index] for depth in depths) for index in range(repeats)] for length in lengths
        ]
        scores = repeats, fmean(means), mean_of(*readings).error, effective, grid.threshold, out, rows
        notes = model.config.approximations, count_unanswered(replies, ASK_PLAINLY)
        result = Retrieval(chosen.name, task.to_dict(), *scores, *notes)
        _write(result)
        if ranks.rank() == 0:
            plot_heat_map(table, lengths, depths, out / _PLOT_FILE)
    return result, readings


def _with_defaults(grid: NeedleGrid, task: NeedleTask, trained: int | None) -> tuple[list[int], list[float], int]:
    """By default, lengths double up to the trained one. With several needles, the one asked for is never at an end."""
    longest = min(trained or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    doubling = takewhile(lambda length: length < longest, (2**n for n in count(9)))
    lengths = grid.lengths or [*doubling, longest - _ANSWER_TOKENS + 1]
    if task.questions and grid.depths:
        raise ConfigError("The needles that --questions asks for stand at even depths. Drop it, or --depth.")
    by_default = (
        [n / 10 for n in range(11)] if task.needles == 1 and not task.questions else _even(task.questions or 10)
    )
    depths = grid.depths or by_default
    return sorted(set(lengths)), sorted(set(depths)), grid.trials or (10 if task.needles == 1 else 5)


def _even(depths: int) -> list[float]:
    return [n / (depths + 1) for n in range(1, depths + 1)]


def _haystack(paths: Sequence[str], tokenizer: Tokenizer, task: NeedleTask) -> Ids:
    if not paths:
        texts = [PASSKEY_FILLER * 64] if task.passkey else python_help()
        return np.array([token for text in texts for token in tokenizer.encode(text)])
    documents = (chain(document, "\n") for source in find_sources(paths, "valid") for document in source.documents())
    chunks = (chunk for document in documents for chunk in split_into_chunks(document, tokenizer))
    ids = np.fromiter(
        islice(chain.from_iterable(chunk.encode(tokenizer) for chunk in chunks), _HAYSTACK_TOKENS), np.int64
    )
    if not tokenizer.decode(ids[:4096]).strip():
        raise DataError(f"There is no text in {', '.join(paths)}. Give files that have some.")
    return ids


class _Trials:
    def __init__(self, tokenizer: Tokenizer, task: NeedleTask, haystack: Ids) -> None:
        self._tokenizer, self._task, self.haystack = tokenizer, task, haystack
        self._needles = Needles(tokenizer, "test", "passkey" if task.passkey else "needle", bool(task.chat))

    def check_room(self, length: int) -> None:
        if self._task.questions:
            self._shared_context(length, 0)
        else:
            self._own_prompt(length, 0, 0)

    def run(self, model: LanguageModel, cells: Sequence[tuple[int, float, int]]) -> Iterator[Trial]:
        if not self._task.questions:
            with progress_bar("Reading", sum(length for length, *_ in cells), unit="tokens") as advance:
                for cell in cells:
                    prompt, asked = self._own_prompt(*cell)
                    reply = greedy_reply(model, self._tokenizer, prompt.tolist(), _ANSWER_TOKENS, progress=advance)
                    yield Trial(*cell, asked.number, reply).scored()
            return
        readings = defaultdict[tuple[int, int], list[float]](list)
        for length, depth, index in cells:
            readings[length, index].append(depth)
        with progress_bar("Reading", sum(length for length, _ in readings), unit="tokens") as advance:
            for (length, index), depths in readings.items():
                yield from self._read_once(model, length, depths, index, advance)

    def _read_once(
        self, model: LanguageModel, length: int, depths: Sequence[float], index: int, progress: Callable[[int], object]
    ) -> Iterator[Trial]:
        context, asked = self._shared_context(length, index)
        read = read_once(model, context.tolist(), progress)
        for depth in depths:
            cache, needle = read.fork(), asked[depth]
            reply = greedy_reply(model, self._tokenizer, self._needles.question(needle), _ANSWER_TOKENS, cache=cache)
            yield Trial(length, depth, index, needle.number, reply).scored()

    def _own_prompt(self, length: int, depth: float, index: int) -> tuple[Ids, Needle]:
        """A prompt and the needle that it asks for, which depend on the seed and the cell alone."""
        task = self._task
        rng = random.Random(f"{task.seed}:{length}:{depth:.6f}:{index}")
        filler, needles = self._draw(rng, length)
        earlier = below(rng, task.needles - 1)
        others = [
            depth * rng.random() if n < earlier else depth + (1 - depth) * rng.random() for n in range(task.needles - 1)
        ]
        depths = [None if task.remove_needle else depth, *others]
        return self._needles.prompt(needles, depths, filler, length), needles[0]

    def _shared_context(self, length: int, index: int) -> tuple[Ids, dict[float, Needle]]:
        """A prompt with room for its longest question, and the needles to ask for, by depth."""
        task = self._task
        rng = random.Random(f"{task.seed}:{length}:{index}")
        filler, needles = self._draw(rng, length)
        asked = dict(zip(_even(task.questions or 1), needles, strict=False))
        depths = [
            *(None if task.remove_needle else depth for depth in asked),
            *(rng.random() for _ in needles[len(asked) :]),
        ]
        longest = max(len(self._needles.question(needle)) for needle in asked.values())
        return self._needles.context(needles, depths, filler, length, longest), asked

    def _draw(self, rng: random.Random, length: int) -> tuple[Ids, list[Needle]]:
        """A stretch of the haystack, and needles. Those to ask for come first, and have numbers that it lacks."""
        start, asked = below(rng, len(self.haystack)), self._task.questions or 1
        filler = self.haystack[np.arange(start, start + min(length, len(self.haystack))) % len(self.haystack)]
        taken = numbers_in(self._tokenizer.decode(filler.tolist()))
        for _ in range(_REDRAWS):
            needles = self._needles.draw(rng, self._task.needles)
            if taken.isdisjoint(str(needle.number) for needle in needles[:asked]):
                return filler, needles
        raise DataError("The haystack holds most numbers already, so finding one proves nothing. Use other text.")

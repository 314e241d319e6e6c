"""The needle test: can a model find a number that is hidden at some depth in a long text?"""

import hashlib
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, count, islice, product, takewhile
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from longctx.checkpoints.saved_cache import identity
from longctx.config.schema import ChatTemplate, Seed
from longctx.config.settings import Settings
from longctx.data.chat_templates import with_chat_template
from longctx.data.needles import MAX_NEEDLES, PASSKEY_FILLER, Needles, below, mentions
from longctx.data.samples import Ids
from longctx.data.sources import find_sources, python_help
from longctx.display.plots import plot_heat_map
from longctx.display.progress import progress_bar
from longctx.errors import DataError
from longctx.evaluation.trial_log import PLOT_FILE, RESULTS_FILE, Trial, TrialLog, default_folder
from longctx.files import write_json
from longctx.inference import GenerationConfig, NativeEngine, Stops, TextGenerator
from longctx.loading.distributed import build_on_ranks
from longctx.models.base import LanguageModel
from longctx.models.sampling import Sampling
from longctx.sharding import ranks
from longctx.tasks.selection import select
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import split_into_chunks

log = logging.getLogger(__name__)

_ANSWER_TOKENS = 20
_HAYSTACK_TOKENS = 1 << 22  # no more is read, so that a trial does not depend on the other lengths of its run
_LONGEST_DEFAULT = 32_768
_REDRAWS = 100
_Share = Annotated[float, Field(ge=0, le=1)]


class NeedleGrid(Settings):
    """Which trials to run. None of this changes the outcome of a trial."""

    lengths: tuple[PositiveInt, ...] | None = None
    depths: tuple[_Share, ...] | None = None
    trials: PositiveInt | None = None
    threshold: _Share = 0.9


class NeedleTask(Settings):
    needles: Annotated[int, Field(ge=1, le=MAX_NEEDLES)] = 1
    passkey: bool = False
    remove_needle: bool = False
    chat: bool | None = None  # None uses a chat template if there is one
    chat_template: ChatTemplate = "hf"
    seed: Seed = 0

    @model_validator(mode="after")
    def _one_passkey(self) -> Self:
        if self.passkey and self.needles > 1:
            raise ValueError("There is one pass key. Drop --passkey or --needles.")
        return self


@dataclass(frozen=True)
class Retrieval:
    model: str
    task: dict[str, Any]
    trials_per_cell: int
    accuracy: float
    effective_length: int  # the longest at which accuracy reaches the threshold, as it does at all shorter ones; or 0
    threshold: float
    out: Path
    by_length: list[dict[str, float]]


def needle_test(
    checkpoint: str | None,
    overrides: Sequence[str],
    haystack: Sequence[str],
    task: NeedleTask,
    grid: NeedleGrid,
    *,
    out: Path | None,
    device: str,
    world_size: int,
    force: bool,
) -> Retrieval:
    chosen = select(checkpoint, overrides)
    tokenizer = with_chat_template(chosen.tokenizer(), task.chat_template)
    task = task.replace(chat=tokenizer.chat_template is not None) if task.chat is None else task
    trials = _Trials(tokenizer, task, _haystack(haystack, tokenizer, task))
    lengths, depths, repeats = _with_defaults(grid, task, chosen.config.trained_length)
    trials.prompt(lengths[0], 0, 0)  # is there room?
    model = build_on_ranks(chosen, device, tp_size=world_size)
    model.check_length(lengths[-1], _ANSWER_TOKENS)

    digest = hashlib.sha256(trials.haystack.tobytes()).hexdigest()
    setup = task.to_dict() | {
        "model": ranks.all_gather_object(identity(model)),
        "tokenizer": tokenizer.fingerprint,
        "haystack": digest,
    }
    out = out.expanduser() if out else ranks.on_rank_zero(lambda: default_folder(Path("needle"), setup))
    cells = list(product(lengths, depths, range(repeats)))
    with TrialLog(out, setup, force=force) as done:
        left = [cell for cell in cells if cell not in done]
        log.info(
            "%d of %d trials to run. They are kept in %s, so the same command goes on.", len(left), len(cells), out
        )
        with progress_bar("Reading", sum(length for length, *_ in left), unit="tokens") as advance:
            for cell in left:
                done.add(trials.run(model, *cell, advance))
        table = [
            [fmean(done[length, depth, index].found for index in range(repeats)) for length in lengths]
            for depth in depths
        ]
        means = [fmean(column) for column in zip(*table, strict=True)]
        holding = list(takewhile(lambda index: means[index] >= grid.threshold - 1e-9, range(len(lengths))))
        rows = [
            {"length": length, "accuracy": means[index]}
            | {f"{100 * depth:.4g}%": row[index] for depth, row in zip(depths, table, strict=True)}
            for index, length in enumerate(lengths)
        ]
        effective = lengths[holding[-1]] if holding else 0
        result = Retrieval(chosen.name, task.to_dict(), repeats, fmean(means), effective, grid.threshold, out, rows)
        if ranks.rank() == 0:
            write_json(out / RESULTS_FILE, asdict(result) | {"out": str(out)})
            plot_heat_map(table, lengths, depths, out / PLOT_FILE)
    return result


def _with_defaults(grid: NeedleGrid, task: NeedleTask, trained: int | None) -> tuple[list[int], list[float], int]:
    """By default, lengths double up to the trained one. With several needles, the one asked for is never at an end."""
    longest = min(trained or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    doubling = takewhile(lambda length: length < longest, (2**n for n in count(9)))
    lengths = grid.lengths or [*doubling, longest - _ANSWER_TOKENS + 1]
    depths = grid.depths or ([n / 10 for n in range(11)] if task.needles == 1 else [n / 11 for n in range(1, 11)])
    return sorted(set(lengths)), sorted(set(depths)), grid.trials or (10 if task.needles == 1 else 5)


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

    def prompt(self, length: int, depth: float, index: int) -> tuple[Ids, int]:
        """The prompt and its number, which depend on the seed and the cell alone."""
        task = self._task
        rng = random.Random(f"{task.seed}:{length}:{depth:.6f}:{index}")
        start = below(rng, len(self.haystack))
        filler = self.haystack[np.arange(start, start + min(length, len(self.haystack))) % len(self.haystack)]
        text = self._tokenizer.decode(filler.tolist())
        drawn = (self._needles.draw(rng, task.needles) for _ in range(_REDRAWS))
        if (needles := next((each for each in drawn if not mentions(text, each[0].number)), None)) is None:
            raise DataError("The haystack holds most numbers already, so finding one proves nothing. Use other text.")
        earlier = below(rng, task.needles - 1)
        others = [
            depth * rng.random() if n < earlier else depth + (1 - depth) * rng.random() for n in range(task.needles - 1)
        ]
        depths = [None if task.remove_needle else depth, *others]
        return self._needles.prompt(needles, depths, filler, length), needles[0].number

    def run(
        self, model: LanguageModel, length: int, depth: float, index: int, progress: Callable[[int], object]
    ) -> Trial:
        prompt, number = self.prompt(length, depth, index)
        tokenizer, stops = self._tokenizer, Stops.of_model(model.config, self._tokenizer)
        controls = [token for token in {tokenizer.bos_id, tokenizer.pad_id} - stops.token_ids if token is not None]
        config = GenerationConfig(_ANSWER_TOKENS, Sampling(suppress_tokens=tuple(controls)), stops)
        generator = TextGenerator(NativeEngine(model), tokenizer)
        text = generator.generate([prompt.tolist()], config, continue_text=True, progress=progress)[0].text
        return Trial(length, depth, index, number, text, mentions(text, number))

"""Advancing caches over given tokens: all in one step, or a prompt in chunks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.cache import Cache, SequenceCache
from longctx.config.arithmetic import ceil_div
from longctx.kernels.transfer import to_host
from longctx.layout import Layout, Phase, pack_rows, pad_rows
from longctx.runtime.inputs import check_inputs
from longctx.runtime.interface import CausalModel
from longctx.runtime.runners import Runner
from longctx.runtime.step import Step

# In a smaller chunk of a prompt, a GPU would be done with a layer before the host has launched the next.
_FEWEST_TOKENS_FOR_A_GPU = 8192

Progress = Callable[[int], object]


class Chunk(NamedTuple):
    """The tokens [start, stop) of a prompt."""

    start: int
    stop: int
    phase: Phase


def plan_chunks(model: CausalModel, past: int, length: int, cuts: Iterable[int] = ()) -> list[Chunk]:
    """Cut `length` tokens that follow `past` cached ones into the chunks of their prefill.

    `cuts` are further places to pause at. They change nothing but the rounding, so a model whose results depend on a
    call's length takes none.
    """
    if model.config.depends_on_call_length:
        return [Chunk(0, length, Phase.PREFILL)]
    size = model.prefill_chunk_size
    if model.device.type == "cuda":
        size *= ceil_div(_FEWEST_TOKENS_FOR_A_GPU, size)
    tail = max(length - model.exact_tail, 0) if model.exact_tail else length
    start = min(max(model.exact_start - past, 0), tail)
    middle = Phase.CACHE_ONLY if model.exact_tail else Phase.PREFILL
    edges = {0, start, *range(size, tail, size), tail, *(cut for cut in cuts if 0 < cut < length), length}
    return [
        Chunk(first, stop, model.tail_phase if first >= tail else Phase.PREFILL if first < start else middle)
        for first, stop in pairwise(sorted(edges))
    ]


def prefill_sequences(
    runner: Runner, sequences: Sequence[SequenceCache], prompts: Sequence[Tensor], progress: Progress | None = None
) -> list[Tensor]:
    """Read each sequence's prompt [T], and return the head's input [D] at its last token.

    The prompts' last chunks share a step, as do those before them. `progress` follows the longest prompt.
    """
    for sequence, prompt in zip(sequences, prompts, strict=True):
        sequence.reserve(sequence.length + len(prompt))
    plans = [plan_chunks(runner.model, each.length, len(ids)) for each, ids in zip(sequences, prompts, strict=True)]
    last: dict[int, Tensor] = {}
    longest = max(range(len(prompts)), key=lambda row: len(prompts[row]))
    for left in range(max(map(len, plans)), 0, -1):
        due = {row: plan[-left] for row, plan in enumerate(plans) if len(plan) >= left}
        for phase in dict.fromkeys(chunk.phase for chunk in due.values()):
            chunks = {row: chunk for row, chunk in due.items() if chunk.phase is phase}
            ids = [prompts[row][start:stop] for row, (start, stop, _) in chunks.items()]
            upcoming = [len(prompts[row]) - chunk.stop for row, chunk in chunks.items()]
            step = Step([sequences[row] for row in chunks], torch.cat(ids), list(map(len, ids)), phase, upcoming)
            hidden = runner.run(step)
            if left == 1:
                last |= {row: part[-1] for row, part in zip(chunks, hidden.split(step.counts), strict=True)}
        if progress is not None and longest in due:
            progress(due[longest].stop - due[longest].start)
    return [last[row] for row in range(len(prompts))]


def prefill_before_tail(runner: Runner, sequence: SequenceCache, ids: Tensor, progress: Progress | None = None) -> None:
    """Read `ids` [T] as a part of a prompt whose last `exact_tail` tokens are still to come."""
    model = runner.model
    for start, stop, phase in plan_chunks(model, sequence.length, len(ids) + model.exact_tail):
        if stop <= len(ids):
            runner.run(Step([sequence], ids[start:stop], [stop - start], phase, [len(ids) - stop]))
            if progress is not None:
                progress(stop - start)


def prefill(
    runner: Runner,
    cache: Cache,
    ids: Tensor,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    progress: Progress | None = None,
) -> Tensor:
    """Read a batch [B, T], and return the head's input [B, D] at each row's last real token.

    Only a row's last document is computed, since nothing sees the others.
    """
    layout, sequences = _begin(runner.model, cache, ids, attention_mask, document_ids, Phase.PREFILL)
    arranged, hidden = layout.arrange(ids), list(no_states(runner.model, len(ids)))
    if rows := [row for row, count in enumerate(layout.counts) if count]:
        prompts = [arranged[row, : layout.counts[row]][-layout.documents[row][-1] :] for row in rows]
        reading = [sequences[row][-1] for row in rows]
        for row, state in zip(rows, prefill_sequences(runner, reading, prompts, progress), strict=True):
            hidden[row] = state
    return torch.stack(hidden)


def advance(
    runner: Runner,
    cache: Cache,
    ids: Tensor,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    phase: Phase,
    scored: Tensor | None = None,
) -> Tensor:
    """Read a batch [B, T] in one step, and return the head's input [B, T, D]. `scored` [B, T] marks its targets."""
    layout, rows = _begin(runner.model, cache, ids, attention_mask, document_ids, phase)
    if not any(layout.counts):
        return no_states(runner.model, *ids.shape)
    first_targets = None if scored is None else pack_rows(layout.first_of(scored).expand(ids.shape), layout.counts)
    sequences, counts = [each for row in rows for each in row], [size for row in layout.documents for size in row]
    step = Step(sequences, pack_rows(layout.arrange(ids), layout.counts).contiguous(), counts, phase, (), first_targets)
    return layout.restore(pad_rows(runner.run(step), layout.counts, ids.shape[1]))


def _begin(
    model: CausalModel, cache: Cache, ids: Tensor, mask: Tensor | None, documents: Tensor | None, phase: Phase
) -> tuple[Layout, list[list[SequenceCache]]]:
    """Refuse a call that cannot be finished, before it changes the cache."""
    check_inputs(ids, mask, documents, model.config.vocab)
    cache.lengths_after([0] * len(ids))
    mask, documents = to_host(mask, documents)
    layout = Layout.of(ids, mask, documents, phase, [each.length for each in cache.sequences], cache.documents)
    model.check_positions(layout.longest)
    return layout, cache.begin(layout, documents)


def no_states(model: CausalModel, *shape: int) -> Tensor:
    """Return what stands for the head's input at padding."""
    return torch.zeros(*shape, model.head.in_features, dtype=model.compute_dtype, device=model.device)

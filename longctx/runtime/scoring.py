"""Teacher forcing: what generation would compute at each token of a given text.

Filled layers act on a prompt but for its tail, and a token that is scored is never filled itself. So such a model
scores a text in blocks, each as the reply to all that comes before it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from longctx.cache import SequenceCache
from longctx.layout import Layout, Phase
from longctx.runtime.inputs import check_inputs
from longctx.runtime.interface import CausalModel
from longctx.runtime.prefill import no_states, plan_chunks, prefill_before_tail
from longctx.runtime.runners import Runner
from longctx.runtime.step import Step

_BLOCKS_IN_A_TAIL = 2  # each block runs its prompt's tail again, so a token passes all layers three times


def fills_prompts(model: CausalModel) -> bool:
    """Return whether a prompt's keys and values are predicted. One that has to be read in one step has none."""
    return model.predicts_kv and not model.config.depends_on_call_length


def scoring_leaves_a_prompts_cache(model: CausalModel) -> bool:
    """Return whether a reply can go on from the cache that `teacher_force_sequence` leaves."""
    return not (fills_prompts(model) or model.config.decodes_sparsely)


def teacher_force_sequence(
    runner: Runner, sequence: SequenceCache, ids: Tensor, cuts: Iterable[int] = ()
) -> Iterator[tuple[int, Tensor]]:
    """Read `ids` [T] into an empty cache, and yield each chunk's start and the head's inputs [n, D] in it."""
    if fills_prompts(runner.model):
        yield from _as_replies(runner, sequence, ids, [True] * len(ids))
        return
    for start, stop, _ in plan_chunks(runner.model, 0, len(ids), cuts):
        step = Step([sequence], ids[start:stop], [stop - start], Phase.TEACHER_FORCED, [len(ids) - stop])
        yield start, runner.run(step)


def teacher_force(
    runner: Runner, ids: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None, scored: Tensor
) -> Tensor:
    """Return the head's input [B, T, D] of a model that fills prompts, at least where `scored` [B, T] is true."""
    model = runner.model
    check_inputs(ids, attention_mask, document_ids, model.config.vocab)
    layout = Layout.of(ids, attention_mask, document_ids)
    model.check_positions(layout.longest)
    ids, is_scored, hidden = layout.arrange(ids), layout.arrange(scored).tolist(), no_states(model, *ids.shape)
    for row, sizes in enumerate(layout.documents):
        for first, last in pairwise([0, *accumulate(sizes)]):
            blocks = _as_replies(runner, model.new_sequence(), ids[row, first:last], is_scored[row][first:last])
            for start, states in blocks:
                hidden[row, first + start : first + start + len(states)] = states
    return layout.restore(hidden)


def _as_replies(
    runner: Runner, prompt: SequenceCache, ids: Tensor, is_scored: Sequence[bool]
) -> Iterator[tuple[int, Tensor]]:
    """A block starts at its prompt's last token. `prompt` holds what is filled, and a fork of it takes the rest."""
    tail, stop = runner.model.exact_tail, 0
    prompt.reserve(len(ids))
    for start in range(len(ids)):
        if start < stop or not is_scored[start]:
            continue
        first, stop = max(start + 1 - tail, 0), min(start + max(tail // _BLOCKS_IN_A_TAIL, 1), len(ids))
        prefill_before_tail(runner, prompt, ids[prompt.length : first])
        hidden = runner.run(Step([prompt.fork()], ids[first:stop], [stop - first], Phase.TEACHER_FORCED))
        yield start, hidden[start - first :]

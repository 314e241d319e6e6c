"""The decode loop. `generate` and every front end draw their tokens from it."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from longctx.cache import Cache, SequenceCache
from longctx.errors import ConfigError, not_finite
from longctx.kernels.transfer import to_device
from longctx.layout import Phase
from longctx.runtime.fusion import why_altered
from longctx.runtime.inputs import check_inputs
from longctx.runtime.interface import CausalModel
from longctx.runtime.prefill import Progress, prefill_sequences
from longctx.runtime.runners import Runner, runner_for
from longctx.runtime.sampling import Sampler, Sampling
from longctx.runtime.speculation import Speculation, speculative_step
from longctx.runtime.step import Step

# A huge max_new_tokens means "until it stops", so past this the cache grows as needed.
_MAX_TOKENS_RESERVED = 8192


def speculates(model: CausalModel) -> bool:
    return model.config.speculation != "none" and not _must_be_called(model)


def _must_be_called(model: CausalModel) -> bool:
    """As under FSDP, whose hooks gather the head."""
    return isinstance(model, nn.Module) and bool(why_altered(model))


@torch.no_grad()
def decode_step(
    runner: Runner,
    sequences: Sequence[SequenceCache],
    tokens: Tensor,
    texts: Callable[[], Sequence[Tensor]] | None = None,
) -> Tensor:
    """Read one more of each sequence's `tokens` [B], and return the logits [B, V].

    `texts` gives all the tokens of each sequence, the new one included. Only a model with a `reread_length` calls it.
    """
    model = runner.model
    if (limit := model.reread_length) == max(sequence.length for sequence in sequences):
        if texts is not None:
            for sequence in sequences:
                sequence.truncate(0)
            return model.head(torch.stack(prefill_sequences(runner, sequences, texts())))
        warnings.warn(
            f"Past {limit:,} tokens this model has other RoPE frequencies, and the cache's keys keep the old ones. "
            "Give the whole text as the prompt, without the cache.",
            stacklevel=1,
        )
    if _must_be_called(model):
        return model(tokens[:, None], cache=Cache.around(sequences, model.config))[:, 0]
    return model.head(runner.run(Step(sequences, tokens, [1] * len(sequences), Phase.DECODE)))


@torch.no_grad()
def decode(
    model: CausalModel,
    cache: Cache,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    max_new_tokens: int,
    *,
    sampling: Sampling,
    stop_ids: Sequence[int] = (),
    progress: Progress | None = None,
) -> Iterator[Tensor]:
    """Yield the next token of every row, [B], `max_new_tokens` times. The prompts [B, T] follow what `cache` holds.

    A row that has drawn one of `stop_ids` leaves the steps, and repeats that token. Once all have, there are no more.
    """
    if max_new_tokens < 0:
        raise ConfigError(f"max_new_tokens={max_new_tokens} is negative. Ask for 0 or more.")
    if max_new_tokens == 0:
        return
    check_inputs(input_ids, attention_mask, None, model.config.vocab)
    read = input_ids if attention_mask is None else input_ids.masked_fill(attention_mask == 0, -1)
    counts = [input_ids.shape[1]] * len(read) if attention_mask is None else (read >= 0).sum(1).tolist()
    if min(counts) == 0:
        raise ConfigError(f"Row {counts.index(0)} of the prompt is all padding. Give each row at least one token.")
    model.config.check_decodable()
    model.check_length(max(cache.lengths_after(counts)), max_new_tokens)
    runner, sample = runner_for(model), Sampler(sampling, input_ids.device, read)
    columns = [read] if model.reread_length is not None and not any(cache.lengths) else []
    cache.reserve(min(max_new_tokens - 1, _MAX_TOKENS_RESERVED))
    logits = model.prefill(input_ids, attention_mask, cache=cache, progress=progress)
    if not logits.isfinite().all():  # they would decode to one token, over and over
        raise not_finite("logits")
    token, going, stops = sample(logits), list(range(len(read))), set(map(int, stop_ids))

    def texts() -> list[Tensor]:
        return [text[text >= 0] for text in torch.cat(columns, 1)[going]]

    def logits_after(tokens: Tensor) -> Tensor:
        if speculations:
            return speculative_step(runner, [speculations[row] for row in going], tokens.tolist(), in_step=True)
        cache.lengths_after([row in going for row in range(len(read))])
        return decode_step(runner, [cache.sequences[row] for row in going], tokens, texts if columns else None)

    speculations = _speculations(model, cache, read, max_new_tokens - 1)
    try:
        for left in range(max_new_tokens - 1, -1, -1):
            yield token
            if stops and left:
                drawn = token.tolist()
                going = [row for row in going if drawn[row] not in stops]
            if not (left and going):
                return
            columns += [token[:, None]] if columns else []
            if len(going) == len(read):
                token = sample(logits := logits_after(token))
            else:
                rows = to_device(torch.tensor(going), token.device)
                logits = logits.index_copy(0, rows, logits_after(token[rows]))
                token = token.index_copy(0, rows, sample(logits)[rows])
    finally:
        for speculation in speculations:
            speculation.settle(runner)


def _speculations(model: CausalModel, cache: Cache, prompts: Tensor, steps: int) -> list[Speculation]:
    """A cache that may run full is filled token by token, so that it refuses at the right one."""
    if not speculates(model) or max(cache.lengths) + steps > (cache.capacity or math.inf):
        return []
    rows = zip(cache.sequences, prompts, strict=True)
    return [Speculation(sequence, prompt[prompt >= 0].tolist(), steps) for sequence, prompt in rows]


def generate(
    model: CausalModel,
    cache: Cache,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    max_new_tokens: int,
    sampling: Sampling,
    stop_ids: Sequence[int],
) -> Tensor:
    """Return all that `decode` yields, as [B, N]. An interruption would lose those tokens, so it spoils the cache."""
    with cache.used_by(model.config):
        steps = decode(model, cache, input_ids, attention_mask, max_new_tokens, sampling=sampling, stop_ids=stop_ids)
        tokens = list(steps)
    return torch.stack(tokens, 1) if tokens else input_ids[:, :0]

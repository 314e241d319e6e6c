"""The decode loop. `generate` and every front end draw their tokens from it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from longctx.errors import ConfigError, not_finite
from longctx.kernels.transfer import to_device
from longctx.models.cache import Cache
from longctx.models.decoding_step import DecodingStep
from longctx.models.inputs import check_inputs
from longctx.models.layout import count_real
from longctx.models.sampling import Sampler, Sampling

if TYPE_CHECKING:
    from longctx.models.base import LanguageModel

# A huge max_new_tokens means "until it stops", so past this the cache grows as needed.
_MAX_TOKENS_RESERVED = 8192


@torch.no_grad()
def decode(
    model: "LanguageModel",
    input_ids: Tensor,
    attention_mask: Tensor | None,
    max_new_tokens: int,
    *,
    sampling: Sampling,
    progress: Callable[[int], object] | None = None,
    cache: Cache | None = None,
    stops: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the next token of every row, [B], `max_new_tokens` times. The prompts [B, T] follow what `cache` holds.

    Once a row has drawn one of `stops`, its part of the cache stays as it is, and its further tokens mean nothing.
    Once all have, there are no more.
    """
    if max_new_tokens < 0:
        raise ConfigError(f"max_new_tokens={max_new_tokens} is negative. Ask for 0 or more.")
    if max_new_tokens == 0:
        return
    check_inputs(input_ids, attention_mask, None, model.config.vocab)
    counts = count_real(input_ids, attention_mask)
    if min(counts) == 0:
        raise ConfigError(f"Row {counts.index(0)} of the prompt is all padding. Give each row at least one token.")
    cache = model.new_cache() if cache is None else cache
    prompt = max(cache.lengths_after(counts))
    model.config.check_decodable()
    model.check_length(prompt, max_new_tokens)
    cache.reserve(prompt + min(max_new_tokens - 1, _MAX_TOKENS_RESERVED))
    read = input_ids if attention_mask is None else input_ids.masked_fill(attention_mask == 0, -1)
    sample, had_past = Sampler(sampling, input_ids.device, read), any(cache.lengths)
    logits = model.prefill(input_ids, attention_mask, cache=cache, progress=progress)
    if not logits.isfinite().all():  # they would decode to one token, over and over
        raise not_finite("logits")
    token = sample(logits)
    yield token
    steps = decode_from(model, cache, token, sample, None if had_past else read, stops)
    yield from islice(steps, min(max_new_tokens - 1, sys.maxsize))


@torch.no_grad()
def decode_from(
    model: "LanguageModel",
    cache: Cache,
    token: Tensor,
    sample: Callable[[Tensor], Tensor],
    read: Tensor | None = None,
    stops: Tensor | None = None,
) -> Iterator[Tensor]:
    """Read each row's `token` [B], yield the one that `sample` chooses from the logits [B, V], and so on.

    `read` [B, T] is all that the cache holds, with -1 for padding. Only a model with a `reread_length` needs it.
    A row that has given one of the ids in `stops` is padded from there on, and the loop ends once every row has.
    """
    tokens, limit, step = [], model.reread_length, DecodingStep(model, cache)
    going = None if stops is None else torch.ones(len(token), 1, dtype=torch.bool)  # on the host, as the layout is
    stops = None if stops is None else stops.cpu()

    while going is None or stops is None or going.logical_and_(~torch.isin(token.cpu(), stops)[:, None]).any():
        ids, length = token[:, None], max(cache.lengths, default=0)
        if limit is not None and length <= limit:
            tokens.append(ids if going is None else ids.where(to_device(going.clone(), ids.device), -1))
        if length == limit and read is not None:
            ids = torch.cat([read, *tokens], 1)
            cache.reset(model.new_cache(cache.capacity))
            token = sample(model.prefill(ids, ids >= 0, cache=cache))
        else:
            if length == limit:
                warnings.warn(
                    f"Past {limit:,} tokens this model has other RoPE frequencies, and the cache's keys keep the old "
                    "ones. Give the whole text as the prompt, without the cache.",
                    stacklevel=1,
                )
            token = sample(step(ids, going))
        yield token

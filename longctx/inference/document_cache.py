"""Reading a document once, to continue it many times."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from longctx.cache import Cache
from longctx.checkpoints.cache_file import damaged, read_header
from longctx.checkpoints.saved_cache import load_cache, save_cache
from longctx.display.progress import progress_bar
from longctx.display.units import format_bytes
from longctx.errors import CheckpointError, ConfigError
from longctx.files import interpreting
from longctx.models.base import LanguageModel
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import TextChunk, encode_long, split_off_end

log = logging.getLogger(__name__)


class PendingText(NamedTuple):
    """The end of a document stays out of its cache, as text, since a token may span it and what is added later."""

    context: str  # the last text that the cache does hold
    text: str
    closing: str | None  # of the chat template, if the document opens a user's message
    parse_special: bool
    cached_tokens: Sequence[int] = ()  # each distinct one that the cache holds, for a repetition penalty

    def ids(self, tokenizer: Tokenizer) -> list[int]:
        """What is left to read before the reply."""
        text = self.text + (self.closing or "")
        if self.context:
            return TextChunk(self.context, text).encode(tokenizer, self.parse_special)
        return self.first_ids(tokenizer, text)

    def first_ids(self, tokenizer: Tokenizer, text: str) -> list[int]:
        return encode_long(tokenizer, text, parse_special=self.parse_special, as_prompt=self.closing is None)


class ModelArguments(NamedTuple):
    """How the command that filled a cache named its model."""

    checkpoint: str | None
    overrides: Sequence[str]

    def __str__(self) -> str:
        return shlex.join(filter(None, [self.checkpoint, *self.overrides]))


def model_arguments_of(path: Path) -> ModelArguments | None:
    """Return None for a cache that does not say, such as one that was saved from Python."""
    notes = read_header(path).notes
    with interpreting(path):
        if not notes or "origin" not in notes:
            return None
        checkpoint, overrides = notes["origin"]
        return ModelArguments(checkpoint and str(checkpoint), list(map(str, overrides)))


def reopen(model: LanguageModel, tokenizer: Tokenizer, path: Path, *, chat: bool) -> tuple[Cache, PendingText]:
    notes, filled_by = read_header(path).notes, model_arguments_of(path)
    try:
        cache = load_cache(model, path)
    except CheckpointError as error:
        raise CheckpointError(f"{error}\nIt was filled by {filled_by}.") if filled_by else error from None
    with interpreting(path):
        if not notes or "unread" not in notes:
            raise CheckpointError(f"{path} was saved from Python, without its text. Open it with longctx.load_cache.")
        if notes["tokenizer"] != tokenizer.fingerprint:
            raise CheckpointError(
                f"{path} was made with another tokenizer or chat template. Use the same, or read the text again."
            )
        pending = PendingText(*notes["unread"])
        if not all(token in range(model.config.vocab) for token in pending.cached_tokens):
            raise damaged(path)
    if chat != (pending.closing is not None):
        raise ConfigError(f"{path} was saved {'without' if chat else 'with'} --chat. Continue it in the same way.")
    if model.config.adapts_to_prompt:
        log.warning("This model adapts to a prompt's length, and the cache keeps what it chose for the document alone.")
    return cache, pending


def read_and_save(
    model: LanguageModel,
    tokenizer: Tokenizer,
    cache: Cache,
    pending: PendingText,
    path: Path,
    model_arguments: ModelArguments,
) -> PendingText:
    """Advance `cache` over all but the end of the text, and return that end."""
    body, end = split_off_end(pending.text, tokenizer, pending.parse_special)
    if body:
        chunk = TextChunk(pending.context, body)
        ids = chunk.encode(tokenizer, pending.parse_special) if pending.context else pending.first_ids(tokenizer, body)
        model.check_length(sum(cache.lengths) + len(ids))
        with progress_bar("Reading the document", len(ids), unit="tokens") as advance:
            model.prefill(torch.tensor([ids], device=model.device), cache=cache, progress=advance)
        distinct = sorted({*pending.cached_tokens, *ids})
        pending = pending._replace(context=end.context, text=end.text, cached_tokens=distinct)
    notes = {"unread": pending, "tokenizer": tokenizer.fingerprint, "origin": model_arguments}
    save_cache(model, cache, path, notes=notes, force=True)
    log.info("Saved %s: %s tokens, %s", path, f"{sum(cache.lengths):,}", format_bytes(path.stat().st_size))
    return pending

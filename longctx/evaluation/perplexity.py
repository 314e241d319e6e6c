"""Perplexity and bits per byte of text of any length, in bounded memory."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch.nn.utils.rnn import pad_sequence

from longctx.checkpoints.runs import run_of
from longctx.config.settings import Settings
from longctx.data.readers import Document
from longctx.data.sources import find_sources
from longctx.data.tokenizers import Tokenizer
from longctx.data.tokenizers.streaming import cut_into_pieces
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError, DataError
from longctx.evaluation.windows import Window, slide
from longctx.hardware import DTYPE_NAMES
from longctx.kernels import IGNORE
from longctx.loading import build_on_ranks, select
from longctx.models.base import LanguageModel
from longctx.sharding import ranks

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_WINDOW = 8192
_WINDOW_OF_UNKNOWN_MODEL = 2048
_TOKENS_IN_A_BATCH = 2048


class Protocol(Settings):
    """Everything besides the model and the text that a score depends on, and the batch size, which it does not."""

    window: PositiveInt | None = None
    stride: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    average: Literal["token", "document"] = "token"
    add_bos: bool = False
    parse_special: bool = False
    text_field: str | None = None
    batch_size: PositiveInt | None = None


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    bits_per_byte: float
    loss: float
    scored_tokens: int
    scored_bytes: int
    documents: int
    tokens_per_second: float
    model: str
    data: list[str]
    dtype: str
    protocol: dict[str, object]


def evaluate(
    checkpoint: str | None,
    overrides: Sequence[str],
    data: Sequence[str],
    protocol: Protocol,
    device: str = "auto",
    world_size: int = 1,
    devices: int = 1,
) -> Perplexity:
    chosen = select(checkpoint, overrides)
    data = list(data) or [str(_validation_text(chosen.name))]
    sources = find_sources(data, "valid")
    tokenizer, model = chosen.tokenizer(), build_on_ranks(chosen, device, parts=world_size, copies=devices)
    protocol = _settled(protocol, model)
    text = _Text(tokenizer, protocol)
    documents = (document for source in sources for document in source.documents(protocol.text_field))

    # Ranks take windows in turn rather than documents, so that they can share a single book.
    began, windows = time.perf_counter(), islice(text.windows(documents), ranks.rank() % devices, None, devices)
    totals: defaultdict[int, float] = defaultdict(float)
    counts: Counter[int] = Counter()
    own = [(window.document, loss, window.scored) for window, loss in _score(model, windows, protocol)]
    for document, loss, scored in chain.from_iterable(ranks.from_all(own)[:devices]):
        totals[document] += loss
        counts[document] += scored
    total, count, scored_documents = sum(totals.values()), counts.total(), len(counts)
    sum_of_means = sum(totals[document] / counts[document] for document in counts)
    if count == 0:
        raise DataError(f"There is nothing to score in {', '.join(data)}: a document needs at least two tokens.")
    if text.documents > scored_documents:
        log.warning(
            "%d documents of one token have nothing to score; --add-bos scores them.", text.documents - scored_documents
        )
    loss = total / count if protocol.average == "token" else sum_of_means / scored_documents
    return Perplexity(
        perplexity=torch.tensor(loss, dtype=torch.float64).exp().item(),
        bits_per_byte=total / math.log(2) / max(text.bytes, 1),
        loss=loss,
        scored_tokens=count,
        scored_bytes=text.bytes,
        documents=scored_documents,
        tokens_per_second=count / (time.perf_counter() - began),
        model=chosen.name,
        data=data,
        dtype=DTYPE_NAMES[model.compute_dtype],
        protocol=protocol.to_dict(),
    )


class _Text:
    """Tokenizes documents as they are needed, up to the token limit, and counts the bytes that get scored."""

    def __init__(self, tokenizer: Tokenizer, protocol: Protocol) -> None:
        self._tokenizer, self._protocol = tokenizer, protocol
        self._left = protocol.max_tokens or 2**63
        self.bytes = self.documents = 0

    def windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        window, stride = self._protocol.window, self._protocol.stride
        assert window
        assert stride
        for index, document in enumerate(documents):
            yield from slide(self._ids(document), index, window, stride)
            if not self._left:
                return

    def _ids(self, document: Document) -> Iterator[list[int]]:
        tokenizer, parse_special = self._tokenizer, self._protocol.parse_special
        for piece in cut_into_pieces(document, tokenizer, parse_special):
            whole = piece.encode(tokenizer, parse_special)
            ids = whole[: self._left]
            self._left -= len(ids)
            self.bytes += len((piece.text if ids == whole else tokenizer.decode(ids)).encode())
            if not piece.context:
                self.documents += 1
                if self._protocol.add_bos:
                    ids = tokenizer.encode_prompt("") + ids
                else:  # the first token is only context; if it is part of a character, count one byte
                    self.bytes -= len(tokenizer.decode(ids[:1]).replace("\ufffd", "?").encode())
            yield ids
            if not self._left:
                return


@torch.no_grad()
def _score(model: LanguageModel, windows: Iterator[Window], protocol: Protocol) -> Iterator[tuple[Window, float]]:
    with progress_bar("Scoring", protocol.max_tokens, unit="tokens") as advance:
        while batch := list(islice(windows, protocol.batch_size)):
            rows = [torch.tensor(window.tokens, device=model.device) for window in batch]
            # Padding on the right needs no mask: nothing before it can see it.
            inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
            targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORE)
            for row, window in enumerate(batch):
                targets[row, : len(window.tokens) - 1 - window.scored] = IGNORE
            yield from zip(batch, model.token_losses(inputs, targets).double().sum(1).tolist(), strict=True)
            advance(sum(window.scored for window in batch))


def _settled(protocol: Protocol, model: LanguageModel) -> Protocol:
    trained = model.config.trained_length
    window = protocol.window or min(trained or _WINDOW_OF_UNKNOWN_MODEL, _LONGEST_DEFAULT_WINDOW)
    stride = protocol.stride or window
    if stride > window:
        raise ConfigError(f"A stride of {stride} is longer than the window of {window}, and would skip text. Lower it.")
    model.check_length(window)
    alone = model.config.depends_on_call_length
    batch_size = 1 if alone else protocol.batch_size or max(_TOKENS_IN_A_BATCH // window, 1)
    return protocol.replace(window=window, stride=stride, batch_size=batch_size)


def _validation_text(model: str) -> Path:
    run = run_of(Path(model))
    if run is None or not run.validation_text.is_file():
        raise DataError(f"{model} comes with no validation text. Pass --data with a file, a folder or a glob.")
    return run.validation_text

"""Perplexity and bits per byte of text of any length, in bounded memory."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import Run, run_of
from longctx.config.settings import Settings
from longctx.data.readers import Document
from longctx.data.samples import Sample
from longctx.data.sources import find_sources
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError, DataError
from longctx.evaluation.held_out import has_conversations, held_out_file, validated_records
from longctx.evaluation.metrics_log import append_metrics, check_log
from longctx.evaluation.positions import LossByPosition, PositionBucket, position_buckets
from longctx.evaluation.record_losses import RecordLosses, score_records
from longctx.evaluation.windows import Window, slide
from longctx.inference import Engine, EngineConfig, open_engine
from longctx.kernels import IGNORE
from longctx.models.config import ModelConfig
from longctx.models.registry import meta_model
from longctx.models.scoring import perplexity_of
from longctx.sharding import ranks
from longctx.tokenizers.streaming import split_into_chunks

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_WINDOW = 8192
_WINDOW_OF_UNKNOWN_MODEL = 2048
_BATCH_TOKENS = 2048
_CONVERSATIONS = (
    "every token of the held-out conversations, as plain text without their special tokens. "
    "`replies` is what training scores: the replies alone, within the chat template"
)


class PerplexityConfig(Settings):
    """How a text is scored. All but the batch size can change the score."""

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
    path: str
    approximations: list[str]
    protocol: dict[str, Any]
    by_position: list[PositionBucket] | None = None
    plot: Path | None = None
    scored: str = "every token of the text"
    replies: RecordLosses | None = None


def evaluate(
    chosen: Checkpoint,
    data: Sequence[str],
    protocol: PerplexityConfig,
    engine_config: EngineConfig,
    log_path: str | None = None,
) -> Perplexity:
    if engine_config.engine == "vllm" and protocol.window is None and (trained := chosen.config.trained_length):
        # It scores what is in a prompt, the last target too, and always adds a token.
        protocol = protocol.replace(window=min(trained - 2, _LONGEST_DEFAULT_WINDOW))
    check_log(log_path)
    text = Text(chosen, data, protocol, engine_config.tokens_per_batch)
    run, records = _run_with_conversations(text.paths), None
    if run is not None and (tokenizer := chosen.tokenizer()).chat_template is not None:
        records = ranks.on_every_rank(lambda: validated_records(run, tokenizer))
    with open_engine(chosen, engine_config) as engine:
        result = score(engine, chosen.config, text, engine_config.devices)
        if run is not None:
            replies = records and score_records(engine, records, 1, engine_config.devices)
            result = replace(result, scored=_CONVERSATIONS, replies=replies or None)
    if log_path is not None and ranks.rank() == 0:
        options = {"checkpoint": chosen.name, "data": text.paths, "model": chosen.config.to_dict()}
        metrics = {name: getattr(result, name) for name in ("perplexity", "bits_per_byte", "loss", "scored_tokens")}
        append_metrics(Path(log_path), options | result.protocol | engine_config.to_dict(), None, metrics)
    return result


def score(engine: Engine, config: ModelConfig, text: "Text", devices: int = 1) -> Perplexity:
    protocol, data = text.protocol, text.paths
    meta_model(config).check_length(text.window)

    # Ranks take windows in turn rather than documents, so that they can share a single book.
    began, windows = time.perf_counter(), islice(text.windows(), ranks.rank() % devices, None, devices)
    totals: defaultdict[int, float] = defaultdict(float)
    counts: Counter[int] = Counter()
    positions = LossByPosition(text.window)

    def own_sums() -> Iterator[tuple[int, float, int]]:
        for window, losses in _score(engine, windows, protocol):
            positions.add(losses, window.scored)
            yield window.document, float(losses.sum()), window.scored

    own = ranks.on_every_rank(lambda: list(own_sums()))
    for document, loss, scored in chain.from_iterable(ranks.all_gather_object(own)[:devices]):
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
        perplexity=perplexity_of(loss),
        bits_per_byte=total / math.log(2) / max(text.bytes, 1),
        loss=loss,
        scored_tokens=count,
        scored_bytes=text.bytes,
        documents=scored_documents,
        tokens_per_second=count / (time.perf_counter() - began),
        model=text.model,
        data=data,
        dtype=engine.dtype,
        path="sparse, as if decoded token by token in a batch of one" if config.decodes_sparsely else "dense",
        approximations=engine.approximations,
        protocol=protocol.to_dict(),
        by_position=position_buckets(ranks.all_gather_object(positions)[:devices]),
    )


class Text:
    """A model's view of the data, tokenized as it is needed. Each pass counts the bytes that get scored."""

    def __init__(
        self, model: Checkpoint, paths: Sequence[str], protocol: PerplexityConfig, batch_tokens: int = _BATCH_TOKENS
    ) -> None:
        self.model, self.paths = model.name, list(paths) or [str(held_out_file(model.name, records=False))]
        self._sources, self._tokenizer = find_sources(self.paths, "valid"), model.tokenizer()
        self.protocol = _with_defaults(protocol, model.config, batch_tokens)
        self.bytes = self.documents = self._left = 0

    @property
    def window(self) -> int:
        assert self.protocol.window
        return self.protocol.window

    def windows(self) -> Iterator[Window]:
        self.bytes, self.documents, self._left = 0, 0, self.protocol.max_tokens or 2**63
        documents = (document for source in self._sources for document in source.documents(self.protocol.text_field))
        for index, document in enumerate(documents):
            yield from slide(self._ids(document), index, self.window, self.protocol.stride or self.window)
            if not self._left:
                return

    def _ids(self, document: Document) -> Iterator[list[int]]:
        tokenizer, parse_special = self._tokenizer, self.protocol.parse_special
        for chunk in split_into_chunks(document, tokenizer, parse_special):
            whole = chunk.encode(tokenizer, parse_special)
            ids = whole[: self._left]
            self._left -= len(ids)
            self.bytes += len((chunk.text if ids == whole else tokenizer.decode(ids)).encode())
            if not chunk.context:
                self.documents += 1
                if self.protocol.add_bos:
                    ids = tokenizer.encode_prompt("") + ids
                else:  # the first token is only context; if it is part of a character, count one byte
                    self.bytes -= len(tokenizer.decode(ids[:1]).replace("\ufffd", "?").encode())
            yield ids
            if not self._left:
                return


def _score(
    engine: Engine, windows: Iterator[Window], protocol: PerplexityConfig
) -> Iterator[tuple[Window, NDArray[np.float64]]]:
    with progress_bar("Scoring", protocol.max_tokens, unit="tokens") as advance:
        while batch := list(islice(windows, protocol.batch_size)):
            yield from zip(batch, engine.losses([_as_sample(window) for window in batch]), strict=True)
            advance(sum(window.scored for window in batch))


def _as_sample(window: Window) -> Sample:
    inputs, targets = np.array(window.tokens[:-1]), np.array(window.tokens[1:])
    targets[: len(targets) - window.scored] = IGNORE
    return Sample(inputs, targets, np.zeros_like(inputs))


def _with_defaults(protocol: PerplexityConfig, config: ModelConfig, batch_tokens: int) -> PerplexityConfig:
    trained = config.trained_length
    window = protocol.window or min(trained or _WINDOW_OF_UNKNOWN_MODEL, _LONGEST_DEFAULT_WINDOW)
    stride = protocol.stride or window
    if stride > window:
        raise ConfigError(f"A stride of {stride} is longer than the window of {window}, and would skip text. Lower it.")
    alone = config.depends_on_call_length
    batch_size = 1 if alone else protocol.batch_size or max(batch_tokens // window, 1)
    return protocol.replace(window=window, stride=stride, batch_size=batch_size)


def _run_with_conversations(paths: Sequence[str]) -> Run | None:
    """The run whose validation text this is, if that was made of conversations."""
    path = Path(paths[0])
    run = run_of(path.parent) if len(paths) == 1 else None
    return run if run is not None and path == run.validation_text and has_conversations(run) else None

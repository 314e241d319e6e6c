"""Text is tokenized once, into memory-mapped files named after their content and their tokenizer."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from longctx.data.readers import CHUNK_CHARS, format_of
from longctx.data.source_files import Source
from longctx.display.progress import progress_bar
from longctx.errors import DataError, LongctxError
from longctx.files import make_private_folder, new_folder, read_versioned, write_json
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import TextChunk, split_into_chunks

FORMAT_VERSION = 1
# Raised when the same files come to give other tokens. It is no part of a cache's name, which seeds `source[N]`.
READER_VERSION = 2
_THREADS = min(os.cpu_count() or 1, 16)

# A chunk of text, or None where a document ends.
_Item = TextChunk | None
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class TokenCache:
    """Documents back to back, each as BOS, its tokens, EOS. Document d is tokens[offsets[d] : offsets[d + 1]]."""

    folder: Path

    @cached_property
    def tokens(self) -> NDArray[np.unsignedinteger]:
        dtype = read_versioned(self.folder / "index.json", FORMAT_VERSION)["dtype"]
        return np.memmap(self.folder / "tokens.bin", dtype, "r")

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.memmap(self.folder / "offsets.bin", "<i8", "r")

    def is_whole(self) -> bool:
        try:
            index = read_versioned(self.folder / "index.json", FORMAT_VERSION)
            if index["reader"] != READER_VERSION:
                return False
            return all((self.folder / name).stat().st_size == size for name, size in index["sizes"].items())
        except (OSError, KeyError, LongctxError):
            return False


class Encoded(NamedTuple):
    """The next stretch of a cache."""

    tokens: NDArray[np.unsignedinteger]
    ends: list[int]  # in `tokens`, of the documents that end there
    other_files: Mapping[str, NDArray[Any]] = {}


def cached_tokens(
    source: Source, tokenizer: Tokenizer, root: Path, text_field: str | None, parse_special: bool
) -> TokenCache:
    identity = [content_of(source, text_field), tokenizer.fingerprint, text_field, parse_special]
    return TokenCache(filled(root, identity, source, tokenizer, _encode(source, tokenizer, text_field, parse_special)))


def filled(root: Path, identity: list[Any], source: Source, tokenizer: Tokenizer, encoded: Iterable[Encoded]) -> Path:
    """The folder of the cache that `identity` names. `encoded` is read only if that is not there whole."""
    name = hashlib.sha256(json.dumps([FORMAT_VERSION, tokenizer.options, *identity]).encode()).hexdigest()[:32]
    stored = TokenCache(root / "tokens" / name)
    if not stored.is_whole():
        make_private_folder(stored.folder.parent)
        with FileLock(stored.folder.with_suffix(".lock")):  # ranks that start together tokenize once
            if not stored.is_whole():
                with new_folder(stored.folder, force=True) as folder:
                    if not _fill(folder, encoded):
                        raise DataError(f"There is no text in {source.name}. Give files that have some.")
                    if source.has_changed():  # the cache would have another content's name
                        raise DataError(f"{source.name} changed while it was read. Wait until it is written.")
                    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
                    index = {"source": source.name, "dtype": token_dtype(tokenizer), "sizes": sizes}
                    write_json(
                        folder / "index.json", {"format_version": FORMAT_VERSION, "reader": READER_VERSION, **index}
                    )
    return stored.folder


def content_of(source: Source, text_field: str | None) -> list[tuple[str, str]]:
    """How each file is read, and its digest."""
    formats = (format_of(path) if source.holds_records(path, text_field) else "text" for path in source.files)
    return list(zip(formats, source.digests, strict=True))


def token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def _fill(folder: Path, encoded: Iterable[Encoded]) -> int:
    """Write the files, and return the number of tokens."""
    total = 0
    with ExitStack() as files, progress_bar("Tokenizing", unit="tokens") as advance:
        file = cache(lambda name: files.enter_context((folder / name).open("wb")))
        file("offsets.bin").write(bytes(8))
        for tokens, ends, others in encoded:
            for name, values in {"tokens.bin": tokens, "offsets.bin": np.array(ends, "<i8") + total, **others}.items():
                file(name).write(values.tobytes())
            total += len(tokens)
            advance(len(tokens))
    return total


def _encode(source: Source, tokenizer: Tokenizer, text_field: str | None, parse_special: bool) -> Iterator[Encoded]:
    eos = tokenizer.eos_id
    if eos is None:
        raise DataError("The tokenizer has no end-of-text token to put between documents. Use one that has.")
    bos = eos if tokenizer.bos_id is None else tokenizer.bos_id

    def encode(batch: Sequence[_Item]) -> Encoded:
        ids: list[int] = []
        ends = []
        for chunk in batch:
            if chunk is None:
                ids.append(eos)
                ends.append(len(ids))
            else:
                ids += ([] if chunk.context else [bos]) + chunk.encode(tokenizer, parse_special)
        return Encoded(np.array(ids, token_dtype(tokenizer)), ends)

    yield from on_threads(encode, _batches(source, tokenizer, text_field, parse_special))


def _batches(
    source: Source, tokenizer: Tokenizer, text_field: str | None, parse_special: bool
) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    size = 0
    for document in source.documents(text_field):
        chunk = None
        for chunk in split_into_chunks(document, tokenizer, parse_special):
            batch.append(chunk)
            size += len(chunk.text)
            if size >= CHUNK_CHARS:
                yield batch
                batch, size = [], 0
        if chunk is not None:
            batch.append(None)
    yield batch


def on_threads(work: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> Iterator[_Result]:
    """Unlike `Executor.map`, which would read the whole corpus first, keep only a few jobs in flight."""
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > 2 * _THREADS:
                yield running.popleft().result()
        yield from (job.result() for job in running)

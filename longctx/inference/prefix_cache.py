"""What a model has read, kept so that a prompt which starts alike need not be read again.

A history is kept in blocks of tokens, and a snapshot apart from them. Each is filed under a digest of all the tokens
before it, so conversations share the blocks that they have in common, and a new turn adds only its own.
"""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.checkpoints.saved_cache import checksum
from longctx.inference.prefix_files import FORMAT_VERSION, Entry, PrefixFolder, Tokens, stored_size
from longctx.models.base import LanguageModel
from longctx.models.cache import RowState
from longctx.models.lora import lora_modules

_BLOCK_BYTES = 2**24
_BLOCKS_IN_BUDGET = 16  # at least, so that a small cache is not emptied at one stroke
_MAX_ENTRIES = 2**14  # a look-up goes through all of them


class Found(NamedTuple):
    state: RowState | None  # of the longest prefix that can be restored
    shared: int  # the tokens in common with what is kept, which is more if no snapshot was taken there


class _Span(NamedTuple):
    """The positions [start, stop) of a prompt, which a block holds."""

    block: Entry
    start: int
    stop: int


class _Match(NamedTuple):
    spans: list[_Span]
    snapshots: dict[int, Entry]  # by length

    @property
    def length(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    @property
    def entries(self) -> list[Entry]:
        return [*(span.block for span in self.spans), *self.snapshots.values()]


class PrefixCache:
    """Bounded in memory and on disk. The least recently used goes first, and of one prompt the end before the start.

    Args:
        model: whose caches it keeps. Entries of other models in the folder only count towards its bound.
        max_memory, max_disk: in bytes.
        folder: where entries outlast the process.
    """

    def __init__(
        self, model: LanguageModel, max_memory: int, folder: PrefixFolder | None = None, max_disk: int = 0
    ) -> None:
        self._max_memory, self._folder, self._max_disk = max_memory, folder, max_disk if folder else 0
        self._identity = _identity(model) if folder else ""
        self._entries = {entry.name: entry for entry in folder.entries()} if folder else {}
        self._now = max((entry.used for entry in self._entries.values()), default=0)
        model.prefill(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=(probe := model.new_cache()))
        self.needs_snapshots = bool(probe.row(0).snapshot)
        self.memory_bytes = self.disk_bytes = 0
        self._trim()

    def find(self, tokens: Tokens, adaptation: int = 0) -> Found:
        """The state after as many of `tokens` as can be restored, as views. `adaptation` is `model.adaptation_to`'s."""
        while True:
            match = self._match(tokens, adaptation)
            length = max(match.snapshots, default=0) if self.needs_snapshots else match.length
            if not length:
                return Found(None, match.length)
            if (state := self._read(match, length)) is not None:
                self._touch(match.entries)
                return Found(state, match.length)

    def add(self, tokens: Tokens, state: RowState, adaptation: int = 0) -> None:
        """Copy what is not kept yet of the state after `tokens`, which is a row of a cache."""
        if not (budget := max(self._max_memory, self._max_disk)):
            return
        match, (history,) = self._match(tokens, adaptation), state.history
        self._touch(match.entries)
        token_bytes = tokens.itemsize + sum(x[0].nbytes for x in history.values())
        size = max(min(_BLOCK_BYTES, budget // _BLOCKS_IN_BUDGET) // token_bytes, 1)
        digests = _Digests(self._identity, adaptation, tokens)
        for start in range(match.length, len(tokens), size):
            block = {name: x[start : start + size] for name, x in history.items()}
            if not self._insert(start, digests.before(start), tokens[start : start + size], block):
                return  # nothing after a gap could be used
        if self.needs_snapshots and len(tokens) not in match.snapshots:
            self._insert(len(tokens), digests.before(len(tokens)), tokens[:0], state.snapshot)

    def _match(self, tokens: Tokens, adaptation: int) -> _Match:
        match, digests = _Match([], {}), _Digests(self._identity, adaptation, tokens)
        for entry in sorted(self._entries.values(), key=lambda entry: entry.start):
            if entry.start > match.length:
                break
            if entry.prefix != digests.before(entry.start):
                continue
            if not len(entry.tokens):
                match.snapshots[entry.start] = entry
            elif (stop := entry.start + common_length(entry.tokens, tokens[entry.start :])) > match.length:
                if match.spans and match.spans[-1].start >= entry.start:  # this block has all of that one's part
                    match.spans.pop()
                match.spans.append(_Span(entry, match.length, stop))
        return match

    def _read(self, match: _Match, length: int) -> RowState | None:
        """None if an entry turns out to be damaged, which is then forgotten."""
        history = []
        for block, start, stop in (span for span in match.spans if span.start < length):
            if (tensors := self._tensors(block)) is None:
                return None
            part = slice(start - block.start, min(stop, length) - block.start)
            history.append({name: x[part] for name, x in tensors.items()})
        snapshot = self._tensors(match.snapshots[length]) if self.needs_snapshots else {}
        return None if snapshot is None else RowState(length, history, snapshot)

    def _tensors(self, entry: Entry) -> dict[str, Tensor] | None:
        if entry.tensors is not None:
            return entry.tensors
        assert self._folder is not None
        if (tensors := self._folder.read(entry)) is None:
            self._folder.remove(entry)
            self._trim()
        return tensors

    def _touch(self, entries: Sequence[Entry]) -> None:
        self._now = max(time.time_ns(), self._now + 1)
        for entry in entries:
            entry.used = self._now
            if self._folder and entry.on_disk:
                self._folder.touch(entry)

    def _insert(self, start: int, prefix: str, tokens: Tokens, views: Mapping[str, Tensor]) -> bool:
        """Return whether there was room."""
        tensors = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in views.items()}
        entry = Entry(start, prefix, tokens.copy(), stored_size(tokens, tensors), self._now, tensors)
        self._entries[entry.name] = entry
        if self._folder:
            entry.on_disk = True  # counted first, so that the room is made before the file is
            self._trim_disk(self._by_worth())
            if entry.on_disk:
                self._folder.write(entry)
        self._trim()
        return entry.name in self._entries

    def _by_worth(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: (-entry.used, entry.start, len(entry.tokens)))

    def _trim_disk(self, entries: Sequence[Entry]) -> None:
        for entry in _beyond([each for each in entries if each.on_disk], self._max_disk):
            assert self._folder is not None
            self._folder.remove(entry)

    def _trim(self) -> None:
        entries = self._by_worth()
        self._trim_disk(entries)
        for entry in _beyond([each for each in entries if each.tensors is not None], self._max_memory):
            if entry.writing is not None:  # until then, the writer holds on to the tensors
                entry.writing.result()
            entry.tensors = entry.writing = None
        self._entries = {entry.name: entry for entry in entries if entry.on_disk or entry.tensors is not None}
        self.memory_bytes = sum(entry.nbytes for entry in entries if entry.tensors is not None)
        self.disk_bytes = sum(entry.nbytes for entry in entries if entry.on_disk)


def _beyond(entries: Sequence[Entry], budget: int) -> Iterator[Entry]:
    """The entries that do not fit, once those before them are in."""
    for index, entry in enumerate(entries):
        if entry.nbytes > budget or index >= _MAX_ENTRIES:
            yield entry
        else:
            budget -= entry.nbytes


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens two sequences start with alike."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class _Digests:
    """The digests of a prompt's prefixes, which are asked for from short to long."""

    def __init__(self, identity: str, adaptation: int, tokens: Tokens) -> None:
        self._hash = hashlib.sha256(json.dumps([FORMAT_VERSION, identity, adaptation]).encode())
        self._tokens, self._hashed = tokens, 0

    def before(self, position: int) -> str:
        self._hash.update(self._tokens[self._hashed : position].data)
        self._hashed = position
        return self._hash.hexdigest()


def _identity(model: LanguageModel) -> str:
    """Settings at their defaults are left out, so that a release which adds one keeps the cache."""
    settings = model.config.model_dump(mode="json", exclude_defaults=True, serialize_as_any=True)
    scales = {name: module.scaling for name, module in lora_modules(model).items()}
    return json.dumps([settings, scales, str(model.compute_dtype), checksum(model.state_dict())], sort_keys=True)

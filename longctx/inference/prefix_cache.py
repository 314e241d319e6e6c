"""What a model has read, kept so that a prompt which starts alike need not be read again.

It is a tree of blocks of tokens, each with the pages of its history, which it shares with the sequences that use
them. A block hangs on its parent at the token where their prompts part, and so does a snapshot. A look-up therefore
takes the time of its own prompt, however much is kept, and a new turn adds only its own pages.
"""

import copy
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longctx.cache import SequenceState
from longctx.cache.sequence import cut, moved
from longctx.checkpoints.identity import digest, identity
from longctx.checkpoints.migrations import PrefixesV1
from longctx.inference.prefix_files import Entry, PrefixFolder, Tokens
from longctx.inference.prefix_store import PrefixStore
from longctx.kernels.pages import PAGE, page_start
from longctx.models.base import LanguageModel
from longctx.models.device_map import CPU

_BLOCK_BYTES = 2**24
_BLOCKS_IN_BUDGET = 16  # at least, so that a small cache is not emptied at one stroke


class Found(NamedTuple):
    state: SequenceState | None  # of the longest prefix that can be restored
    shared: int  # the tokens in common with what is kept, which is more if no snapshot was taken there


class _Match(NamedTuple):
    blocks: list[Entry]  # each has the prompt's tokens up to the next one's start
    snapshots: dict[int, Entry]  # by length
    length: int
    last: str  # the name of the last block, or of the root

    @property
    def entries(self) -> list[Entry]:
        return [*self.blocks, *self.snapshots.values()]


class PrefixCache:
    """The index. `PrefixStore` bounds it.

    Args:
        model: whose caches it keeps. Entries of other models in the folder only count towards its bound.
        max_memory, max_disk: in bytes.
        folder: where entries outlast the process.
    """

    _scope = ""

    def __init__(
        self, model: LanguageModel, max_memory: int, folder: PrefixFolder | None = None, max_disk: int = 0
    ) -> None:
        self._identity, self._older = identity(model) if folder else {}, PrefixesV1(model)
        self._blocks: dict[tuple[str, int, int], Entry] = {}  # by parent, start and first token
        self._snapshots: dict[str, dict[int, Entry]] = {}  # by parent and length
        self.store = PrefixStore(max_memory, folder, max_disk, self._identity, self._forget)
        if folder:
            for entry in (entries := folder.entries(self._older.adopt)):
                self._index(entry)
            self.store.adopt(entries)
        model.prefill(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=(probe := model.new_cache()))
        self.needs_snapshots = bool(probe.sequences[0].snapshot())

    def within(self, scope: str) -> Self:
        """Return a view that finds only what was added in the same scope. All scopes share the store's bounds."""
        view = copy.copy(self)
        view._scope = scope
        return view

    def find(self, tokens: Tokens, salt: int = 0) -> Found:
        """Return the state after as many of `tokens` as can be restored. `salt` is `model.cache_key_salt`'s."""
        while True:
            match = self._match(tokens, salt)
            length = max(match.snapshots, default=0) if self.needs_snapshots else match.length
            # The older files have no scopes, so anyone may have sent their text.
            state = None if self._scope else self._older.find(tokens, salt, length, snapshots=self.needs_snapshots)
            if state is not None:
                self.add(tokens[: state.length], state, salt)
                return Found(state, max(match.length, state.length))
            state = self._state(match, length) if length else None
            self.store.use(match.entries)
            if state is not None or not length:
                return Found(state, match.length)

    def add(self, tokens: Tokens, state: SequenceState, salt: int = 0) -> None:
        """Keep what is not kept yet of the state after `tokens`. Its history may go on beyond them."""
        match, new = self._match(tokens, salt), list[Entry]()
        token_bytes = tokens.itemsize + sum(slabs[0][:, :, :1].nbytes for slabs in state.history.values())
        size = max(page_start(min(_BLOCK_BYTES, self.store.capacity // _BLOCKS_IN_BUDGET) // token_bytes), PAGE)
        parent, edges = match.last, {match.length, *range(size, len(tokens), size), len(tokens)}
        for start, stop in pairwise(sorted(edge for edge in edges if edge >= match.length)):
            new.append(
                Entry(parent, start, tokens[start:stop].copy(), parts=cut(state.history, page_start(start), stop))
            )
            parent = new[-1].name
        if self.needs_snapshots and len(tokens) not in match.snapshots:
            new.append(Entry(parent, len(tokens), tokens[:0].copy(), parts=state.snapshot))
        for entry in new:
            entry.file_bytes = self.store.file_bytes(entry)
        totals = accumulate(entry.file_bytes for entry in new)
        new = [entry for entry, total in zip(new, totals, strict=True) if total <= self.store.capacity]
        for entry in new:
            entry.parts = moved(entry.parts or {}, CPU)
            self._index(entry)
        self.store.use([*match.entries, *new], new)

    def _match(self, tokens: Tokens, salt: int) -> _Match:
        root = [self._identity, salt, self._scope] if self._scope else [self._identity, salt]
        blocks, snapshots, length, name = [], dict[int, Entry](), 0, digest((), root)
        while length < len(tokens) and (block := self._blocks.get((name, length, int(tokens[length])))):
            length, name = length + common_length(block.tokens, tokens[length:]), block.name
            snapshots |= {at: entry for at, entry in self._snapshots.get(name, {}).items() if at <= length}
            blocks.append(block)
        return _Match(blocks, snapshots, length, name)

    def _state(self, match: _Match, length: int) -> SequenceState | None:
        """Return None if an entry turns out to be damaged, which is then forgotten."""
        history, blocks = defaultdict[str, list[Tensor]](list), [each for each in match.blocks if each.start < length]
        edges = pairwise([*(page_start(block.start) for block in blocks), length])
        for block, (start, stop) in zip(blocks, edges, strict=True):
            if (parts := self.store.load(block)) is None:
                return None
            for name, slabs in cut(parts, 0, stop - start).items():
                history[name] += slabs
        snapshot = self.store.load(match.snapshots[length]) if self.needs_snapshots else {}
        return None if snapshot is None else SequenceState(length, history, snapshot)

    def _index(self, entry: Entry) -> None:
        if len(entry.tokens):
            self._blocks[entry.parent, entry.start, int(entry.tokens[0])] = entry
        elif entry.parent:
            self._snapshots.setdefault(entry.parent, {})[entry.start] = entry

    def _forget(self, entry: Entry) -> None:
        if len(entry.tokens):
            if self._blocks.get(key := (entry.parent, entry.start, int(entry.tokens[0]))) is entry:
                del self._blocks[key]
        elif (siblings := self._snapshots.get(entry.parent, {})).get(entry.start) is entry:
            del siblings[entry.start]
            if not siblings:
                del self._snapshots[entry.parent]


def common_length(first: Tokens, second: Tokens) -> int:
    """Return how many tokens two sequences start with alike."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length

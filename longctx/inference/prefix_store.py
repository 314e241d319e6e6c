"""Where the prefix cache's entries are, in memory and on disk, and which of them goes next."""

import json
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from longctx.cache import Parts
from longctx.checkpoints.identity import Identity
from longctx.inference.prefix_files import Entry, PrefixFolder


class PrefixStore:
    """Bounded in bytes. The least recently used entry goes first, and of one prompt the end before the start.

    `forget` is called for an entry once it is in neither place. Pages that several entries share count once.
    """

    def __init__(
        self,
        max_memory: int,
        folder: PrefixFolder | None,
        max_disk: int,
        model: Identity,
        forget: Callable[[Entry], None],
    ) -> None:
        self._max_memory, self._folder, self._max_disk = max_memory, folder, max_disk if folder else 0
        self._model, self._header_bytes, self._forget = model, 512 + 2 * len(json.dumps(model)), forget
        self._in_memory, self._on_disk = OrderedDict[Entry, set[tuple[int, int]]](), OrderedDict[Entry, None]()
        self._users = Counter[tuple[int, int]]()  # of each allocation, by its address and its size
        self._owners: dict[str, Entry] = {}  # of the files
        self.memory_bytes = self.disk_bytes = self._now = 0
        self.capacity = max(self._max_memory, self._max_disk)

    def adopt(self, entries: Iterable[Entry]) -> None:
        """Take over the folder's entries."""
        for entry in entries:
            self._count_file(entry)
        self._trim_disk()

    def file_bytes(self, entry: Entry) -> int:
        """Return the most that a new entry's file takes."""
        parts = (entry.parts or {}).items()
        tensors = sum(128 + len(name) + sum(x.nbytes for x in slabs) for name, slabs in parts)
        return self._header_bytes + 8 * len(entry.tokens) + tensors

    def load(self, entry: Entry) -> Parts | None:
        """Bring an entry into memory. Return None if its file turns out to be damaged, which is then dropped."""
        if entry.parts is None:
            assert self._folder is not None
            entry.parts = self._folder.read(entry)
            if entry.parts is None:
                self._drop_file(entry)
            else:
                self._hold(entry)
        return entry.parts

    def use(self, entries: Sequence[Entry], new: Sequence[Entry] = ()) -> None:
        """Mark the entries of one prompt as used, take in the `new` ones among them, and keep to the bounds."""
        for entry in new:
            self._hold(entry)
            if entry.file_bytes <= self._max_disk:
                self._count_file(entry)
        for entry in sorted(entries, key=lambda entry: (entry.start, len(entry.tokens)), reverse=True):
            for order in (self._in_memory, self._on_disk):
                if entry in order:
                    order.move_to_end(entry)
            if entry in self._in_memory and entry.file_bytes > self._max_memory:  # it would push out all the others
                self._in_memory.move_to_end(entry, last=False)
        self._trim_disk()  # first, so that the room is made before the files are
        if self._folder:
            for entry in new:
                if entry in self._on_disk:
                    self._folder.write(entry, self._model)
            self._now = max(time.time_ns(), self._now + 1)
            self._folder.touch(entries, self._now)
        while self.memory_bytes > self._max_memory:
            self._release(next(iter(self._in_memory)))

    def _hold(self, entry: Entry) -> None:
        storages = (x.untyped_storage() for slabs in (entry.parts or {}).values() for x in slabs)
        allocations = {(storage.data_ptr(), storage.nbytes()) for storage in storages}
        self._in_memory[entry] = allocations = allocations | {(id(entry), 1024 + entry.tokens.nbytes)}
        self.memory_bytes += sum(size for address, size in allocations if (address, size) not in self._users)
        self._users.update(allocations)

    def _release(self, entry: Entry) -> None:
        for allocation in self._in_memory.pop(entry):
            self._users[allocation] -= 1
            if not self._users[allocation]:
                del self._users[allocation]
                self.memory_bytes -= allocation[1]
        if entry.writing is not None:  # until then, the writer holds on to the pages
            entry.writing.result()
        entry.parts = entry.writing = None
        if entry not in self._on_disk:
            self._forget(entry)

    def _count_file(self, entry: Entry) -> None:
        if entry.name in self._owners:  # a block before it was lost, so its text has been read again
            self._drop_file(self._owners[entry.name])
        self._owners[entry.name], self._on_disk[entry] = entry, None
        self.disk_bytes += entry.file_bytes

    def _trim_disk(self) -> None:
        while self.disk_bytes > self._max_disk:
            self._drop_file(next(iter(self._on_disk)))

    def _drop_file(self, entry: Entry) -> None:
        assert self._folder is not None
        del self._on_disk[entry], self._owners[entry.name]
        self.disk_bytes -= entry.file_bytes
        self._folder.remove(entry)
        if entry not in self._in_memory:
            self._forget(entry)

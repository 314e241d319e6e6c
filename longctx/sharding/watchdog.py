"""Ends all ranks of a job when one fails.

A rank that waits in a collective for a dead one learns nothing until the timeout, and Python's shutdown can hang in
`destroy_process_group`. So a failure is announced in the job's key-value store, a thread in each rank polls for it,
and ranks exit without a shutdown.
"""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn, Self

import psutil
import torch.distributed as dist

from longctx.display.console import show_error
from longctx.errors import explain

_POLL_SECONDS = 0.25
# How long a rank that is ending waits for the others, so that all can clean up together.
_PATIENCE_SECONDS = 20
_FAILURE, _FINISHED, _GONE = "failure", "finished", "gone"


class RankProcess(NamedTuple):
    host: str
    pid: int
    started: float

    @classmethod
    def own(cls) -> Self:
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())


class _Failure(NamedTuple):
    reporter: int
    status: int
    message: str


class Watchdog:
    """Watches `store`, which is this job's alone, and those of the ranks' `processes` that are on this host."""

    def __init__(self, store: dist.Store, rank: int, processes: Sequence[RankProcess]) -> None:
        self._store, self._rank, self._processes = store, rank, processes
        self._lock = threading.RLock()  # a thread that ends the process never gives it back
        self._neighbours: dict[int, psutil.Process] = {}
        for other, process in enumerate(processes):
            if other != rank and process.host == processes[rank].host:
                with suppress(psutil.Error):  # containers may share a host's name, and not its processes
                    if abs((found := psutil.Process(process.pid)).create_time() - process.started) < 2:
                        self._neighbours[other] = found
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def fail(self, error: BaseException) -> NoReturn:
        """End the job. Only the first error is shown, since the others follow from it."""
        if (message := explain(error)) is not None:
            self._end(2, message if self._rank == 0 else f"Rank {self._rank}: {message}")
        time.sleep(_POLL_SECONDS)  # a killed rank closes its connections just before it is seen to be gone
        self._poll()
        summary = traceback.format_exception_only(error)[0].strip()
        self._end(1, f"Rank {self._rank} failed with {summary}", "".join(traceback.format_exception(error)))

    def leave(self, status: int) -> NoReturn:
        """Exit. A status of 0 waits for all ranks, so that it holds for the whole job."""
        if status:
            self._end(status, "")
        with self._lock, self._reaching_the_store():
            self._store.add(_FINISHED, 1)
            while self._store.add(_FINISHED, 0) < len(self._processes):
                self._poll()
                time.sleep(0.02)
            # The store may be in rank 0's process, and the others have yet to read that count.
            others, deadline = len(self._processes) - 1, time.monotonic() + _PATIENCE_SECONDS
            while self._rank == 0 and self._store.add(_GONE, 0) < others and time.monotonic() < deadline:
                time.sleep(0.02)
            with suppress(dist.DistError):
                self._store.add(_GONE, 1)
            _exit(0)

    @contextmanager
    def failing_soon(self, error: BaseException) -> Iterator[None]:
        """End the job with `error`, unless the block is over in time."""
        timer = threading.Timer(_PATIENCE_SECONDS, self.fail, [error])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._poll()

    def _poll(self) -> None:
        with self._lock, self._reaching_the_store():
            killed = self._killed()
            if self._store.check([_FAILURE]):
                self._end(1, "")
            if killed and self._store.add(_FINISHED, 0) < len(self._processes):
                self._end(1, f"Rank {killed[0]} was killed: by a signal, by a crash in native code, or for its memory.")

    def _killed(self) -> list[int]:
        return [rank for rank, process in self._neighbours.items() if not _is_alive(process)]

    def _end(self, status: int, message: str, details: str = "") -> NoReturn:
        with self._lock:
            first = own = _Failure(self._rank, status, message)
            with suppress(dist.DistError):
                first = _Failure(*json.loads(self._store.compare_set(_FAILURE, "", json.dumps(own))))
            is_remote = self._processes[first.reporter].host != self._processes[self._rank].host
            if first == own:
                print(details, end="", file=sys.stderr)
            if first.message and (first == own or (self._rank == 0 and is_remote)):
                show_error(first.message)
            # All ranks must see the failure before the store goes. Rank 0 leaves first, or a launcher would kill it.
            time.sleep(_POLL_SECONDS * (8 if self._rank else 4))
            _exit(first.status)

    @contextmanager
    def _reaching_the_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            show_error(f"Rank {self._rank} has lost the job's first node. That node's log has the cause.")
            _exit(1)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)

"""Real processes, forked from a server that has done the imports. Those take far longer than a tiny run."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["longctx.cli", "longctx.training.fit", "longctx.training.train", "peft", "pytest"])


class Forked(psutil.Process):
    """Calls an importable function in the current folder and environment. It reads like a `Popen`."""

    def __init__(self, function, *arguments, environment=None):
        self._folder = Path(mkdtemp(prefix=".process-", dir=Path.cwd()))
        state = self._folder, {**os.environ, **(environment or {})}
        self._stderr, writer = _CONTEXT.Pipe(duplex=False)  # a file would meet the limit of a test's full disk
        self._child = _CONTEXT.Process(target=_call, args=(*state, function, arguments, writer))
        self._child.start()
        writer.close()
        os.set_blocking(self._stderr.fileno(), False)
        self._errors = b""
        super().__init__(self._child.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.join()

    def poll(self):
        self.returncode = self._child.exitcode
        with open(self._stderr.fileno(), "rb", closefd=False) as pipe:
            self._errors += pipe.read() or b""
        return self.returncode

    @property
    def stderr(self):
        """What the last `poll` had seen."""
        return self._errors.decode(errors="replace")

    def communicate(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, self._errors.decode()
            time.sleep(0.01)
        return "", self._errors.decode()

    def result(self):
        return pickle.loads((self._folder / "result").read_bytes())


def _call(folder, environment, function, arguments, stderr):
    from longctx.sharding import ranks

    gc.freeze()
    os.chdir(folder.parent)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(stderr.fileno(), 2)
    (folder / "result").write_bytes(pickle.dumps(function(*arguments)))
    ranks.leave(0)


def run_command(*arguments):
    from longctx.cli import main

    sys.argv = ["longctx", *map(str, arguments)]
    main()


def on_ranks(size, function, *arguments):
    """Call the function on each rank, in the environment that torchrun gives, and return rank 0's result."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "TORCHELASTIC_RUN_ID": "test"}
    job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0", "OMP_NUM_THREADS": "1"}
    job["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with ExitStack() as stack:
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
        ranks = [stack.enter_context(Forked(function, *arguments, environment=job | place)) for place in places]
        deadline = time.monotonic() + 600
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert not any(statuses), ranks[next(i for i, status in enumerate(statuses) if status)].communicate()[1][-6000:]
        return ranks[0].result()

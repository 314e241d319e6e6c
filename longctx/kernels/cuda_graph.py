"""Capturing a function's launches in a CUDA graph."""

import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack

import torch

_capturing = threading.Lock()
# For each stream that replays: the one to capture on, and the last graph. All its graphs share one memory pool, which
# the last keeps alive. The pool holds cuBLAS's workspace for all of them, and a pool for each would pile up unused.
_earlier: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def capture(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Record what `function` launches, without running it, and return the function that replays that.

    `function` must have run before, and must write its results to tensors that exist already.
    """
    # `torch.cuda.graph` would wait for the GPU and empty the allocator's cache, for every reply of a server.
    with _capturing, torch.cuda.device(device):
        try:
            return _captured(function).replay
        except torch.OutOfMemoryError:  # during a capture, the allocator cannot free its cache to make room
            pass
        torch.cuda.empty_cache()
        return _captured(function).replay


def _captured(function: Callable[[], object]) -> torch.cuda.CUDAGraph:
    current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    stream, last = _earlier.pop(current, None) or (torch.cuda.Stream(), None)  # a failed capture may spoil its pool
    with torch.cuda.stream(stream), ExitStack() as stack:
        if gc.isenabled():  # to destroy another graph now would spoil this one
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(pool=None if last is None else last.pool(), capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        function()
    _earlier[current] = stream, graph
    return graph

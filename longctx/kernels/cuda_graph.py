"""Capturing a function's launches in a CUDA graph."""

import gc
import threading
from collections.abc import Callable

import torch

_capturing = threading.Lock()
# For each stream that replays: the one to capture on, and the last graph. The next graph shares its memory pool,
# since PyTorch returns a finished graph's own pool to the device only once memory runs out.
_earlier: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def capture(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Record what `function` launches, without running it, and return the function that replays that.

    It must have run before, and must write its results to tensors that exist already.
    """
    # `torch.cuda.graph` would wait for the GPU and empty the allocator's cache, for every reply of a server.
    with _capturing, torch.cuda.device(device):
        current, graph, collecting = torch.cuda.current_stream(), torch.cuda.CUDAGraph(), gc.isenabled()
        stream, last = _earlier.get(current) or (torch.cuda.Stream(), None)
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=None if last is None else last.pool(), capture_error_mode="thread_local")
            gc.disable()  # to destroy another graph now would spoil this one
            try:
                function()
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        _earlier[current] = stream, graph
    return graph.replay

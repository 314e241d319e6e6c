"""The ways to execute a step. All give the result of calling the modules."""

from longctx.runtime.interface import CausalModel
from longctx.runtime.runners.cuda_graph import CudaGraphRunner
from longctx.runtime.runners.eager import Runner
from longctx.runtime.runners.evicting import EvictingRunner
from longctx.runtime.runners.fused_cpu import FusedCpuRunner


def runner_for(model: CausalModel, *, repeats: bool = True) -> Runner:
    """Return the fastest runner for the model. Without `repeats` it takes one step, so a graph would not pay."""
    if model.config.cuda_graph and repeats:
        graph = CudaGraphRunner(model)
        if graph.can_capture:
            return graph
    runner = FusedCpuRunner(model) if model.device.type == "cpu" else Runner(model)
    return EvictingRunner(runner) if model.config.resolved_eviction else runner

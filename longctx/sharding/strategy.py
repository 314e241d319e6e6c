"""The Lightning strategy for a mesh of ranks."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from longctx.config.mesh import Mesh


class MeshStrategy(ModelParallelStrategy):
    """Lightning's mesh has two axes. Slices of a sequence count as data to FSDP, so they share its axis."""

    context_mesh: DeviceMesh | None = None

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(data_parallel_size=mesh.dp_size * mesh.cp_size, tensor_parallel_size=mesh.tp_size)
        self._mesh = mesh

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._mesh.dp_size, "rank": self._mesh.data_rank(self.global_rank)}

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._mesh.cp_size > 1:
            axes = init_device_mesh(self.root_device.type, self._mesh[:3], mesh_dim_names=("data", "context", "tensor"))
            self.context_mesh = axes["context"]


class _StaysOnDevice(Strategy):
    """Lightning ends a fit by copying the weights and the optimizer to the host. A run has saved them by then."""

    def teardown(self) -> None:
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()


class _Single(_StaysOnDevice, SingleDeviceStrategy): ...


class _Replicated(_StaysOnDevice, DDPStrategy): ...


def new_strategy(mesh: Mesh, device: torch.device) -> Strategy:
    if mesh.ranks == 1:
        return _Single(device if device.type == "cpu" else torch.device(device.type, device.index or 0))
    # Our only buffers are quantized weights, which never change.
    return _Replicated(gradient_as_bucket_view=True, broadcast_buffers=False) if mesh.replicated else MeshStrategy(mesh)

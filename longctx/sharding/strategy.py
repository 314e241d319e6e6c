"""The Lightning strategy for a mesh of ranks."""

from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from longctx.config.mesh import Mesh
from longctx.sharding.parallelize import Meshes


class MeshStrategy(ModelParallelStrategy):
    """Lightning's mesh has two axes. Slices of a sequence count as data to FSDP, so they share its axis."""

    context_mesh: DeviceMesh

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(data_parallel_size=mesh.dp_size * mesh.cp_size, tensor_parallel_size=mesh.tp_size)
        self._sizes = mesh.dp_size, mesh.cp_size, mesh.tp_size

    @property
    def meshes(self) -> Meshes:
        return Meshes(self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"])

    def setup_environment(self) -> None:
        super().setup_environment()
        axes = init_device_mesh(self.root_device.type, self._sizes, mesh_dim_names=("data", "context", "tensor"))
        self.context_mesh = axes["context"]


def new_strategy(mesh: Mesh) -> Strategy | str:
    if mesh.ranks == 1:
        return "auto"
    # Our only buffers are 4-bit weights, which never change.
    return DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False) if mesh.replicated else MeshStrategy(mesh)

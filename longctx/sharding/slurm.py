"""Ranks that srun has started."""

import os

from lightning.fabric.plugins.environments import SLURMEnvironment

from longctx.errors import ConfigError


class SrunEnvironment(SLURMEnvironment):
    """Lightning's insists on `--ntasks-per-node`. This one checks where the tasks are, however they were asked for."""

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)  # a run stops on SIGTERM, and goes on with --resume

    @staticmethod
    def _validate_srun_variables() -> None: ...

    @staticmethod
    def _validate_srun_used() -> None: ...

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        expected = self.node_rank() * num_devices + self.local_rank()
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", num_nodes))
        if nodes != num_nodes or self.local_rank() >= num_devices or self.global_rank() != expected:
            raise ConfigError(
                f"srun put task {self.global_rank()} on node {self.node_rank()} of {nodes}, but the command asks for "
                f"{num_devices} on each of {num_nodes} nodes. Use --nodes={num_nodes} --ntasks-per-node={num_devices}."
            )

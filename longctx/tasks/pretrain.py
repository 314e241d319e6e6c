"""`task=pretrain`. A sparse model is trained dense first, and then gets its routers."""

from typing import ClassVar

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.arithmetic import ceil_div
from longctx.config.compose import recompose
from longctx.config.overrides import Override
from longctx.config.schema import Experiment
from longctx.data.corpus import Corpus
from longctx.models.config import ModelConfig
from longctx.models.sparse.config import sparse_of, with_routers
from longctx.tasks.routers import Routers, check_calibration_data
from longctx.tasks.task import Stage, Task

_MAX_ROUTER_STEPS = 1000


class Pretrain(Task):
    benchmarks: ClassVar = ("train", "prefill", "decode")

    def stages(self) -> list[Stage]:
        stages = super().stages()
        if self.experiment.model.get("sparse") is not None:
            stages.append(_router_stage(stages[-1].experiment))
        return stages

    def planned_config(self) -> ModelConfig:
        config = super().planned_config()
        return with_routers(config) if sparse_of(config) else config  # as the last stage leaves it

    def check_data(self, start: Checkpoint, corpus: Corpus) -> None:
        super().check_data(start, corpus)
        if self.experiment.model.get("sparse") is not None:
            check_calibration_data(corpus)


def _router_stage(experiment: Experiment) -> Stage:
    first = experiment.trainer.max_steps
    last = first + (experiment.task.routers.steps or min(ceil_div(first, 2), _MAX_ROUTER_STEPS))
    changes = {"task.name": "routers", "optim": "routers", "trainer.max_steps": last}
    if experiment.mesh.ranks > 1:
        changes |= {"strategy": "ddp", "trainer.devices": experiment.devices}
    routers = Routers(recompose(experiment, list(map(Override._make, changes.items()))))
    return Stage(routers, range(first, last), has_own_recipe=True)

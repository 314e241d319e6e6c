"""A run as a series of stages. Each has its own settings, optimizer and schedule. Steps count on through all."""

from typing import NamedTuple

from longctx.config.compose import recompose
from longctx.config.overrides import parse_overrides
from longctx.config.schema import Experiment

_MOST_ROUTER_STEPS = 1000


class Stage(NamedTuple):
    experiment: Experiment
    steps: range


def stages_of(experiment: Experiment) -> list[Stage]:
    """Pretraining a sparse model is followed by training its routers."""
    steps = experiment.trainer.max_steps
    first = Stage(experiment, range(steps))
    if experiment.task.name != "pretrain" or experiment.model.get("sparse") is None:
        return [first]
    last = steps + (experiment.task.routers.steps or min(-(-steps // 2), _MOST_ROUTER_STEPS))
    changes = ["task.name=routers", "optim=routers", f"trainer.max_steps={last}"]
    if experiment.mesh.ranks > 1:
        changes += ["strategy=ddp", f"trainer.devices={experiment.devices}"]
    return [first, Stage(recompose(experiment, parse_overrides(changes)), range(steps, last))]

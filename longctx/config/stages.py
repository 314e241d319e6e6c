"""A run as a series of stages. Each has its own settings, optimizer and schedule. Steps count on through all."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from longctx.config.arithmetic import ceil_div
from longctx.config.compose import recompose
from longctx.config.overrides import Override, parse_overrides
from longctx.config.schema import Experiment

_MAX_ROUTER_STEPS = 1000


class Stage(NamedTuple):
    experiment: Experiment
    steps: range


def stages_of(experiment: Experiment) -> list[Stage]:
    """Its stages of length, or itself. Pretraining a sparse model is followed by training its routers."""
    stages = list(_length_stages(experiment)) or [Stage(experiment, range(experiment.trainer.max_steps))]
    if experiment.task.name == "pretrain" and experiment.model.get("sparse") is not None:
        stages.append(_router_stage(stages[-1].experiment))
    return stages


def last_step(experiment: Experiment) -> int:
    """Where this command ends: at the end of the last stage, or at `trainer.stop_at`."""
    last = stages_of(experiment)[-1].steps.stop
    return min(last, experiment.trainer.stop_at or last)


def _length_stages(experiment: Experiment) -> Iterator[Stage]:
    shares = [0, *accumulate(stage.share for stage in experiment.stages)]
    edges = [round(experiment.trainer.max_steps * share / (shares[-1] or 1)) for share in shares]
    theta = None  # unlike the other settings, it is the model's, and stays as the last stage left it
    for stage, (start, stop) in zip(experiment.stages, pairwise(edges), strict=True):
        theta = stage.rope_theta or theta
        given = dict(stage) | {"rope_theta": theta}
        changes = [Override(key, given[name]) for name, key in stage.KEYS.items() if given[name] is not None]
        if start < stop:
            yield Stage(recompose(experiment, changes), range(start, stop))


def _router_stage(experiment: Experiment) -> Stage:
    first = experiment.trainer.max_steps
    last = first + (experiment.task.routers.steps or min(ceil_div(first, 2), _MAX_ROUTER_STEPS))
    changes = ["task.name=routers", "optim=routers", f"trainer.max_steps={last}"]
    if experiment.mesh.ranks > 1:
        changes += ["strategy=ddp", f"trainer.devices={experiment.devices}"]
    return Stage(recompose(experiment, parse_overrides(changes)), range(first, last))

"""Settings that are valid, but seldom what was meant."""

import logging
from contextlib import suppress
from pathlib import Path

from longctx.checkpoints.runs import run_of
from longctx.config.arithmetic import ceil_div
from longctx.errors import LongctxError
from longctx.tasks import Task

log = logging.getLogger(__name__)

_USUAL_WARMUP_SHARE = 10  # a tenth of the steps


def warn_of_likely_mistakes(task: Task) -> None:
    experiment = task.experiment
    if experiment.checkpoint is not None and experiment.data.path is None:
        _warn_of_default_data(experiment.checkpoint)
    for stage in task.stages():
        optim, steps = stage.experiment.optim, len(stage.steps)
        if optim.warmup_steps > steps and not stage.has_own_recipe:
            log.warning(
                "optim.warmup_steps=%d is more than the %d steps of this %s, so the learning rate only reaches %.3g of "
                "its %.3g, and never decays. Try %s=%d.",
                *(optim.warmup_steps, steps, "stage" if experiment.stages else "run"),
                *(optim.lr * steps / optim.warmup_steps, optim.lr),
                *("warmup_steps" if experiment.stages else "optim.warmup_steps", ceil_div(steps, _USUAL_WARMUP_SHARE)),
            )


def _warn_of_default_data(checkpoint: str) -> None:
    advice = ""
    with suppress(LongctxError):  # training needs only the run's weights, so a damaged config costs just the advice
        if run := run_of(Path(checkpoint).expanduser()):
            if run.experiment().data.path is None:  # the data stays the same
                return
            advice = f" For the data and settings of {run.folder}, use `{run.restart_command()}`."
    log.warning("There is no data.path, so %s trains on Python's library.%s", checkpoint, advice)

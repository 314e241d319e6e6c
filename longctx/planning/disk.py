"""The disk that a run's checkpoints take."""

from pathlib import Path

from longctx.checkpoints.runs import RUNS, Run
from longctx.display.units import format_bytes
from longctx.errors import ResourceError
from longctx.models.base import LanguageModel
from longctx.models.registry import meta_model
from longctx.planning.work import count_parameters, count_trained
from longctx.system.hardware import free_disk
from longctx.tasks import Task

# The tokenizer's files, the indexes and the logs.
_OTHER_BYTES = 4 * 2**20


def checkpoint_bytes(model: LanguageModel, task: Task) -> int:
    """The weights in fp32, less an adapter's base, and two moments of each that learns."""
    trained = count_trained(model, task)
    return 4 * (trained if task.adapter else count_parameters(model)) + 8 * trained


def check_disk(task: Task, run: Run | None = None) -> None:
    """Stop a run whose checkpoints would not fit. `run` is the one that it resumes."""
    settings, stages, saved = task.experiment.trainer, task.stages(), run.steps() if run else []
    if not settings.check_disk:
        return
    size = max(checkpoint_bytes(meta_model(each.task.planned_config()), each.task) for each in stages)
    first, last, every = max(saved, default=0), task.last_step, settings.save_every
    ends = {min(stage.steps.stop, last) for stage in stages}
    saves = last // every - first // every + sum(end > first and end % every > 0 for end in ends)
    # An old checkpoint goes only once the new one is whole.
    count = min(saves, max(settings.keep_last + 1 - len(saved), 0))
    folder = Path(task.experiment.run_dir or RUNS)
    if (needed := count * size + _OTHER_BYTES) > (free := free_disk(folder)):
        fitting = (free - _OTHER_BYTES) // size + len(saved) - 1
        raise ResourceError(
            f"The run needs {format_bytes(needed)} of disk, for {count} checkpoints of {format_bytes(size)}, and "
            f"{format_bytes(free)} is free at {folder}. Free some space or use another disk"
            f"{f', or set trainer.keep_last={fitting}' if fitting > 0 else ''}. trainer.check_disk=false starts anyway."
        )

"""What a task trains, and from which model. To add one, subclass `Task` and list it here."""

from longctx.config.schema import Experiment
from longctx.tasks.beacon import Beacon
from longctx.tasks.finetune import Finetune, Lora
from longctx.tasks.pretrain import Pretrain
from longctx.tasks.routers import Routers
from longctx.tasks.task import Stage, Task

_TASKS: dict[str, type[Task]] = {
    "pretrain": Pretrain,
    "finetune": Finetune,
    "lora": Lora,
    "beacon": Beacon,
    "routers": Routers,
}


def task_for(experiment: Experiment) -> Task:
    return _TASKS[experiment.task.name](experiment)

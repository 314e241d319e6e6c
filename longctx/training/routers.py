"""What training routers asks of a run, and what any other training does to a sparse model."""

import logging

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.untrained import untrained
from longctx.config.schema import Experiment, RouterTraining
from longctx.config.stages import stages_of
from longctx.data.corpus import Corpus
from longctx.errors import ConfigError, DataError
from longctx.models.registry import parse_model_config
from longctx.models.sparse.config import ROUTER, check_routable, sparse_of, with_routers, without_routers

log = logging.getLogger(__name__)


def check_routers(experiment: Experiment, corpus: Corpus) -> None:
    task, names = experiment.task, [stage.experiment.task.name for stage in stages_of(experiment)]
    if task.name == "routers" and experiment.checkpoint is None:
        raise ConfigError("task=routers needs a trained model. Name it with checkpoint=MODEL, or use model=sparse_opt.")
    if task.name == "routers":
        check_routable(parse_model_config(experiment.model))
    if task.name == "routers" and task.routers.steps is not None:
        raise ConfigError("task.routers.steps is for routers that follow pretraining. Use trainer.max_steps.")
    if "routers" not in names and task.routers != RouterTraining():
        raise ConfigError(
            "task.routers.* is set, but this run trains no routers. Use task=routers or model=sparse_opt."
        )
    if "routers" in names and not corpus.validation_tokens:
        raise DataError(
            "Routers are calibrated on held-out text, and there is none. Set data.val_path or data.val_fraction."
        )


def with_routers_for(experiment: Experiment, start: Checkpoint) -> Checkpoint:
    """New routers if the stage trains them, and otherwise none."""
    if start.config.decodes_sparsely:
        log.warning("The routers of %s are left behind: they would not fit what this run trains.", start.name)
        start = start.with_config(without_routers(start.config))
    if experiment.task.name == "routers":
        config = with_routers(start.config)
        fresh = untrained(config, experiment.seed).weights
        return start.with_config(config, {name: lazy for name, lazy in fresh.items() if ROUTER in name})
    return start.with_settings({"sparse": None}) if experiment.task.tunes and sparse_of(start.config) else start

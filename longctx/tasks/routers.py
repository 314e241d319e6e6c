"""`task=routers`: new routers for a frozen model."""

import warnings

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.untrained import untrained
from longctx.data.corpus import Corpus
from longctx.errors import ConfigError, DataError
from longctx.models.config import ModelConfig
from longctx.models.sparse.config import ROUTER, check_routable, is_routable, with_routers
from longctx.tasks.task import Task


class Routers(Task):
    def trains(self, parameter: str) -> bool:
        return is_learned_by_routers(parameter)

    def starting_config(self, source: ModelConfig | None) -> ModelConfig:
        if source is not None and source.decodes_sparsely:
            message = f"The routers of {self.experiment.checkpoint}, and their settings, give way to new ones."
            warnings.warn(message, stacklevel=1)
            source = source.replace(sparse=None)
        return super().starting_config(source)

    def trained_config(self, config: ModelConfig) -> ModelConfig:
        return with_routers(config) if is_routable(config) else config

    def begin_stage(self, start: Checkpoint, corpus: Corpus) -> Checkpoint:
        return with_new_routers(start, self.experiment.seed)

    def check_settings(self) -> None:
        super().check_settings()
        if (name := self.experiment.strategy.name) not in ("single", "ddp"):
            raise ConfigError(f"task=routers keeps the frozen model whole. Use strategy=single or ddp, not {name}.")

    def check_new_run(self) -> None:
        experiment = self.experiment
        if experiment.checkpoint is None:
            raise ConfigError(
                "task=routers needs a trained model. Name it with checkpoint=MODEL, or use model=sparse_opt."
            )
        if experiment.task.routers.steps is not None:
            raise ConfigError("task.routers.steps is for routers that follow pretraining. Use trainer.max_steps.")
        if experiment.stages:
            raise ConfigError("Each stage would start the routers anew. Drop `stages`.")
        super().check_new_run()

    def check_model(self, config: ModelConfig) -> None:
        check_routable(config)
        super().check_model(config)

    def check_data(self, start: Checkpoint, corpus: Corpus) -> None:
        super().check_data(start, corpus)
        check_calibration_data(corpus)


def is_learned_by_routers(parameter: str) -> bool:
    """The head routers' means are measured, not learned."""
    return ".mlp_router." in parameter or ".mha_router.linear1." in parameter


def with_new_routers(start: Checkpoint, seed: int) -> Checkpoint:
    config = with_routers(start.config)
    return start.with_config(config, {name: x for name, x in untrained(config, seed).weights.items() if ROUTER in name})


def check_calibration_data(corpus: Corpus) -> None:
    if not corpus.validation_tokens:
        raise DataError(
            "Routers are calibrated on held-out text, and there is none. Set data.val_path or data.val_fraction."
        )

"""`task=finetune` and `task=lora`."""

from typing import ClassVar

from longctx.config.schema import LoraConfig
from longctx.models.config import ModelConfig
from longctx.models.sparse.config import sparse_of
from longctx.tasks.task import Task


class Finetune(Task):
    tunes: ClassVar = True
    benchmarks: ClassVar[tuple[str, ...]] = ("train",)
    with_frozen_base: ClassVar = {"task.name": "lora"}

    def trained_config(self, config: ModelConfig) -> ModelConfig:
        return config.replace(sparse=None) if sparse_of(config) else config


class Lora(Finetune):
    with_frozen_base: ClassVar = {}

    @property
    def adapter(self) -> LoraConfig:
        return self.experiment.task.lora

    def trains(self, parameter: str) -> bool:
        return self.adapter.trains_in_full(parameter)

"""Next-token training, in which every token of an optimizer step weighs the same."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, ClassVar, Self, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.compose import compose
from longctx.config.overrides import Override
from longctx.config.schema import OptimConfig
from longctx.data.batches import Batch, with_targets
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.lit_modules.building import ModelArgument, build_for_training, check_strategy, open_model
from longctx.lit_modules.optimization import learning_rate, new_optimizer
from longctx.loading.snapshot import checkpoint_of, is_sharded
from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.lora import lora_modules
from longctx.models.registry import derived_seed
from longctx.sharding import ranks
from longctx.sharding.context_parallel import local_slices
from longctx.sharding.parallelize import gradient_norm, local_gradients, reshard
from longctx.sharding.tensor_parallel import sum_partial_gradients
from longctx.system.imports import model_values, naming
from longctx.tasks import Stage

_restoring = ContextVar("restoring", default=False)  # whether a module's arguments come from a checkpoint's file


class LanguageModelModule(LightningModule):
    """Trains any longctx model. It logs `train_loss`, `val_loss`, `test_loss`, `grad_norm` and `lr`.

    A batch maps `input_ids` and `labels` to tensors [B, T], and may have `attention_mask` and `document_ids`. As in
    transformers, labels are not shifted, and -100 skips one. `targets`, which are shifted, may stand in their place.

    Args:
        model: a module from `longctx.load`; or a MODEL, a preset's name or a dict of `model.*` settings. Those are
            built in `configure_model`, each rank's shards alone. The result is the attribute `model`.
        overrides: settings of `model.*`, as on the command line, for a model that is not built yet.
        seed: of a new model's weights and of dropout. By default it is that of `seed_everything`, or 0.
        compile: send each layer through `torch.compile`.
        trust_code: import the classes that a MODEL's files name. Those in these arguments need no trust.
        optim: any `optim.*` setting, such as `lr`, `warmup_steps` or `weight_decay`. The class's recipe has the rest.
    """

    recipe: ClassVar[str] = "adamw"  # a preset of `optim`
    model: LanguageModel

    def __init__(
        self,
        model: ModelArgument,
        overrides: Sequence[str] = (),
        *,
        seed: int | None = None,
        compile: bool = False,
        trust_code: bool = False,
        **optim: Any,
    ) -> None:
        super().__init__()
        self.optim = OptimConfig.parse(compose([Override("optim", self.recipe)]).optim.to_dict() | optim, "optim.")
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        named = {"model": os.fspath(model)} if isinstance(model, str | os.PathLike) else {}
        self.save_hyperparameters(named | {"overrides": list(overrides), "seed": self.seed, **self.optim.to_dict()})
        if isinstance(model, LanguageModel):
            if overrides:
                raise ConfigError("This model is built already. Give the overrides to longctx.load.")
            self.model = model
        self._source = None if isinstance(model, LanguageModel) else model
        self._overrides, self._compile, self._configured = overrides, compile, False
        self._named, self._trust_code = ([], False) if _restoring.get() else (_texts_of(model, overrides), trust_code)
        self.step_metrics: dict[str, float] = {}  # of the last optimizer step
        self.val_metrics: dict[str, float] = {}
        self.report: dict[str, Any] = {}  # findings to keep with a checkpoint
        self._step_sums: list[Tensor] = []  # the loss and the targets of each micro-batch so far
        self._eval_sums: list[Tensor] = []
        # `for_stage` sets these.
        self._stage: Stage | None = None
        self._first_step, self._per_record = 0, False

    @classmethod
    def for_stage(cls, stage: Stage, start: Checkpoint, first_step: int, *, per_record: bool) -> Self:
        """The module for a stage of a run, from `first_step` on. With `per_record`, each row has a perplexity."""
        settings = stage.experiment
        module = cls(start, seed=settings.seed, compile=settings.trainer.compile, **settings.optim.to_dict())
        module._stage, module._first_step, module._per_record = stage, first_step, per_record
        return module

    @classmethod
    def load_from_checkpoint(cls, *arguments: Any, trust_code: bool = False, **options: Any) -> Self:
        """As Lightning's. A class that only the file names is imported with `trust_code`."""
        token = _restoring.set(True)
        try:
            with naming(_texts_of(options.get("model"), options.get("overrides", ())), trust_code=trust_code):
                return super().load_from_checkpoint(*arguments, **options)
        finally:
            _restoring.reset(token)

    @property
    def step(self) -> int:
        """The finished optimizer steps, with those that a run took before this Trainer."""
        return self._first_step + self.global_step

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    # What a subclass may change.

    @staticmethod
    def is_for(config: ModelConfig) -> bool:
        return True

    def with_method(self, start: Checkpoint) -> Checkpoint:
        """Add the parameters of this module's method to a model that lacks them."""
        return start

    def trains(self, parameter: str) -> bool:
        """Whether the parameter of this name learns. One that the caller has frozen stays so."""
        return True

    def summed_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss of this rank's part of the batch, summed over its targets, and the number of those."""
        if (mesh := self._context_mesh) is not None:
            return self.model.loss(**local_slices(self.model, batch, mesh))
        return self.model.loss(**cast(dict[str, Any], batch))

    def update_config(self) -> None:
        """Note in `model.config` what training has found. All ranks call this before the model is saved."""

    # Lightning's hooks.

    def configure_model(self) -> None:
        if self._configured:
            return
        if self._trainer is not None:
            check_strategy(self._trainer)
        is_open = self._source is None or isinstance(self._source, Checkpoint)  # and its classes were allowed then
        with nullcontext() if is_open else naming(self._named, trust_code=self._trust_code):
            frozen = self._build()
        self.model.config.check_trainable()
        trains = self.trains if self._stage is None else self._stage.task.trains
        adapted = bool(lora_modules(self.model))  # an adapter has frozen its base already
        if self.model.config.is_quantized and not adapted and all(map(trains, dict(self.model.named_parameters()))):
            raise ConfigError("Quantized weights cannot learn. Train an adapter, or set model.quantization=none.")
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in frozen and (adapted or trains(name)))
            if parameter.requires_grad and parameter.dtype.itemsize < 4:  # small updates would round away
                parameter.data = parameter.data.float()
        if self._compile:
            for layer in self.model.layers_in_order():
                layer.compile()
        self.model.train()
        self._configured = True

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = new_optimizer(self.model, self.optim)
        scheduler = LambdaLR(optimizer, lambda step: self._learning_rate(step) / self.optim.lr)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits [B, T, V] of `input_ids` [B, T]."""
        return self.model(input_ids, attention_mask)

    def on_train_epoch_start(self) -> None:
        self._step_sums.clear()

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        """The step's targets are not all known yet, so its first micro-batch's count stands in for them."""
        if not self._step_sums:
            # Dropout depends on the step alone, so a resumed run repeats it. Ranks that split a layer drop alike.
            torch.manual_seed(derived_seed(self.seed, self.step, self.global_rank // self._tp_size))
            self.model.training_seed = derived_seed(self.seed, self.step)
        total, count = self.summed_loss(with_targets(batch))
        if not self._step_sums:
            self._divisor = ranks.all_reduce(count.clone()).clamp(min=1) / self.trainer.world_size
        self._step_sums.append(torch.stack([total.detach().double(), count.double()]))
        return total / self._divisor  # DDP and FSDP average over the ranks, and Lightning over the micro-batches

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        total, count = (ranks.all_reduce(torch.stack(self._step_sums).sum(0)) / self._tp_size).tolist()
        self._step_sums.clear()
        if self.device_mesh is not None and self._tp_size > 1:
            sum_partial_gradients(self.model, self.device_mesh["tensor_parallel"])
        if self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):  # Lightning leaves it to these
            self.scaler.unscale_(optimizer)
        if (micro_batches := self.trainer.accumulate_grad_batches) > 1:
            assumed = self._divisor * (micro_batches * self.trainer.world_size / self._tp_size)
            torch._foreach_mul_(local_gradients(self.parameters()), assumed / max(count, 1))
        self.step_metrics = {"train_loss": total / max(count, 1), "grad_norm": gradient_norm(self.parameters())}
        if self.scaler:
            self.step_metrics["loss_scale"] = scale = self.scaler.get_scale()
            if not math.isfinite(self.step_metrics["grad_norm"]) and scale > 1:  # it skips the step, and halves that
                del self.step_metrics["grad_norm"]
        self.step_metrics |= {"lr": optimizer.param_groups[0]["lr"], "tokens": round(count)}
        self._log_all(self.step_metrics)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by the Trainer's limit or else the recipe's. Lightning's own clipping cannot mix DTensors and others."""
        limit = self.optim.clip_norm if gradient_clip_val is None else gradient_clip_val
        if limit and gradient_clip_algorithm == "value":
            for gradient in local_gradients(self.parameters()):
                gradient.clamp_(-limit, limit)
        elif limit and (norm := self.step_metrics.get("grad_norm", 0)) > limit:
            torch._foreach_mul_(local_gradients(self.parameters()), limit / norm)

    def validation_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> None:
        batch = with_targets(batch)
        if self._per_record:
            losses, counts = self._row_losses(batch), (batch["targets"] != IGNORE).sum(1).double()
            slices = self._context_mesh.size() if self._context_mesh else 1  # each has counted whole rows
            sums = [losses, counts / slices, losses / counts.clamp(min=1), counts.sign() / slices]
        else:
            sums = list(self.summed_loss(batch))
        self._eval_sums.append(torch.stack([part.double().sum() for part in sums]))

    def test_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self.val_metrics = self._finish_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def on_train_end(self) -> None:
        self.update_config()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """With a plain model's settings, `load_from_checkpoint` needs nothing but the file."""
        self.update_config()
        if not (lora_modules(self.model) or self.model.config.is_quantized):
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] |= {"model": self.model.config.stored(), "overrides": []}

    @property
    def _tp_size(self) -> int:
        return 1 if self.device_mesh is None else self.device_mesh["tensor_parallel"].size()

    @property
    def _context_mesh(self) -> DeviceMesh | None:
        return getattr(self.trainer.strategy, "context_mesh", None)

    @property
    def _schedule_start(self) -> int:
        return 0 if self._stage is None else self._stage.steps.start

    def _build(self) -> set[str]:
        """Set `self.model`, and return the names of the parameters that the caller has frozen."""
        trainer, source, frozen = self._trainer, self._source, set[str]()
        if source is None:
            sharded = trainer is not None and isinstance(trainer.strategy, ModelParallelStrategy)
            if self.is_for(self.model.config) and (not sharded or is_sharded(self.model)):
                return frozen
            frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
            source = checkpoint_of(self.model).with_settings({"quantization": self.model.config.quantization})
        elif not isinstance(source, Checkpoint):
            source = open_model(source, self._overrides, self.seed, getattr(trainer, "datamodule", None))
        if not self.is_for(source.config):
            source = self.with_method(source)
        self.model, self._source = build_for_training(source, trainer), None
        return frozen

    def _learning_rate(self, step: int) -> float:
        if self._stage is not None:
            return learning_rate(self.optim, self._first_step + step - self._schedule_start, len(self._stage.steps))
        # Asking for the number of steps sets up the data, which has to wait until a checkpoint has been restored.
        steps = self.trainer.estimated_stepping_batches if step else 1
        return learning_rate(self.optim, step, steps if steps > 0 else math.inf)

    def _log_all(self, metrics: Mapping[str, float]) -> None:
        """All ranks have the same values. A run feeds the loggers itself, since it counts steps from its own start."""
        for name, value in metrics.items():
            to_logger = None if self._stage is None else False
            # Lightning would copy a number to the GPU, and wait for that. Only a reduction needs it there.
            logged = torch.tensor(float(value)) if self.trainer.training else float(value)
            self.log(name, logged, name.endswith("_loss"), to_logger, sync_dist=not self.trainer.training)

    def _finish_evaluation(self, prefix: str) -> dict[str, float]:
        total, count, *of_records = ranks.all_reduce(torch.stack(self._eval_sums).sum(0))
        self._eval_sums.clear()
        reshard(self.model)
        metrics = {"loss": (total / count.clamp(min=1)).item()}
        if of_records:
            metrics["perplexity"] = torch.div(*of_records).exp().item()
        self._log_all({f"{prefix}_{name}": value for name, value in metrics.items()})
        return metrics

    def _row_losses(self, batch: Batch) -> Tensor:
        """The summed loss of each row, on this rank's slice of the sequence."""
        if self._context_mesh is None:
            return self.model.token_losses(**cast(dict[str, Any], batch)).double().sum(1)
        rows = ({name: x[row, None] for name, x in batch.items()} for row in range(len(batch["targets"])))
        return torch.stack([self.summed_loss(row)[0] for row in rows]).double()


def _texts_of(model: object, overrides: Sequence[str]) -> list[str]:
    """Return what may name a class among a module's arguments."""
    return [*model_values(overrides), *([repr(dict(model))] if isinstance(model, Mapping) else [])]

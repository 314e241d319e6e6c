"""Next-token training.

One Lightning batch is one optimizer step, a list of micro-batches. That lets the step weigh every token alike, and
makes every count in the loop independent of how the batch is cut.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from longctx.checkpoints.adapter import Adapter
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import LazyTensor
from longctx.config.stages import Stage
from longctx.data.batches import Batch
from longctx.errors import TrainingError
from longctx.kernels import IGNORE
from longctx.lit_modules.optimization import learning_rate, new_optimizer
from longctx.loading import build
from longctx.models.base import LanguageModel
from longctx.models.lora import factor_names
from longctx.models.registry import derived_seed
from longctx.sharding import ranks
from longctx.sharding.collectives import full_tensor, to_local
from longctx.sharding.context_parallel import local_slice
from longctx.sharding.parallelize import clip_gradients, for_training
from longctx.sharding.strategy import MeshStrategy
from longctx.system.hardware import training_dtype


class LanguageModelModule(LightningModule):
    model: LanguageModel

    def __init__(self, start: Checkpoint, stage: Stage, step: int, *, by_record: bool = False) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.start, self.stage, self.experiment, self.mesh = start, stage, stage.experiment, stage.experiment.mesh
        self.step = step  # the run's finished optimizer steps, those before a resume included
        self.val_metrics: dict[str, float] = {}
        self._by_record = by_record  # whether each row is a record, and so has a perplexity of its own
        self.report: dict[str, Any] = {}  # findings to keep with the checkpoint
        self._validation: list[Tensor] = []

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def configure_model(self) -> None:
        strategy, device = self.trainer.strategy, self.trainer.strategy.root_device
        if isinstance(strategy, MeshStrategy):
            dtype = training_dtype(self.experiment.trainer.precision, device)
            self.model = for_training(self.start, strategy.meshes, device, dtype).train()
        else:
            self.model = build(self.start, device).train()
        if self.start.adapter is None:  # an adapter has frozen its base already
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(self.experiment.task.trains(name))
        for layer in self.model.layers_in_order() if self.experiment.trainer.compile else ():
            layer.compile()

    def checkpoint(self) -> Checkpoint:
        """The model as it stands. Every rank must call this, and read the weights in order."""
        learning = (to_local(parameter.detach()) for parameter in self.model.parameters() if parameter.requires_grad)
        # Zero times a finite weight is zero, and times any other NaN.
        _check_finite(
            "a weight", ranks.all_reduce(torch.stack([(0 * x).sum() for x in learning]).sum()).item(), self.step
        )
        if self.start.adapter is not None:
            return self._with_trained_adapter(self.start.adapter)
        weights = {
            name: LazyTensor(tuple(parameter.shape), parameter.dtype, partial(full_tensor, parameter.detach()))
            for name, parameter in self.model.named_parameters()
        }
        return replace(self.start, weights=weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return new_optimizer(self.model, self.experiment.optim)

    def training_step(self, batch: list[Batch], batch_idx: int) -> dict[str, Any]:
        mesh, optimizer = self.mesh, cast(LightningOptimizer, self.optimizers())
        # Dropout then depends on the step alone, so a resumed run repeats it. Ranks that split a layer drop alike.
        torch.manual_seed(derived_seed(self.experiment.seed, self.step, self.global_rank // mesh.tp_size))
        self.model.training_seed = derived_seed(self.experiment.seed, self.step)
        scored = (self.model.mask_targets(x["targets"], x.get("attention_mask"), x.get("document_ids")) for x in batch)
        own_tokens = torch.stack([(targets != IGNORE).sum() for targets in scored]).sum()
        tokens = int(ranks.all_reduce(own_tokens)) // (mesh.cp_size * mesh.tp_size)
        loss = torch.zeros((), device=self.device)
        for micro_batch in batch:
            with optimizer.toggle_model(sync_grad=micro_batch is batch[-1]):
                share = self._loss(micro_batch)[0] / max(tokens, 1)
                self.manual_backward(share * (mesh.dp_size * mesh.cp_size))  # DDP and FSDP average, and we need the sum
            loss += share.detach()

        if scaler := self.scaler:
            scaler.unscale_(optimizer.optimizer)
        norm = clip_gradients(self.model.parameters(), self.experiment.optim.clip_norm)
        metrics = {"train_loss": ranks.all_reduce(loss).item() / mesh.tp_size, "grad_norm": norm}
        if scaler:
            metrics["loss_scale"] = scaler.get_scale()
            if not math.isfinite(norm) and scaler.get_scale() > 1:  # the scaler skips the step, and halves the scale
                del metrics["grad_norm"]
        for name, value in metrics.items():
            _check_finite(name, value, self.step + 1)

        rate = learning_rate(self.experiment.optim, self.step - self.stage.steps.start, len(self.stage.steps))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        self.step += 1
        return metrics | {"lr": rate, "tokens": tokens}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if self._by_record:
            losses, counts = self._row_losses(batch), (batch["targets"] != IGNORE).sum(1).double()
            slices = self.mesh.cp_size  # each has counted whole rows
            sums = [losses, counts / slices, losses / counts.clamp(min=1), counts.sign() / slices]
        else:
            sums = list(self._loss(batch))
        self._validation.append(torch.stack([part.double().sum() for part in sums]))

    def on_validation_epoch_end(self) -> None:
        total, count, *of_records = ranks.all_reduce(torch.stack(self._validation).sum(0))
        self.val_metrics = {"loss": (total / count.clamp(min=1)).item()}
        _check_finite("val_loss", self.val_metrics["loss"], self.step)
        if of_records:
            self.val_metrics["perplexity"] = torch.div(*of_records).exp().item()
        self._validation.clear()

    def _with_trained_adapter(self, adapter: Adapter) -> Checkpoint:
        """What has been trained is small, so it is gathered at once."""
        trained = {
            name: LazyTensor.of(full_tensor(parameter.detach()).cpu())
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        factors = {}
        for module, each in adapter.factors.items():
            a, b = map(trained.pop, factor_names(module))
            factors[module] = each._replace(a=a, b=b)
        return replace(self.start, weights=self.start.weights | trained, adapter=replace(adapter, factors=factors))

    def _row_losses(self, batch: Batch) -> Tensor:
        """Of this rank's slice."""
        if self.mesh.cp_size == 1:
            return self.model.token_losses(**cast(dict[str, Any], batch)).double().sum(1)
        rows = ({name: x[row, None] for name, x in batch.items()} for row in range(len(batch["targets"])))
        return torch.stack([self._loss(row)[0] for row in rows]).double()

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.mesh.cp_size == 1:
            return self.model.loss(**cast(dict[str, Any], batch))
        return self.model.loss(**local_slice(self.model, batch, cast(MeshStrategy, self.trainer.strategy).context_mesh))


def _check_finite(name: str, value: float, step: int) -> None:
    """`value` is the same on all ranks."""
    if not math.isfinite(value):
        advice = (
            "With a lower optim.lr or more optim.warmup_steps, start again, or from one that still gave a finite loss: "
            "checkpoint=RUN/checkpoints/step-N."
        )
        ranks.stop_all(TrainingError(f"{name} is {value} at step {step}. The earlier checkpoints are kept. {advice}"))

"""Next-token training.

One Lightning batch is one optimizer step, a list of micro-batches. That lets the step weigh every token alike, and
makes every count in the loop independent of how the batch is cut.
"""

import math
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from longctx.config.schema import Experiment
from longctx.data.batches import Batch
from longctx.errors import TrainingError
from longctx.kernels import IGNORE
from longctx.lit_modules.optimization import learning_rate, new_optimizer
from longctx.models.base import LanguageModel
from longctx.models.registry import derived_seed


class LanguageModelModule(LightningModule):
    def __init__(self, model: LanguageModel, experiment: Experiment, step: int = 0) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.experiment = model.train(), experiment
        self.step = step  # finished optimizer steps, those before a resume included
        self.val_loss: float | None = None
        self._validation: list[Tensor] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return new_optimizer(self.model, self.experiment.optim)

    def training_step(self, batch: list[Batch], batch_idx: int) -> dict[str, Any]:
        # Dropout then depends on the step alone, so a resumed run repeats it.
        torch.manual_seed(derived_seed(self.experiment.seed, self.step, self.global_rank))
        tokens = sum(int((micro_batch["targets"] != IGNORE).sum()) for micro_batch in batch)
        loss = torch.zeros((), device=self.device)
        for micro_batch in batch:
            share = self.model.loss(**micro_batch)[0] / max(tokens, 1)
            self.manual_backward(share)
            loss += share.detach()

        metrics = {"train_loss": loss.item(), "grad_norm": self._clip_gradients()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise TrainingError(
                    f"{name} is {value} at step {self.step + 1}. That step was not applied, and no checkpoint was "
                    "touched. Start again with a lower optim.lr or more optim.warmup_steps."
                )
        rate = learning_rate(self.experiment.optim, self.step, self.experiment.trainer.max_steps)
        optimizer = cast(LightningOptimizer, self.optimizers())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        self.step += 1
        return metrics | {"lr": rate, "tokens": tokens}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._validation.append(torch.stack([part.double() for part in self.model.loss(**batch)]))

    def on_validation_epoch_end(self) -> None:
        total, count = torch.stack(self._validation).sum(0).tolist()
        self.val_loss = total / max(count, 1)
        self._validation.clear()

    def _clip_gradients(self) -> float:
        """Return the global norm before clipping."""
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
        if (limit := self.experiment.optim.clip_norm) and norm > limit:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), limit, norm)
        return norm.item()

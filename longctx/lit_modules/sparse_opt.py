"""Training all routers at once, on the frozen model's activity as it happens. Nothing is recorded."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import RouterTraining
from longctx.data.batches import Batch, with_targets
from longctx.errors import ConfigError
from longctx.kernels import IGNORE
from longctx.lit_modules.building import ModelArgument, is_preset
from longctx.lit_modules.data import TextDataModule
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.loading.snapshot import is_sharded
from longctx.models.config import ModelConfig
from longctx.models.sparse.activity import Activity, observe, routed_layers
from longctx.models.sparse.calibration import RouterStats
from longctx.models.sparse.config import check_routable, sparse_of
from longctx.models.sparse.objectives import head_loss, neuron_loss
from longctx.models.sparse.routers import HeadRouter
from longctx.sharding import ranks
from longctx.tasks.routers import is_learned_by_routers, with_new_routers


class SparseOPTModule(LanguageModelModule):
    """Trains the routers of a frozen OPT or GPT-2, by default with `optim=routers`.

    A model without routers gets new ones. A preset has nothing to route yet, so it trains as the dense model: give
    the result to a second module. When a fit ends, each layer's k is calibrated on the validation data. See
    `LanguageModelModule` for the arguments.
    """

    recipe = "routers"

    def __init__(self, model: ModelArgument, overrides: Sequence[str] = (), **options: Any) -> None:
        super().__init__(model, overrides, **options)
        self._is_new = is_preset(model) or isinstance(model, Mapping)
        self._calibrated_at: int | None = None
        self._head_sums: dict[HeadRouter, Tensor] = {}  # of this step's outputs and norms, [H, d + 1]

    @staticmethod
    def is_for(config: ModelConfig) -> bool:
        return config.decodes_sparsely

    def with_method(self, start: Checkpoint) -> Checkpoint:
        check_routable(start.config)
        return start if self._is_new else with_new_routers(start, self.seed)

    def trains(self, parameter: str) -> bool:
        return is_learned_by_routers(parameter) or not self.is_for(self.model.config)

    def configure_model(self) -> None:
        super().configure_model()
        if self.is_for(self.model.config):
            if is_sharded(self.model):
                raise ConfigError("Routers train on a frozen model that is whole. Use one device, or DDP.")
            self.model.eval()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().on_before_optimizer_step(optimizer)
        # A running mean over the steps. The weights are then all the state that a resumed run needs.
        share = 1 / (self.step + 1 - self._schedule_start)
        for router, sums in self._head_sums.items():
            means = ranks.all_reduce(sums) / max(self.step_metrics["tokens"], 1)
            router.mean_output.lerp_(means[:, :-1], share)
            router.mean_norm.lerp_(means[:, -1], share)
        self._head_sums.clear()

    def update_config(self) -> None:
        """Calibrate k to the routers as they stand, so that every checkpoint decodes."""
        sparse, layers = sparse_of(self.model.config), routed_layers(self.model)
        if sparse is None or not layers or self._calibrated_at == self.step:
            return
        data = getattr(self.trainer, "datamodule", None)
        held_out = data.val_dataloader() if isinstance(data, TextDataModule) else self.trainer.val_dataloaders
        if not held_out:
            warnings.warn("Without validation data, k is not calibrated. Set model.sparse.mlp_density.", stacklevel=1)
            return
        settings = RouterTraining() if self._stage is None else self._stage.experiment.task.routers
        layer_stats = [RouterStats(layer, settings.batch_sizes) for layer in layers]
        for batch in map(with_targets, held_out):
            for stats, activity in zip(layer_stats, self._observe(batch), strict=True):
                stats.add(activity)
        for stats in layer_stats:
            stats.pool(ranks.all_reduce)

        sizes = sorted({1, *settings.batch_sizes}) if layers[0].mlp_router else []
        topk = {size: [stats.min_k(size, settings.target_recall) for stats in layer_stats] for size in sizes}
        by_layer = [stats.report(index, topk[1][index] if topk else None) for index, stats in enumerate(layer_stats)]
        self.report = {
            "layers": [asdict(report) for report in by_layer],
            "batches": [_over_layers(layer_stats, size, counts) for size, counts in topk.items()] or None,
        }
        sparse, self._calibrated_at = sparse.replace(mlp_topk=topk), self.step
        self.model.config = self.model.config.replace(sparse=sparse)
        for layer in layers:
            if layer.mlp_router:
                layer.mlp_router.config = sparse

    def summed_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.is_for(self.model.config):
            return super().summed_loss(batch)
        losses, count, activities = [], (batch["targets"] != IGNORE).sum(), self._observe(batch)
        for layer, activity in zip(routed_layers(self.model), activities, strict=True):
            if neurons := layer.mlp_router:
                losses.append(neuron_loss(neurons.scores(activity.inputs), activity.firing))
            if heads := layer.mha_router:
                losses.append(head_loss(heads, activity))
                if heads.config.has_head_means and self.trainer.training:
                    sums = torch.cat([activity.heads.float(), activity.norms[..., None]], -1).sum(0)
                    self._head_sums[heads] = sums + self._head_sums.get(heads, 0)
        mean = torch.stack(losses).mean()
        return (mean if len(activities[0].inputs) else mean.nan_to_num(0)) * count, count

    def _observe(self, batch: Batch) -> list[Activity]:
        batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
        ids, scored = batch["input_ids"], batch["targets"] != IGNORE
        return observe(self.model, ids, scored, batch.get("attention_mask"), batch.get("document_ids"))


def _over_layers(layer_stats: list[RouterStats], batch: int, counts: list[int]) -> dict[str, float]:
    densities, recalls = zip(*(stats.at(batch, k) for stats, k in zip(layer_stats, counts, strict=True)), strict=True)
    return {"batch_size": batch, "density": fmean(densities), "recall": fmean(recalls)}

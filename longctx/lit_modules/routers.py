"""Training all routers at once, on the frozen model's activity as it happens. Nothing is recorded."""

from collections.abc import Iterable
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.stages import Stage
from longctx.data.batches import Batch
from longctx.kernels import IGNORE
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.models.sparse.activity import Activity, observe, routed_layers
from longctx.models.sparse.calibration import RouterStats
from longctx.models.sparse.config import sparse_of
from longctx.models.sparse.objectives import head_loss, neuron_loss
from longctx.models.sparse.routers import HeadRouter
from longctx.sharding import ranks


class RoutersModule(LanguageModelModule):
    def __init__(self, start: Checkpoint, stage: Stage, step: int, held_out: Iterable[Batch]) -> None:
        super().__init__(start, stage, step)
        self._held_out = held_out
        self._head_sums: dict[HeadRouter, Tensor] = {}  # of this step's outputs and norms, [H, d + 1]

    def configure_model(self) -> None:
        super().configure_model()
        self.model.eval()

    def training_step(self, batch: list[Batch], batch_idx: int) -> dict[str, Any]:
        self._head_sums.clear()
        metrics = super().training_step(batch, batch_idx)
        # A running mean over the steps. The weights are then all the state that a resumed run needs.
        share = 1 / (self.step - self.stage.steps.start)
        for router, sums in self._head_sums.items():
            means = ranks.all_reduce(sums) / max(metrics["tokens"], 1)
            router.mean_output.lerp_(means[:, :-1], share)
            router.mean_norm.lerp_(means[:, -1], share)
        return metrics

    def checkpoint(self) -> Checkpoint:
        """With k calibrated to the routers as they stand, so that every checkpoint decodes."""
        settings, layers = self.experiment.task.routers, routed_layers(self.model)
        layer_stats = [RouterStats(layer, settings.batch_sizes) for layer in layers]
        for batch in self._held_out:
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
        trained = super().checkpoint()
        sparse = sparse_of(trained.config)
        assert sparse is not None
        return trained.with_config(trained.config.replace(sparse=sparse.replace(mlp_topk=topk)))

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        losses, count = [], (batch["targets"] != IGNORE).sum()
        for layer, activity in zip(routed_layers(self.model), self._observe(batch), strict=True):
            if neurons := layer.mlp_router:
                losses.append(neuron_loss(neurons.scores(activity.inputs), activity.firing))
            if heads := layer.mha_router:
                losses.append(head_loss(heads, activity))
                if heads.config.has_head_means:
                    sums = torch.cat([activity.heads.float(), activity.norms[..., None]], -1).sum(0)
                    self._head_sums[heads] = sums + self._head_sums.get(heads, 0)
        mean = torch.stack(losses).mean()
        return (mean if count else mean.nan_to_num(0)) * count, count

    def _observe(self, batch: Batch) -> list[Activity]:
        batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
        return observe(
            self.model,
            batch["input_ids"],
            batch["targets"] != IGNORE,
            batch.get("attention_mask"),
            batch.get("document_ids"),
        )


def _over_layers(layer_stats: list[RouterStats], batch: int, counts: list[int]) -> dict[str, float]:
    densities, recalls = zip(*(stats.at(batch, k) for stats, k in zip(layer_stats, counts, strict=True)), strict=True)
    return {"batch_size": batch, "density": fmean(densities), "recall": fmean(recalls)}

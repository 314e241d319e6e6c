"""How well routers choose, and how many neurons they need for a given recall."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from longctx.models.sparse.activity import Activity, Routed
from longctx.models.sparse.config import DENSE_ABOVE
from longctx.models.sparse.objectives import head_importance, precision_recall_f1, top_heads
from longctx.models.sparse.routers import batch_scores


def recall_by_rank(scores: Tensor, firing: Tensor) -> Tensor:
    """For batches [G, B, F]: the recall that the best-scored neuron adds, then the second and so on, summed over G."""
    return _shares(firing.any(1)).gather(1, batch_scores(scores.float()).argsort(descending=True)).sum(0)


def _shares(firing: Tensor) -> Tensor:
    return firing / firing.sum(-1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class LayerReport:
    """How well one layer's routers choose. Neurons are counted for a batch of one."""

    layer: int
    firing_share: float | None = None
    k: int | None = None
    density: float | None = None
    recall: float | None = None
    fixed_density: float | None = None  # that the best fixed set of neurons needs for this recall
    f1: float | None = None
    head_density: float | None = None
    head_recall: float | None = None


class RouterStats:
    """One layer's running sums. They take the same memory for any amount of text."""

    def __init__(self, layer: Routed, batch_sizes: Sequence[int] = (1,)) -> None:
        self._layer, self._batch_sizes = layer, sorted({1, *batch_sizes})
        self._sums: dict[str | int, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def add(self, activity: Activity) -> None:
        heads, neurons, firing = self._layer.mha_router, self._layer.mlp_router, activity.firing
        terms: dict[str | int, Tensor] = {"tokens": torch.tensor(len(firing), device=firing.device)}
        if heads is not None:
            chosen, best = heads(activity.inputs[None]), top_heads(head_importance(heads, activity), heads.density)
            terms["heads"] = terms["tokens"] if chosen is None else best.gather(1, chosen[0]).sum() / chosen.shape[-1]
        if neurons is not None:
            scores, order = neurons.scores(activity.inputs), torch.randperm(len(firing), generator=self._generator)
            terms["counts"] = torch.stack([(firing & (scores >= 0)).sum(), (scores >= 0).sum(), firing.sum()])
            terms["fixed"] = _shares(firing).sum(0)
            for size in self._batch_sizes:
                batches = order[: len(order) - len(order) % size].view(len(order) // size, size)
                terms[size] = recall_by_rank(scores[batches], firing[batches])
        self._sums = {name: term.double() + self._sums.get(name, 0) for name, term in terms.items()}

    def pool(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Take in the sums of the other ranks."""
        self._sums = {name: all_reduce(value) for name, value in self._sums.items()}

    def min_k(self, batch: int, recall: float) -> int:
        return _least_count(self._sums[batch], recall)

    def at(self, batch: int, k: int) -> tuple[float, float]:
        """The density and the mean recall that `k` gives."""
        gains = self._sums[batch]
        if k > DENSE_ABOVE * len(gains):
            return 1.0, 1.0
        return k / len(gains), float((gains[:k].sum() / gains.sum()).nan_to_num(1))

    def fixed_density(self, recall: float) -> float:
        gains = self._sums["fixed"].sort(descending=True).values
        return _least_count(gains, recall) / len(gains)

    def report(self, index: int, k: int | None) -> LayerReport:
        sums, heads = self._sums, self._layer.mha_router
        found: dict[str, float] = {}
        if heads is not None:
            found |= {"head_density": heads.density, "head_recall": float(sums["heads"] / sums["tokens"])}
        if k is not None:
            density, recall = self.at(1, k)
            found |= {
                "firing_share": float(sums["counts"][2] / sums["tokens"]) / len(sums["fixed"]),
                "density": density,
                "recall": recall,
                "fixed_density": self.fixed_density(recall),
                "f1": float(precision_recall_f1(*sums["counts"])[2]),
            }
        return LayerReport(index, k=k, **found)


def _least_count(gains: Tensor, recall: float) -> int:
    """The fewest neurons that reach `recall`, or all of them if nothing was observed."""
    reached = gains.cumsum(0)
    return int((reached < recall * reached[-1]).sum()) + 1 if reached[-1] else len(gains)

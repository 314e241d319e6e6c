"""The two routers. Both read the attention's input, and return indices of this rank's heads or neurons, or -1."""

import torch
from torch import Tensor, nn

from longctx.errors import ConfigError
from longctx.kernels import Backend
from longctx.models.layers import Linear
from longctx.models.sparse.config import DENSE_ABOVE, SparseConfig, min_density, share_of
from longctx.models.splits import TensorParallelGroup


def batch_scores(z: Tensor) -> Tensor:
    """One score for each neuron from z [..., B, F]: the sum of relu(z). Where that is 0, the largest z breaks ties."""
    best = z.amax(-2)
    return best if z.shape[-2] == 1 else torch.where(best > 0, z.relu().sum(-2), best)


class _Router(nn.Module):
    def __init__(self, config: SparseConfig, layer: int, units: int) -> None:
        super().__init__()
        self.config, self.layer, self.units = config, layer, units
        self.tp_group = TensorParallelGroup()

    @property
    def n_selections(self) -> int:
        """How many separate choices the ranks make."""
        return self.tp_group.size if self.config.selection == "per_rank" else 1

    @property
    def own(self) -> slice:
        size = self.units // self.tp_group.size
        return slice(self.tp_group.rank * size, (self.tp_group.rank + 1) * size)

    def _best(self, scores: Tensor, count: int) -> Tensor:
        if self.n_selections == self.tp_group.size:
            return scores.topk(count, sorted=False).indices
        best, own = self.tp_group.all_gather(scores).topk(count, sorted=False).indices, self.own
        return torch.where((best >= own.start) & (best < own.stop), best - own.start, -1)


class HeadRouter(_Router):
    def __init__(self, config: SparseConfig, layer: int, dim: int, heads: int, backend: Backend) -> None:
        super().__init__(config, layer, heads)
        self.linear1 = Linear(dim, heads, backend, bias=True)
        if config.has_head_means:  # measured, not learned
            self.mean_output = nn.Parameter(torch.empty(heads, dim // heads))
            self.mean_norm = nn.Parameter(torch.empty(heads))

    @property
    def density(self) -> float:
        return self.config.head_density(self.layer)

    def forward(self, u: Tensor) -> Tensor | None:
        """From [B, T, D] to each token's heads, [B, T, K]. None is all of them."""
        if self.density == 1:
            return None
        candidates = self.units // self.n_selections
        if not (count := share_of(candidates, self.density)):
            raise ConfigError(
                f"model.sparse.attn_topk={self.density:g} selects no head of a rank's {candidates} in layer "
                f"{self.layer}. Set it to at least {min_density(candidates)}, or use model.sparse.selection=global."
            )
        fixed = self.config.attn_rule == "fixed"
        return self._best(self.mean_norm[self.own].expand(*u.shape[:2], -1) if fixed else self.linear1(u), count)

    def fill(self, outputs: Tensor, kept: Tensor) -> Tensor:
        """Replace the outputs [B, T, H, d] of the heads that are not `kept` [B, T, H]."""
        mean = self.mean_output[self.own].to(outputs.dtype) if self.config.fills_with_mean else 0
        return outputs.where(kept[..., None], mean)


class NeuronRouter(_Router):
    def __init__(self, config: SparseConfig, layer: int, dim: int, neurons: int, backend: Backend) -> None:
        super().__init__(config, layer, neurons)
        self.fc1 = Linear(dim, config.rank(dim), backend)
        self.fc2 = Linear(config.rank(dim), neurons, backend)

    def scores(self, u: Tensor) -> Tensor:
        return self.fc2(self.fc1(u))

    def count(self, batch: int) -> int | None:
        """The k of each choice. None where the layer runs dense."""
        count = max(self.config.neuron_count(self.layer, self.units, batch) // self.n_selections, 1)
        return None if count > DENSE_ABOVE * self.units / self.n_selections else count

    def forward(self, u: Tensor) -> Tensor | None:
        """From batches [..., B, D] to the neurons of each, [..., K]. None is all of them."""
        if self.config.mlp_rule == "threshold":
            return self._above_threshold(self.scores(u).amax(-2))
        count = self.count(u.shape[-2])
        return None if count is None else self._best(batch_scores(self.scores(u)), count)

    def _above_threshold(self, scores: Tensor) -> Tensor:
        kept = scores > self.config.mlp_act_th
        count = kept.sum(-1, keepdim=True)
        count = self.tp_group.all_reduce(count) if self.n_selections == 1 else count
        crowded = count > DENSE_ABOVE * self.units / self.n_selections
        return torch.where(kept | crowded, torch.arange(kept.shape[-1], device=kept.device), -1)

"""The layers that the families share. Each computes in the dtype of its input, whatever its weights are stored in."""

import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.models.cache import KVCache
from longctx.models.layout import Layout
from longctx.models.rope import Rotation


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, backend: Backend, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, self.backend)


class LMHead(Linear):
    """The output projection. Its losses take hidden states [N, D] and targets [N], and never hold all logits."""

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.cross_entropy_sum(hidden, self.weight, targets, self.backend)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.token_cross_entropy(hidden, self.weight, targets, self.backend)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """`initial_weight` does this. Drawing normals on the meta device would import PyTorch's whole compiler."""


class RMSNorm(nn.RMSNorm):
    eps: float

    def __init__(self, dim: int, eps: float, backend: Backend) -> None:
        super().__init__(dim, eps)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps, self.backend)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[B, T, H * D] to [B, T, H, D]. The head count comes from the tensor, so a shard of the heads works too."""
    return x.view(*x.shape[:-1], -1, head_dim)


class SelfAttention(nn.Module):
    """Causal self-attention up to its output projection, which each family adds under its own name."""

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        backend: Backend,
        *,
        bias: bool = False,
        window: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_dim, self.window, self.dropout, self.backend = head_dim, window, dropout, backend
        self.q_proj = Linear(dim, heads * head_dim, backend, bias)
        self.k_proj = Linear(dim, kv_heads * head_dim, backend, bias)
        self.v_proj = Linear(dim, kv_heads * head_dim, backend, bias)

    def project(
        self, x: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor, list[kernels.Row] | None]:
        """The queries, all keys and values with the cached ones, and where each row's are."""
        q, k, v = (split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        if rotation is not None:
            q, k = rotation(q), rotation(k)
        starts = None
        if cache is not None:
            k, v, starts = cache.append(k, v, layout.counts)
        return q, k, v, layout.rows(starts)

    def attend(self, x: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | None) -> Tensor:
        inputs, dropout = self.project(x, layout, rotation, cache), self.dropout if self.training else 0.0
        return kernels.attention(*inputs, window=self.window, dropout=dropout, backend=self.backend).flatten(2)

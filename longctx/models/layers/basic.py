"""Projections, embeddings and norms. Each computes in the dtype of its input, whatever its weights are stored in."""

import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import FusedLinear, FusedNorm
from longctx.kernels.dtypes import accumulator_dtype


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, backend: Backend, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend

    def reset_parameters(self) -> None:
        """Do nothing, as `initial_weight` draws the weights. On the meta device, this is most of a build's time."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, self.backend)

    def fused_form(self) -> FusedLinear:
        return FusedLinear(self.weight, self.bias)


class LMHead(Linear):
    """The output projection. Its losses take hidden states [N, D] and targets [N], and never hold all logits."""

    softcap: float | None = None  # the kernels for the losses know nothing of this; see `head_losses`

    def forward(self, x: Tensor) -> Tensor:
        return softcapped(super().forward(x), self.softcap)

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.cross_entropy_sum(hidden, self.weight, targets, self.backend)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return kernels.token_cross_entropy(hidden, self.weight, targets, self.backend)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Do nothing, as `Linear` does. Drawing normals on the meta device would import PyTorch's whole compiler."""

    def fused_form(self) -> Tensor:
        return self.weight


class RMSNorm(nn.RMSNorm):
    """Multiplies by `offset + weight`. Gemma's offset is 1."""

    eps: float

    def __init__(self, dim: int, eps: float, backend: Backend, offset: float = 0.0) -> None:
        super().__init__(dim, eps)
        self.backend, self.offset = backend, offset

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight)

    def fused_form(self) -> FusedNorm:
        return FusedNorm(self.weight, self.offset, self.eps)

    def normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        if not self.offset:
            return kernels.rms_norm(x, weight, self.eps, self.backend)
        wide = accumulator_dtype(x)  # in bf16, the sum would lose a small weight
        return kernels.rms_norm(x.to(wide), weight.to(wide) + self.offset, self.eps, self.backend).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def softcapped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh_() * cap


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[B, T, H * D] to [B, T, H, D]. The head count comes from the tensor, so a shard of the heads works too."""
    return x.view(*x.shape[:-1], -1, head_dim)

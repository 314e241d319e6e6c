"""One layer of GPT-2 or OPT, with OPT's names."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.models.attention import SelfAttention
from longctx.models.cache import KVCache
from longctx.models.gpt.config import GptConfig
from longctx.models.layers import LayerNorm, Linear
from longctx.models.layout import Layout

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


class Attention(SelfAttention):
    def __init__(self, config: GptConfig) -> None:
        dim = config.dim
        super().__init__(dim, config.attention_spec, config.backend, bias=True, dropout=config.attention_dropout)
        self.out_proj = Linear(dim, dim, config.backend, bias=True)

    def forward(self, x: Tensor, layout: Layout, cache: KVCache | None) -> Tensor:
        return self.out_proj(self.attend(x, layout, None, cache))


class Layer(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.norm_first, self.dropout = config.norm_first, config.dropout
        self.activation = _ACTIVATIONS[config.nonlinearity]
        self.self_attn_layer_norm = LayerNorm(config.dim, config.eps)
        self.self_attn = Attention(config)
        self.final_layer_norm = LayerNorm(config.dim, config.eps)
        self.fc1 = Linear(config.dim, config.mlp_dim, config.backend, bias=True)
        self.fc2 = Linear(config.mlp_dim, config.dim, config.backend, bias=True)

    def forward(self, x: Tensor, layout: Layout, dtype: torch.dtype, cache: KVCache | None = None) -> Tensor:
        """The branches compute in `dtype`. The residual stream `x` may be wider."""
        x = self._residual(x, self.self_attn_layer_norm, lambda u: self.self_attn(u.to(dtype), layout, cache))
        return self._residual(x, self.final_layer_norm, lambda u: self.fc2(self.activation(self.fc1(u.to(dtype)))))

    def _residual(self, x: Tensor, norm: LayerNorm, branch: Callable[[Tensor], Tensor]) -> Tensor:
        x = x + F.dropout(branch(norm(x) if self.norm_first else x), self.dropout, self.training)
        return x if self.norm_first else norm(x)

"""One layer of GPT-2 or OPT, with OPT's names."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from longctx.models.gpt.config import GptConfig
from longctx.models.layers import Attention, Branch, DecoderLayer, LayerNorm, Linear, PartCosts
from longctx.models.splits import Splits, mlp_splits

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}
_NORMS_AND_PARTS = ("self_attn_layer_norm", "self_attn"), ("final_layer_norm", "mlp")


class GptLayer(DecoderLayer):
    """The checkpoints have the MLP's projections directly in the layer, so the feed-forward is a method."""

    self_attn: Attention
    fc1: Linear
    fc2: Linear

    def __init__(self, config: GptConfig) -> None:
        dim, backend, dropout = config.dim, config.backend, config.attention_dropout
        modules = {
            "self_attn_layer_norm": LayerNorm(dim, config.eps),
            "self_attn": Attention(dim, config.attention_spec, backend, bias=True, out_bias=True, dropout=dropout),
            "final_layer_norm": LayerNorm(dim, config.eps),
            "fc1": Linear(dim, config.mlp_dim, backend, bias=True),
            "fc2": Linear(config.mlp_dim, dim, backend, bias=True),
        }
        mixer, feed_forward = (
            Branch(norm, part) if config.norm_first else Branch(None, part, norm_sum=norm)
            for norm, part in _NORMS_AND_PARTS
        )
        super().__init__(dim, modules, mixer, feed_forward, dropout=config.dropout)
        self.hidden_dim, self.activation = config.mlp_dim, _ACTIVATIONS[config.nonlinearity]

    def mlp(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))

    def splits(self) -> Splits:
        return mlp_splits(self.hidden_dim, into=("fc1",), out="fc2")

    def costs(self, context: int) -> PartCosts:
        # The MLP after its activation and, unless that is ReLU, before it.
        return PartCosts(super().costs(context).activations + (1 + (self.activation is not F.relu)) * self.hidden_dim)

"""Gemma's per-layer embeddings: each layer gets a small input of its own, on a third residual branch."""

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import Activation, FusedLayerInput
from longctx.layout import Layout
from longctx.models.layers.basic import Embedding, Linear, RMSNorm, split_heads
from longctx.models.layers.part import Part, PartCosts
from longctx.runtime.fusion import fused_form


class PerLayerEmbedding(nn.Module):
    def __init__(self, vocab: int, dim: int, n_layers: int, width: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.width = width
        self.embed_tokens = Embedding(vocab, n_layers * width)
        self.projection = Linear(dim, n_layers * width, backend)
        self.norm = RMSNorm(width, eps, backend)

    def forward(self, ids: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's input [B, T, width], from the tokens and from their ordinary embeddings `x`."""
        looked_up = self.embed_tokens(ids).to(x.dtype) * torch.tensor(self.width**0.5, dtype=x.dtype)
        projected = self.norm(split_heads(self.projection(x) * x.shape[-1] ** -0.5, self.width))
        return ((projected + split_heads(looked_up, self.width)) * 2**-0.5).unbind(2)


class LayerInput(Part):
    """A gated MLP that has the input of its `layer` in place of the up projection."""

    def __init__(self, dim: int, width: int, layer: int, backend: Backend, activation: Activation) -> None:
        super().__init__()
        self.width, self.layer, self.backend, self.activation = width, layer, backend, activation
        self.gate_proj, self.down_proj = Linear(dim, width, backend), Linear(width, dim, backend)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        gate = self.gate_proj(x)
        own = layout.layer_inputs[self.layer].to(gate.dtype)
        return self.down_proj(kernels.gated_activation(gate, own, self.activation, self.backend))

    def fused_form(self) -> FusedLayerInput:
        return FusedLayerInput(fused_form(self.gate_proj), fused_form(self.down_proj), self.activation, self.layer)

    def costs(self, context: int) -> PartCosts:
        return PartCosts(6 * self.width)

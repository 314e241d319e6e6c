"""What the dense model does with a text: the facts that routers learn from and are judged by."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longctx.kernels.transfer import to_device, to_host
from longctx.layout import Layout
from longctx.models.base import LanguageModel
from longctx.models.layers import Linear
from longctx.models.sparse.routers import HeadRouter, NeuronRouter


class Activity(NamedTuple):
    """One layer at N tokens."""

    inputs: Tensor  # [N, D], as the routers read them
    heads: Tensor  # [N, H, d], each head's output
    out_proj: nn.Module  # which takes those
    firing: Tensor  # [N, F], whether each neuron is above zero

    @property
    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.heads.float(), dim=-1)

    def squared_distances(self, means: Tensor) -> Tensor:
        """How far the layer's output would move if a head gave its mean instead, squared: [N, H]."""
        with torch.autocast(means.device.type, enabled=False):
            blocks = _matrix(self.out_proj, self.heads.flatten(1)).float().unflatten(0, means.shape)
            offsets = (self.heads.float() - means).transpose(0, 1)
            return (offsets @ (blocks @ blocks.mT) * offsets).sum(-1).T.clamp(min=0)


@torch.no_grad()
def _matrix(projection: nn.Module, like: Tensor) -> Tensor:
    """The projection's matrix, [inputs, outputs]. A wrapped or quantized one is applied to the identity."""
    if isinstance(projection, Linear):
        return projection.weight.T
    inputs = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    return projection(inputs) - projection(0 * inputs[:1])


class Routed(ABC):
    """A layer with routers."""

    mha_router: HeadRouter | None
    mlp_router: NeuronRouter | None

    @abstractmethod
    def recording(self, tokens: Tensor, found: list[Activity]) -> AbstractContextManager[None]:
        """In this context, a dense pass appends to `found` the activity at `tokens` [N], indices into B * T."""


def routed_layers(model: LanguageModel) -> list[Routed]:
    return [layer for layer in model.layers_in_order() if isinstance(layer, Routed)]


@torch.no_grad()
def observe(
    model: LanguageModel,
    ids: Tensor,
    tokens: Tensor,
    attention_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
) -> list[Activity]:
    """Each routed layer's activity at `tokens`, booleans [B, T]."""
    found: list[Activity] = []
    chosen, attention_mask, document_ids = to_host(tokens, attention_mask, document_ids)
    assert chosen is not None
    layout = Layout.of(ids, attention_mask, document_ids)
    places = to_device(layout.arrange(chosen).flatten().nonzero()[:, 0], ids.device)
    with ExitStack() as stack:
        for layer in routed_layers(model):
            stack.enter_context(layer.recording(places, found))
        model.hidden_states(layout.arrange(ids), layout, None)
    return found

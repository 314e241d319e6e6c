"""A mixture of experts: a router sends each token to a few of many gated MLPs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.backend import (
    decoding_kernels,
    inference_kernels,
    use_reference,
    widened_for_decoding,
    widened_for_inference,
)
from longctx.kernels.blocks import Activation, FusedExperts, FusedLinear, FusedMoe
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.linear import grouped_linear
from longctx.layout import Layout
from longctx.models.layers.basic import Linear, RMSNorm
from longctx.models.layers.mlp import GatedMlp
from longctx.models.layers.part import Part, PartCosts
from longctx.runtime.fusion import NotFusable, fused_form


@dataclass(frozen=True)
class ExpertsSpec:
    n_experts: int
    per_token: int
    hidden_dim: int  # of each expert
    normalize: bool = True  # whether the weights of a token's experts are made to sum to 1
    activation: Activation = "silu"


class Router(nn.Module):
    """Gives the experts' logits. It is no `nn.Linear`, so that it is neither quantized nor adapted."""

    def __init__(self, dim: int, n_experts: int, backend: Backend) -> None:
        super().__init__()
        self.weight, self.backend = nn.Parameter(torch.empty(n_experts, dim)), backend

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, None, self.backend)

    def fused_form(self) -> FusedLinear:
        return FusedLinear(self.weight, None)


class ExpertLinear(nn.Module):
    """One projection of all experts. Of its input [N, in_features], expert e takes the next counts[e] rows."""

    def __init__(self, spec: ExpertsSpec, in_features: int, out_features: int, backend: Backend) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.n_experts, out_features, in_features))
        self.active_share, self.backend = spec.per_token / spec.n_experts, backend

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        return grouped_linear(x, self.weight, counts, self.backend)

    def fused_form(self) -> Tensor:
        return self.weight


class Experts(nn.Module):
    def __init__(self, dim: int, spec: ExpertsSpec, backend: Backend) -> None:
        super().__init__()
        self.spec, self.backend = spec, backend
        self.gate_up_proj = ExpertLinear(spec, dim, 2 * spec.hidden_dim, backend)
        self.down_proj = ExpertLinear(spec, spec.hidden_dim, dim, backend)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return, for each token of x [B, T, D], the sum of its `chosen` experts [B, T, K] under `weights`."""
        # For many tokens, PyTorch's product of floats is the faster.
        is_float = isinstance(self.down_proj, ExpertLinear)
        wide = widened_for_decoding(x) if is_float else widened_for_inference(x)
        kernels_for = decoding_kernels if is_float else inference_kernels
        if not use_reference(self.backend, x) and (cpu := kernels_for(wide)):
            with suppress(NotFusable):
                if (out := cpu.experts(wide, chosen, weights, self.fused_form())) is not None:
                    return out.to(x.dtype)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.spec.n_experts).tolist()
        gate, up = self.gate_up_proj(x.flatten(0, 1)[order // chosen.shape[-1]], counts).chunk(2, -1)
        out = self.down_proj(kernels.gated_activation(gate, up, self.spec.activation, self.backend), counts)
        return (out[order.argsort()].unflatten(0, chosen.shape) * weights[..., None].to(out.dtype)).sum(-2)

    def fused_form(self) -> FusedExperts:
        gate_up, down = fused_form(self.gate_up_proj), fused_form(self.down_proj)
        return FusedExperts(gate_up, down, self.spec.activation)


class MixtureOfExperts(Part):
    """A `shared_expert` sees every token. With `gate_shared`, its output is scaled by a sigmoid of the token."""

    def __init__(
        self,
        dim: int,
        spec: ExpertsSpec,
        backend: Backend,
        shared_expert: GatedMlp | None,
        *,
        gate_shared: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.spec = dim, spec
        self.router, self.experts = Router(dim, spec.n_experts, backend), Experts(dim, spec, backend)
        self.shared_expert = shared_expert
        self.shared_expert_gate = Linear(dim, 1, backend) if gate_shared else None

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        out = self.experts(x, *self.route(x, layout))
        if self.shared_expert is None:
            return out
        shared = self.shared_expert(x)
        return out + (shared if self.shared_expert_gate is None else shared * self.shared_expert_gate(x).sigmoid())

    def route(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return each token's experts [B, T, K], and their weights."""
        logits = self.router(x)
        probabilities = logits.softmax(-1, dtype=accumulator_dtype(logits))
        weights, chosen = probabilities.topk(self.spec.per_token)
        if layout.routing is not None:
            layout.routing.add(self, probabilities, chosen, layout.real)
        return chosen, weights / weights.sum(-1, keepdim=True) if self.spec.normalize else weights

    def fused_form(self) -> FusedMoe:
        shared, gate = (None if x is None else fused_form(x) for x in (self.shared_expert, self.shared_expert_gate))
        router, experts = fused_form(self.router), fused_form(self.experts)
        return FusedMoe(router, self.spec.per_token, self.spec.normalize, experts, shared, gate)

    def costs(self, context: int) -> PartCosts:
        # Each chosen expert keeps its input, its output, and what a gated MLP keeps.
        return PartCosts(self.spec.per_token * (2 * self.dim + 3 * self.spec.hidden_dim) + self.spec.n_experts)


class NormedMixtureOfExperts(MixtureOfExperts):
    """Gemma 4's takes the residual stream. The router, the experts and the shared one have norms of their own."""

    shared_expert: GatedMlp

    def __init__(self, dim: int, spec: ExpertsSpec, backend: Backend, shared_expert: GatedMlp, eps: float) -> None:
        super().__init__(dim, spec, backend, shared_expert)
        self.router_norm, self.pre_experts_norm, self.post_experts_norm, self.pre_shared_norm, self.post_shared_norm = (
            RMSNorm(dim, eps, backend) for _ in range(5)
        )
        self.per_expert_scale = nn.Parameter(torch.empty(spec.n_experts))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        chosen, weights = self.route(self.router_norm(x) * self.dim**-0.5, layout)
        out = self.experts(self.pre_experts_norm(x), chosen, weights * self.per_expert_scale[chosen])
        return self.post_experts_norm(out) + self.post_shared_norm(self.shared_expert(self.pre_shared_norm(x)))

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        return torch.ones(shape) if name == "per_expert_scale" else None

    def costs(self, context: int) -> PartCosts:
        return PartCosts(super().costs(context).activations + 5 * self.dim)

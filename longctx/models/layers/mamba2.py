"""Mamba-2 (Dao and Gu, 2024). Its scan is gated retention, with C as the queries and B as the keys."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import FusedNorm, FusedRecurrence
from longctx.models.layers.basic import split_heads
from longctx.models.layers.recurrent import RecurrenceSpec, RecurrentMixer
from longctx.models.layers.slices import UNSLICED, Slices
from longctx.runtime.fusion import fused_form


class GroupedRMSNorm(nn.Module):
    """Norms each group of features by itself, and has a weight for every feature."""

    def __init__(self, dim: int, groups: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.groups, self.eps, self.backend = groups, eps, backend
        self.weight = nn.Parameter(torch.empty(dim))

    def forward(self, x: Tensor) -> Tensor:
        normed = kernels.rms_norm(x.unflatten(-1, (self.groups, -1)), None, self.eps, self.backend)
        return normed.flatten(-2) * self.weight.to(x.dtype)

    def fused_form(self) -> FusedNorm:
        return FusedNorm(self.weight, 0.0, self.eps)


class Mamba2(RecurrentMixer):
    """`in_proj` gives the output's gate, then x, B and C for the convolution, and then each head's time step."""

    fused_form = RecurrentMixer.fused_form

    def __init__(
        self,
        dim: int,
        spec: RecurrenceSpec,
        backend: Backend,
        eps: float,
        *,
        bias: bool = False,
        conv_bias: bool = True,
        dt_limit: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        sizes = [spec.value_width, spec.channels, spec.n_heads]
        super().__init__(dim, spec, backend, {"in_proj": sum(sizes)}, bias=bias, conv_bias=conv_bias)
        self.sizes, self.dt_limit = sizes, dt_limit
        self.D = nn.Parameter(torch.empty(spec.n_heads))
        self.norm = GroupedRMSNorm(spec.value_width, spec.n_key_heads, eps, backend)

    def mix(
        self,
        projected: Tensor,
        past: Tensor | None,
        state: Tensor | None,
        positions: Tensor | None = None,
        slices: Slices = UNSLICED,
    ) -> tuple[Tensor, Tensor, Tensor]:
        spec, (gate, channels, dt) = self.spec, projected.split(self.sizes, -1)
        channels, past = self.conv1d(channels, slices.preceding(channels, spec.conv_size - 1, past), positions)
        x, *b_and_c = channels.split([spec.value_width, spec.key_width, spec.key_width], -1)
        k, q = (self.for_each_head(split_heads(each, spec.key_dim)) for each in b_and_c)
        x, step = split_heads(x, spec.value_dim), self.time_step(dt).clamp(*self.dt_limit)
        v, log_gate = (x * step[..., None]).to(x.dtype), self.log_gate(step, positions)
        rule = partial(kernels.gated_retention, backend=self.backend)
        out, state = slices.retain(rule, q, k, v, log_gate, state=state)
        out = out.addcmul(x, self.D.to(x.dtype)[:, None]).flatten(2)
        return self.norm(kernels.swiglu(gate, out, self.backend)), past, state

    def fused_recurrence(self) -> FusedRecurrence:
        spec, (weight, bias), norm = self.spec, fused_form(self.conv1d), fused_form(self.norm)
        sizes = spec.n_heads, spec.n_key_heads, spec.key_dim, spec.value_dim
        return FusedRecurrence("mamba2", *sizes, weight, bias, self.A_log, self.dt_bias, norm, self.D, self.dt_limit)

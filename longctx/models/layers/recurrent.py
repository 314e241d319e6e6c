"""What Mamba-2 and Gated DeltaNet share: projections, a short convolution, a recurrence and a gated norm."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.cache import CacheDtype, RecurrentState, StateBatch
from longctx.kernels import Backend
from longctx.kernels.backend import inference_kernels, use_reference, widened_for_inference
from longctx.kernels.blocks import FusedRecurrence, FusedRecurrentMixer
from longctx.kernels.chunked_retention import CHUNK
from longctx.kernels.convolution import causal_convolution
from longctx.kernels.dtypes import accumulator_dtype
from longctx.layout import Layout
from longctx.models.layers.basic import Linear
from longctx.models.layers.part import Part, PartCosts
from longctx.models.layers.rope import Rotations
from longctx.models.layers.slices import UNSLICED, Slices
from longctx.runtime.fusion import NotFusable, fused_form

# The ranges from which Mamba-2's authors draw each head's rate of decay and its step.
_RATES, _STEPS = (1.0, 16.0), (0.001, 0.1)


@dataclass(frozen=True)
class RecurrenceSpec:
    n_heads: int  # each has a state [key_dim, value_dim]
    n_key_heads: int  # neighbouring heads share their queries and keys
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def key_width(self) -> int:
        return self.n_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.n_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


class CausalConv(nn.Module):
    """A depthwise convolution, and then SiLU."""

    def __init__(self, channels: int, size: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None

    def forward(self, x: Tensor, past: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        out, past = causal_convolution(x, self.weight, self.bias, past, positions)
        return F.silu(out), past.to(accumulator_dtype(past), copy=True)  # a view would keep the whole input

    def fused_form(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


class RecurrentMixer(Part, ABC):
    """`inputs` gives the name and the size of each input projection."""

    def __init__(
        self, dim: int, spec: RecurrenceSpec, backend: Backend, inputs: dict[str, int], *, bias: bool, conv_bias: bool
    ) -> None:
        super().__init__()
        self.spec, self.backend, self.input_names = spec, backend, tuple(inputs)
        for name, size in inputs.items():
            self.add_module(name, Linear(dim, size, backend, bias))
        self.conv1d = CausalConv(spec.channels, spec.conv_size, conv_bias)
        self.A_log = nn.Parameter(torch.empty(spec.n_heads))
        self.dt_bias = nn.Parameter(torch.empty(spec.n_heads))
        self.out_proj = Linear(spec.value_width, dim, backend, bias)

    @abstractmethod
    def mix(
        self,
        projected: Tensor,
        past: Tensor | None,
        state: Tensor | None,
        positions: Tensor | None = None,
        slices: Slices = UNSLICED,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the input of `out_proj`, the convolution's next past, and the next state.

        `projected` [B, T, ...] has the input projections side by side. A document starts where `positions` is 0.
        """

    @abstractmethod
    def fused_recurrence(self) -> FusedRecurrence:
        """Describe `mix` to the CPU kernel."""

    def forward(
        self, x: Tensor, layout: Layout, rotations: Rotations, cache: StateBatch | Slices | None = None
    ) -> Tensor:
        parts = [getattr(self, name)(x) for name in self.input_names]
        projected = torch.cat(parts, -1) if parts[1:] else parts[0]
        if cache is None or isinstance(cache, Slices):
            positions = layout.positions if layout.has_documents else None
            return self.out_proj(self.mix(projected, None, None, positions, cache or UNSLICED)[0])
        mixed = self._mix_in_kernel(projected, layout, cache)
        return self.out_proj(cache.scan(self.mix, layout, projected) if mixed is None else mixed)

    def fused_form(self) -> FusedRecurrentMixer:
        inputs = tuple(fused_form(getattr(self, name)) for name in self.input_names)
        return FusedRecurrentMixer(inputs, self.fused_recurrence(), fused_form(self.out_proj))

    def time_step(self, dt: Tensor) -> Tensor:
        return F.softplus(dt.to(wide := accumulator_dtype(dt)) + self.dt_bias.to(wide))

    def log_gate(self, step: Tensor, positions: Tensor | None) -> Tensor:
        log_gate = -self.A_log.to(step.dtype).exp() * step
        return log_gate if positions is None else log_gate.masked_fill(positions[..., None] == 0, -torch.inf)

    def for_each_head(self, x: Tensor) -> Tensor:
        """From queries or keys [B, T, key heads, D] to [B, T, heads, D]."""
        return x[:, :, :, None].expand(-1, -1, -1, self.spec.n_heads // self.spec.n_key_heads, -1).flatten(2, 3)

    def new_cache(self, dtype: CacheDtype) -> RecurrentState:
        spec = self.spec
        return RecurrentState(
            convolution=(spec.conv_size - 1, spec.channels), state=(spec.n_heads, spec.key_dim, spec.value_dim)
        )

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        uniform = partial(torch.empty(shape).uniform_, generator=generator)
        match name:
            case "A_log":
                return uniform(*_RATES).log()
            case "dt_bias":
                return uniform(*map(math.log, _STEPS)).exp().expm1().log()  # softplus undoes the last two
            case "conv1d.weight":
                return uniform(-1, 1) * self.spec.conv_size**-0.5
        return torch.ones(shape) if name in ("D", "norm.weight") else None

    def costs(self, context: int) -> PartCosts:
        spec, keys = self.spec, self.spec.n_heads * self.spec.key_dim
        states = spec.value_width * spec.key_dim
        # The convolution's input and outputs, each head's queries and keys, the gated norm, and a state a chunk.
        activations = 3 * spec.channels + 2 * keys + 6 * spec.value_width + states // CHUNK
        return PartCosts(activations, 4 * states + 2 * CHUNK * (keys + spec.value_width))

    def _mix_in_kernel(self, projected: Tensor, layout: Layout, cache: StateBatch) -> Tensor | None:
        """On a CPU a head's state stays in the first-level cache, so token by token beats chunks."""
        wide = widened_for_inference(projected)
        if not use_reference(self.backend, wide) and (cpu := inference_kernels(wide)):
            with suppress(NotFusable):
                out = cpu.recurrence(wide, self.fused_recurrence(), cache.writable(), layout.counts)
                return None if out is None else out.to(projected.dtype)
        return None

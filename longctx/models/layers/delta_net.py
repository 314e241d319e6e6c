"""Gated DeltaNet (Yang et al., 2025), as Qwen3.5 has it."""

from functools import partial

from torch import Tensor

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import UNIT_LENGTH_EPS, FusedRecurrence
from longctx.kernels.chunked_retention import CHUNK
from longctx.models.layers.basic import RMSNorm, split_heads
from longctx.models.layers.part import PartCosts
from longctx.models.layers.recurrent import RecurrenceSpec, RecurrentMixer
from longctx.models.layers.slices import UNSLICED, Slices
from longctx.runtime.fusion import fused_form


class GatedDeltaNet(RecurrentMixer):
    """The projections give q, k and v for the convolution, the output's gate, and each head's beta and time step."""

    fused_form = RecurrentMixer.fused_form

    def __init__(self, dim: int, spec: RecurrenceSpec, backend: Backend, eps: float) -> None:
        sizes = {"qkv": spec.channels, "z": spec.value_width, "b": spec.n_heads, "a": spec.n_heads}
        inputs = {f"in_proj_{name}": size for name, size in sizes.items()}
        super().__init__(dim, spec, backend, inputs, bias=False, conv_bias=False)
        self.sizes, self.norm = list(sizes.values()), RMSNorm(spec.value_dim, eps, backend)

    def mix(
        self,
        projected: Tensor,
        past: Tensor | None,
        state: Tensor | None,
        positions: Tensor | None = None,
        slices: Slices = UNSLICED,
    ) -> tuple[Tensor, Tensor, Tensor]:
        spec, (channels, gate, beta, dt) = self.spec, projected.split(self.sizes, -1)
        channels, past = self.conv1d(channels, slices.preceding(channels, spec.conv_size - 1, past), positions)
        *q_and_k, v = channels.split([spec.key_width, spec.key_width, spec.value_width], -1)
        q, k = (self.for_each_head(self._of_unit_length(split_heads(each, spec.key_dim))) for each in q_and_k)
        q, v = q * spec.key_dim**-0.5, split_heads(v, spec.value_dim)
        log_gate = self.log_gate(self.time_step(dt), positions)
        rule = partial(kernels.gated_delta_rule, backend=self.backend)
        out, state = slices.scan_affine(rule, q, k, v, log_gate, beta.sigmoid(), state=state)
        return kernels.swiglu(gate, self.norm(out).flatten(2), self.backend), past, state

    def fused_recurrence(self) -> FusedRecurrence:
        spec, (weight, bias) = self.spec, fused_form(self.conv1d)
        sizes = spec.n_heads, spec.n_key_heads, spec.key_dim, spec.value_dim
        return FusedRecurrence("gated_delta", *sizes, weight, bias, self.A_log, self.dt_bias, fused_form(self.norm))

    def costs(self, context: int) -> PartCosts:
        spec, (activations, flops, _) = self.spec, super().costs(context)
        # Solving a chunk's triangular system keeps about this many copies of the heads, and of the scores.
        solving = spec.n_heads * (6 * spec.key_dim + 3 * spec.value_dim + 7 * CHUNK)
        return PartCosts(activations + solving, 1.5 * flops)

    def _of_unit_length(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return kernels.rms_norm(x, None, UNIT_LENGTH_EPS / width, self.backend) * width**-0.5

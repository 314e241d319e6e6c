"""The gated MLP: SwiGLU or GeGLU."""

from torch import Tensor

from longctx import kernels
from longctx.kernels import Backend
from longctx.kernels.blocks import Activation, FusedMlp
from longctx.models.layers.basic import Linear
from longctx.models.layers.part import Part, PartCosts
from longctx.models.splits import Splits, mlp_splits
from longctx.runtime.fusion import fused_form


class GatedMlp(Part):
    """down(activation(gate(x)) * up(x)). `names` are those of the three projections, in that order."""

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        backend: Backend,
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        activation: Activation = "silu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_dim, self.backend, self.names, self.activation = hidden_dim, backend, names, activation
        for name, sizes in zip(names, [(dim, hidden_dim), (dim, hidden_dim), (hidden_dim, dim)], strict=True):
            self.add_module(name, Linear(*sizes, backend, bias))

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(kernels.gated_activation(gate(x), up(x), self.activation, self.backend))

    def fused_form(self) -> FusedMlp:
        gate, up, down = (fused_form(getattr(self, name)) for name in self.names)
        return FusedMlp(gate, up, down, self.activation)

    def splits(self) -> Splits:
        return mlp_splits(self.hidden_dim, into=self.names[:2], out=self.names[2])

    def costs(self, context: int) -> PartCosts:
        # The two projections and their product. GeGLU also keeps its activated gate.
        return PartCosts((3 + (self.activation != "silu")) * self.hidden_dim)

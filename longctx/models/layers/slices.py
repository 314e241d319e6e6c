"""How a recurrent mixer reaches the tokens that other ranks hold."""

from collections.abc import Callable

from torch import Tensor

# From q, k, v, each gate and then the state or None, to the outputs and the next state.
Rule = Callable[..., tuple[Tensor, Tensor]]


class Slices:
    """The rows of a call as slices of longer sequences. Here each row is a whole one.

    Context parallelism gives a mixer a subclass in place of its cache. There, `past` and `state` are None.
    """

    def preceding(self, x: Tensor, count: int, past: Tensor | None) -> Tensor | None:
        """Return the `count` tokens before each row of x [B, T, C]."""
        return past

    def retain(self, rule: Rule, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run gated retention on q, k, v and the log-gate."""
        return rule(*inputs, state)

    def scan_affine(self, rule: Rule, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run any rule that is affine in the state, and treats each feature of the values by itself."""
        return rule(*inputs, state)

    def whole(self, x: Tensor) -> Tensor:
        """From the rows of x to their sequences, as far as those rows reach."""
        return x

    def own(self, x: Tensor) -> Tensor:
        """Undo `whole`."""
        return x


UNSLICED = Slices()

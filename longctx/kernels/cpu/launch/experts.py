"""The launcher of a mixture of experts."""

from torch import Tensor

from longctx.kernels.blocks import FusedExperts
from longctx.kernels.cpu.experts import Experts, mix_experts
from longctx.kernels.cpu.launch.threads import thread_count
from longctx.kernels.cpu.launch.weights import ACTIVATIONS, Unreadable, dense, or_none, projection
from longctx.kernels.cpu.records import Table, address
from longctx.kernels.quantized import QuantizedStack


@or_none
def experts(x: Tensor, chosen: Tensor, weights: Tensor, form: FusedExperts) -> Tensor | None:
    """Return the sum of each token's `chosen` experts [B, T, K], under `weights`."""
    (batch, length, width), count = x.shape, form.gate_up.shape[0]
    if not (
        chosen.shape[:2] == (batch, length)
        and weights.shape == chosen.shape
        and 0 <= chosen.min() <= chosen.max() < count
    ):
        return None
    tables, out = expert_tables(form, width), x.new_empty(x.shape)
    x, chosen, weights = x.contiguous(), chosen.long().contiguous(), weights.float().contiguous()
    inputs = address(x), batch * length, width, address(chosen), address(weights), chosen.shape[2]
    mix_experts(tables[0].address, *inputs, address(out), thread_count())
    return out


def expert_tables(form: FusedExperts, width: int) -> list[Table]:
    """Return the table of the one `Experts`, and then those that it points to."""
    count, _, hidden = form.down.shape
    gate_up, down = _projections(form.gate_up, count, 2 * hidden, width), _projections(form.down, count, width, hidden)
    return [Table([Experts(gate_up.address, down.address, count, ACTIVATIONS[form.activation])]), gate_up, down]


def _projections(stack: Tensor | QuantizedStack, count: int, size: int, width: int) -> Table:
    if isinstance(stack, Tensor):
        dense(stack, count, size, width)
        first, strides = projection(stack[0], None, width), (stack[0].nbytes, 0)
    elif stack.shape == (count, size, width):
        matrix = stack.matrix
        first, strides = projection(matrix, None, width), (matrix.codes.nbytes // count, matrix.scales.nbytes // count)
    else:
        raise Unreadable
    places = ((first.weight + n * strides[0], first.scales + n * strides[1]) for n in range(count))
    return Table([first._replace(weight=weight, scales=scales, size=size) for weight, scales in places])

"""Gated retention in PyTorch, in time and memory that are linear in the length.

Time is cut into chunks. Inside a chunk the recurrence unrolls into a small masked attention; between chunks only the
state passes.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.dtypes import without_autocast

CHUNK = 64

Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class _Decays(NamedTuple):
    """Products of the gates inside each chunk of C tokens."""

    between: Tensor  # [N, B, H, C, C]: entry (s, t) decays token s to token t; 0 where t < s
    from_start: Tensor  # [N, B, H, C, 1]: decays the incoming state to each token
    to_end: Tensor  # [N, B, H, C, 1]: decays each token to the outgoing state
    across: Tensor  # [N, B, H, 1, 1]: decays the incoming state to the outgoing one

    @classmethod
    def of(cls, log_gate: Tensor) -> "_Decays":
        # Each span is summed by itself. A difference of running sums would lose digits, and make NaN of -inf.
        size = log_gate.shape[-2]
        between = log_gate.mT.expand(*log_gate.shape[:-1], size).triu(1).cumsum_(-1).exp_().triu_()
        from_start = log_gate.cumsum(-2).exp_()
        return cls(between, from_start, between[..., -1:], from_start[..., -1:, :])


class _Chunks(NamedTuple):
    """All that the backward pass needs: the inputs as [N, B, H, C, D], and one state a chunk."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_gate: Tensor
    states: Tensor  # [N + 1, B, H, Dk, Dv]: states[n] enters chunk n


class ChunkedRetention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        chunks, decays = _carry(q, k, v, log_gate, state)
        ctx.save_for_backward(*chunks)
        return _outputs(chunks, decays, q.shape[1])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor, grad_state: Tensor) -> Gradients:
        chunks = _Chunks(*ctx.saved_tensors)
        return _gradients(chunks, _Decays.of(chunks.log_gate), grad_out, grad_state)


def forward(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return _outputs(*_carry(q, k, v, log_gate, state), q.shape[1])


def backward(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor, grad_out: Tensor, grad_state: Tensor
) -> Gradients:
    """The gradients of `forward`'s inputs, from nothing but those inputs."""
    return _gradients(*_carry(q, k, v, log_gate, state), grad_out, grad_state)


def _carry(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[_Chunks, _Decays]:
    q, k, v, log_gate = (to_chunks(x) for x in (q, k, v, log_gate.unsqueeze(-1)))
    decays = _Decays.of(log_gate)
    states = state.new_empty(len(q) + 1, *state.shape)
    states[0] = state
    torch.matmul((k * decays.to_end).mT, v, out=states[1:])
    _scan(states.unbind(), decays.across.unbind())
    return _Chunks(q, k, v, log_gate, states), decays


def _outputs(chunks: _Chunks, decays: _Decays, length: int) -> tuple[Tensor, Tensor]:
    q, k, v, _, states = chunks
    out = (q @ states[:-1]).mul_(decays.from_start)
    _add_product(out, (k @ q.mT).mul_(decays.between).mT, v)
    return from_chunks(out, length), states[-1].clone()


def _gradients(chunks: _Chunks, decays: _Decays, grad_out: Tensor, grad_state: Tensor) -> Gradients:
    q, k, v, _, states = chunks
    length, grad_out = grad_out.shape[1], to_chunks(grad_out)

    decayed_grad = grad_out * decays.from_start
    grad_states = torch.empty_like(states)
    grad_states[-1] = grad_state
    torch.matmul(q.mT, decayed_grad, out=grad_states[:-1])
    _scan(grad_states.unbind()[::-1], decays.across.unbind()[::-1])

    grad_scores = (v @ grad_out.mT).mul_(decays.between)
    grad_q = _add_product(decayed_grad @ states[:-1].mT, grad_scores.mT, k)
    grad_k = _add_product((v @ grad_states[1:].mT).mul_(decays.to_end), grad_scores, q)
    scores = (k @ q.mT).mul_(decays.between)
    grad_v = _add_product((k @ grad_states[1:]).mul_(decays.to_end), scores, grad_out)

    # With A the running sum of the gates in a chunk, exp(A_t) scales q_t and exp(-A_t) scales k_t, and the last
    # A scales the outgoing state. A gate is a term of every A from its own on.
    grad_sums = (q * grad_q).addcmul_(k, grad_k, value=-1).sum(-1, keepdim=True)
    grad_sums[..., -1, 0] += (states[1:] * grad_states[1:]).sum((-2, -1))
    grad_gate = grad_sums.flip(-2).cumsum(-2).flip(-2)

    grad_q, grad_k, grad_v, grad_gate = (from_chunks(x, length) for x in (grad_q, grad_k, grad_v, grad_gate))
    return grad_q, grad_k, grad_v, grad_gate.squeeze(-1), grad_states[0]


def _scan(states: tuple[Tensor, ...], decays: tuple[Tensor, ...]) -> None:
    """In place, add to each state the decayed one before it."""
    for before, after, decay in zip(states[:-1], states[1:], decays, strict=True):
        after.addcmul_(before, decay)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.flatten(0, 2).baddbmm_(a.flatten(0, 2), b.flatten(0, 2))
    return total


def to_chunks(x: Tensor) -> Tensor:
    """[B, T, H, D] to [N, B, H, C, D]. The zeros that fill the last chunk leave the state untouched."""
    size = min(CHUNK, x.shape[1])
    if missing := -x.shape[1] % size:
        x = F.pad(x, (0, 0, 0, 0, 0, missing))
    return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def from_chunks(x: Tensor, length: int) -> Tensor:
    return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]

"""Gated retention: linear attention whose state decays by a gate per head and token.

    S_t = exp(a_t) S_(t-1) + k_t' v_t        o_t = q_t S_t

The tuned path cuts time into chunks. Inside a chunk the recurrence unrolls into a small masked attention; between
chunks only the state passes. Time and memory are linear in the length.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, accumulator_dtype, decoding_kernels, use_reference, without_autocast

CHUNK = 64


def gated_retention(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Return the outputs [B, T, H, Dv] and the state after the last token.

    Args:
        q, k: [B, T, H, Dk], already scaled.
        v: [B, T, H, Dv].
        log_gate: [B, T, H], at most 0. -inf empties the state, as at the start of a document. A token with
            log_gate 0 and k 0 leaves the state untouched, as padding must.
        state: [B, H, Dk, Dv], or None for zeros. It is kept in fp32, because bf16 rounds slow decays to 1.
    """
    wide = accumulator_dtype(q)
    if state is None:
        state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3], dtype=wide)
    reference, one_token = use_reference(backend, q), q.shape[1] == 1
    cpu = decoding_kernels(q) if one_token and not reference else None
    if cpu and (stepped := cpu.retention_step(q, k, v, log_gate, state)) is not None:
        return stepped
    run = recurrent_retention if reference or one_token else _ChunkedRetention.apply
    with torch.autocast(q.device.type, enabled=False):
        out, state = run(q.to(wide), k.to(wide), v.to(wide), log_gate.to(wide), state)
    return out.to(v.dtype), state


def recurrent_retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The definition, a token at a time."""
    outputs = []
    for q_t, k_t, v_t, gate in zip(q.unbind(1), k.unbind(1), v.unbind(1), log_gate.exp().unbind(1), strict=True):
        state = torch.addcmul(gate[..., None, None] * state, k_t[..., :, None], v_t[..., None, :])
        outputs.append((q_t[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1), state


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


class _ChunkedRetention(torch.autograd.Function):
    """Stores its inputs and one state a chunk, and recomputes the rest in the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        length = q.shape[1]
        q, k, v, log_gate = (_to_chunks(x) for x in (q, k, v, log_gate.unsqueeze(-1)))
        decays = _Decays.of(log_gate)

        states = state.new_empty(len(q) + 1, *state.shape)  # states[n] enters chunk n
        states[0] = state
        torch.matmul((k * decays.to_end).mT, v, out=states[1:])
        _scan(states.unbind(), decays.across.unbind())

        out = (q @ states[:-1]).mul_(decays.from_start)
        _add_product(out, (k @ q.mT).mul_(decays.between).mT, v)
        ctx.save_for_backward(q, k, v, log_gate, states)
        return _from_chunks(out, length), states[-1].clone()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor, grad_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, v, log_gate, states = ctx.saved_tensors
        length, grad_out = grad_out.shape[1], _to_chunks(grad_out)
        decays = _Decays.of(log_gate)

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

        grad_q, grad_k, grad_v, grad_gate = (_from_chunks(x, length) for x in (grad_q, grad_k, grad_v, grad_gate))
        return grad_q, grad_k, grad_v, grad_gate.squeeze(-1), grad_states[0]


def _scan(states: tuple[Tensor, ...], decays: tuple[Tensor, ...]) -> None:
    """In place, add to each state the decayed one before it."""
    for before, after, decay in zip(states[:-1], states[1:], decays, strict=True):
        after.addcmul_(before, decay)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.flatten(0, 2).baddbmm_(a.flatten(0, 2), b.flatten(0, 2))
    return total


def _to_chunks(x: Tensor) -> Tensor:
    """[B, T, H, D] to [N, B, H, C, D]. The zeros that fill the last chunk leave the state untouched."""
    size = min(CHUNK, x.shape[1])
    if missing := -x.shape[1] % size:
        x = F.pad(x, (0, 0, 0, 0, 0, missing))
    return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def _from_chunks(x: Tensor, length: int) -> Tensor:
    return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]

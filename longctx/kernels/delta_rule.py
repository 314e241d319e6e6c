"""The gated delta rule (Yang et al., 2025): gated retention that overwrites what its state holds for a key.

S_t = exp(a_t) S_(t-1) + b_t k_t' (v_t - exp(a_t) k_t S_(t-1))        o_t = q_t S_t
"""

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, use_reference
from longctx.kernels.chunked_retention import from_chunks, to_chunks
from longctx.kernels.dtypes import accumulator_dtype


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the outputs [B, T, H, Dv] and the state after the last token.

    Args:
        q, k, v, log_gate, state: as in `gated_retention`. A key is at most of unit length.
        beta: [B, T, H], the share of a key's old value that is replaced.
    """
    wide = accumulator_dtype(q)
    if state is None:
        state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3], dtype=wide)
    rule = _recurrent if use_reference(backend, q) or q.shape[1] == 1 else _chunked
    with torch.autocast(q.device.type, enabled=False):
        out, state = rule(q.to(wide), k.to(wide), v.to(wide), log_gate.to(wide), beta.to(wide), state)
    return out.to(v.dtype), state


def _recurrent(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The definition, a token at a time."""
    outputs = []
    rows = (x.unsqueeze(-2).unbind(1) for x in (q, k, v, log_gate.exp()[..., None], beta[..., None]))
    for q_t, k_t, v_t, gate, beta_t in zip(*rows, strict=True):
        state = gate * state
        state = torch.addcmul(state, k_t.mT, beta_t * (v_t - k_t @ state))
        outputs.append((q_t @ state).squeeze(-2))
    return torch.stack(outputs, 1), state


def _chunked(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what the chunk's earlier tokens wrote, which is a triangular system."""
    length = q.shape[1]
    q, k, v, log_gate, beta = map(to_chunks, (q, k, v, log_gate[..., None], beta[..., None]))
    # Entry (t, s) decays token s to token t. A difference of running sums would make NaN of -inf.
    between = log_gate.expand(*log_gate.shape[:-1], log_gate.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_gate.cumsum(-2).exp(), between[..., -1:, :].mT
    system, known = beta * (k @ k.mT) * between, beta * torch.cat([v, k * from_start], -1)
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    values, erased = solved.split([v.shape[-1], k.shape[-1]], -1)
    chunks = values, erased, q * from_start, (q @ k.mT) * between, (k * to_end).mT, from_start[..., -1:, :]
    outputs = []
    for own_values, own_erased, queries, scores, keys, across in zip(*(x.unbind() for x in chunks), strict=True):
        written = own_values - own_erased @ state
        outputs.append(queries @ state + scores @ written)
        state = across * state + keys @ written
    return from_chunks(torch.stack(outputs), length), state

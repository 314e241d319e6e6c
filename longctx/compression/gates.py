"""Finding the KV heads that look far back, as DuoAttention (Xiao et al., 2024) does.

Each head gives a x (full attention) + (1 - a) x (attention over sinks and a window). Only the gates a learn: to keep
the model's predictions, against a small penalty on their sum.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx import kernels
from longctx.compression.samples import CalibrationSample
from longctx.kernels import Backend
from longctx.kernels.sink_attention import sink_attention
from longctx.models.layout import Layout
from longctx.models.llama import Llama

# A short window makes short samples enough. Heads that reach past it reach past a long one too.
WINDOW = 64
_LEARNING_RATE, _PENALTY = 0.08, 0.003


class _Gated(NamedTuple):
    """Stands in for a layer's cache."""

    gates: Tensor
    sinks: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, backend: Backend, dropout: float) -> Tensor:
        share = self.gates.repeat_interleave(q.shape[2] // k.shape[2])[:, None].to(q.dtype)
        windowed = sink_attention(q, k, v, None, WINDOW, self.sinks, backend)
        return windowed.lerp(kernels.attention(q, k, v, backend=backend), share)


def head_scores(model: Llama, samples: Iterable[CalibrationSample], sinks: int) -> Tensor:
    """Each head's gate [layers, KV heads], averaged over the steps, which also ranks those that end at 0 or 1."""
    config = model.config
    gates = torch.ones(config.n_layers, config.kv_heads, device=model.device, requires_grad=True)
    optimizer, history = torch.optim.Adam([gates], _LEARNING_RATE), []
    for sample in samples:
        ids = sample.ids.to(model.device)
        layout, scored = Layout.of(ids, None, None, None), slice(sample.prompt, -1)
        with torch.no_grad():
            expected = model.head(model.hidden_states(ids, layout, None)[0, scored]).float().log_softmax(-1)
        with torch.enable_grad():
            stand_ins = [
                None if window else _Gated(own, sinks) for own, window in zip(gates, config.windows, strict=True)
            ]
            actual = model.head(model.hidden_states(ids, layout, stand_ins)[0, scored]).float().log_softmax(-1)
            (F.kl_div(actual, expected, reduction="batchmean", log_target=True) + _PENALTY * gates.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(gates.detach().clamp_(0, 1).clone())
    return torch.stack(history).mean(0).cpu()

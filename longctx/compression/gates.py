"""Finding the KV heads that look far back, as DuoAttention (Xiao et al., 2024) does.

Each head gives a x (full attention) + (1 - a) x (attention over sinks and a window). Only the gates a learn: to keep
the model's predictions, against a small penalty on their sum.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.compression.samples import CalibrationSample
from longctx.kernels.sink_attention import sink_attention
from longctx.layout import Layout
from longctx.models.layers import Attention, Rotations
from longctx.models.llama import Llama

# A short window makes short samples enough. Heads that reach past it reach past a long one too.
WINDOW = 64
_LEARNING_RATE, _PENALTY = 0.08, 0.003


class _GatedAttention(nn.Module):
    def __init__(self, attention: Attention, gates: Tensor, sinks: int) -> None:
        super().__init__()
        self.attention, self.gates, self.sinks = attention, gates, sinks

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, cache: None) -> Tensor:
        (q, k, v), backend = self.attention.project(x, rotations), self.attention.backend
        share = self.gates.repeat_interleave(q.shape[2] // k.shape[2])[:, None].to(q.dtype)
        windowed = sink_attention(q, k, v, None, WINDOW, self.sinks, backend)
        return self.attention.output(windowed.lerp(kernels.attention(q, k, v, backend=backend), share))


@contextmanager
def _gated(model: Llama, gates: Tensor, sinks: int) -> Iterator[None]:
    """Put gated mixers in the layers that have no window of their own."""
    layers = model.model.layers
    plain = {n: each for n, layer in enumerate(layers) if isinstance(each := layer.self_attn, Attention)}
    try:
        for n, attention in plain.items():
            if attention.spec.window is None:
                layers[n].self_attn = _GatedAttention(attention, gates[n], sinks)
        yield
    finally:
        for n, attention in plain.items():
            layers[n].self_attn = attention


def head_scores(model: Llama, samples: Iterable[CalibrationSample], sinks: int) -> Tensor:
    """Each head's gate [layers, KV heads], averaged over the steps, which also ranks those that end at 0 or 1."""
    config = model.config
    gates = torch.ones(config.n_layers, config.kv_heads, device=model.device, requires_grad=True)
    optimizer, history = torch.optim.Adam([gates], _LEARNING_RATE), []
    for sample in samples:
        ids = sample.ids.to(model.device)
        layout, scored = Layout.of(ids), slice(sample.prompt, -1)
        with torch.no_grad():
            expected = model.head(model.hidden_states(ids, layout, None)[0, scored]).float().log_softmax(-1)
        with torch.enable_grad(), _gated(model, gates, sinks):
            actual = model.head(model.hidden_states(ids, layout, None)[0, scored]).float().log_softmax(-1)
            (F.kl_div(actual, expected, reduction="batchmean", log_target=True) + _PENALTY * gates.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(gates.detach().clamp_(0, 1).clone())
    return torch.stack(history).mean(0).cpu()

"""Predicting the upper layers' keys and values from the stream that enters a middle layer, by ridge regression."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.compression.samples import CalibrationSample
from longctx.layout import Layout
from longctx.models.llama import Llama
from longctx.models.llama.compression_config import FILL

_RIDGE = 1e-3  # of the mean diagonal


@torch.no_grad()
def fit_fills(
    model: Llama, samples: Iterable[CalibrationSample], splits: Sequence[int], sinks: int
) -> dict[str, Tensor]:
    """The fills' parameters for each split, under names such as `20/model.layers.25.self_attn.fill_k_proj.weight`."""
    config, seen = model.config, dict[object, Tensor]()
    names = {
        split: [f"model.layers.{layer}.self_attn.{x}_proj" for layer in range(split, config.n_layers) for x in "kv"]
        for split in splits
    }
    grams: dict[int, Any] = dict.fromkeys(splits, 0)
    moments: dict[int, Any] = dict.fromkeys(splits, 0)

    def note_input(split: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        normed = kernels.rms_norm(inputs[0][0, sinks:].double(), None, config.norm_eps)
        seen[split] = F.pad(normed, (0, 1), value=1.0)  # for the bias

    def note_output(name: str, _: nn.Module, inputs: Any, output: Tensor) -> None:
        seen[name] = output[0, sinks:]

    with ExitStack() as hooks:
        for split in splits:
            hooks.enter_context(model.model.layers[split].register_forward_pre_hook(partial(note_input, split)))
        for name in names[min(splits)]:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note_output, name)))
        for sample in samples:
            ids = sample.ids.to(model.device)
            model.hidden_states(ids, Layout.of(ids), None)
            for split in splits:
                grams[split] += seen[split].T @ seen[split]
                moments[split] += seen[split].T @ torch.cat([seen[name] for name in names[split]], 1).double()

    parameters: dict[str, Tensor] = {}
    for split, gram in grams.items():
        gram.diagonal()[:-1] += _RIDGE * gram.diagonal().mean()
        solved = torch.linalg.solve(gram, moments[split]).T.float().cpu()
        for name, own in zip(names[split], solved.chunk(len(names[split])), strict=True):
            prefix = f"{split}/{name.replace('self_attn.', f'self_attn.{FILL}')}"
            parameters |= {f"{prefix}.weight": own[:, :-1].contiguous(), f"{prefix}.bias": own[:, -1].contiguous()}
    return parameters

"""Fitting the scorer of `learned` eviction to KVzip's scores."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.compression.measurements import shown
from longctx.compression.samples import CalibrationSample
from longctx.errors import not_finite
from longctx.models.base import LanguageModel
from longctx.models.eviction.block import Layer
from longctx.models.eviction.kvzip import KVzip
from longctx.models.eviction.learned import SCORER, KeyScorer, features

_EPOCHS, _BATCH, _LEARNING_RATE, _WEIGHT_DECAY = 5, 256, 5e-3, 1.0


class _RecordingKVzip(KVzip):
    def __init__(self) -> None:
        super().__init__()
        self.examples: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def score(self, layer: Layer) -> Tensor:
        scores, first = super().score(layer), max(layer.model.config.eviction.sinks - layer.start, 0)
        self.examples[layer.index].append((features(layer)[first:].bfloat16(), scores.T[first:].clone()))
        return scores


@torch.no_grad()
def record_scores(model: LanguageModel, samples: Iterable[CalibrationSample]) -> dict[int, list[tuple[Tensor, Tensor]]]:
    """Read the samples with a `model` that evicts by KVzip, and return each layer's features and scores."""
    model.eviction_method = recorder = _RecordingKVzip()
    for sample in samples:
        model.prefill(sample.ids.to(model.device))
    return recorder.examples


def fit_scorer(
    examples: dict[int, list[tuple[Tensor, Tensor]]], layers: int, width: int, seed: int
) -> dict[str, Tensor]:
    """Return the parameters of a model's `KeyScorer`. It uses the examples up."""
    generator, fitted = torch.Generator().manual_seed(seed), {}
    for index in shown("Fitting the scorer", list(examples), "layers"):
        inputs, targets = (torch.cat(each).float() for each in zip(*examples.pop(index), strict=True))
        if not targets.isfinite().all():
            raise not_finite("attention weights")
        fitted[index] = _fit_layer(inputs, targets, width, generator).state_dict()
    unused = {name: torch.zeros_like(x) for name, x in fitted[index].items()}
    return {
        f"{SCORER}.{name}": torch.cat([fitted.get(n, unused)[name] for n in range(layers)]).cpu() for name in unused
    }


@torch.enable_grad()
def _fit_layer(inputs: Tensor, targets: Tensor, width: int, generator: torch.Generator) -> KeyScorer:
    (count, size), heads, mean, spread = inputs.shape, targets.shape[1], inputs.mean(0), inputs.std(0) + 1e-6
    scorer, inputs = KeyScorer(1, heads, size // (2 * heads), width), (inputs - mean) / spread
    with torch.no_grad():
        for weight in (scorer.up, scorer.down):
            weight.normal_(std=0.3 * weight.shape[1] ** -0.5, generator=generator)
        scorer.up_bias.zero_()
        scorer.down_bias.zero_()
    scorer.to(inputs.device)
    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(count, generator=generator).split(_BATCH)]
    optimizer = torch.optim.AdamW(scorer.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    centered = targets - targets.mean(0)
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / len(batches))
        F.mse_loss(scorer(inputs[rows], 0), centered[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # from here on it takes the features as they are
        scorer.up.div_(spread[:, None])
        scorer.up_bias.sub_(mean @ scorer.up)
        scorer.down_bias.add_(targets.mean(0))
    return scorer

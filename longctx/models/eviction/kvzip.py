"""KVzip (Kim et al., 2025): a key matters if the model attends to it while it repeats the text."""

import torch
from torch import Tensor

from longctx.models.eviction.block import Layer
from longctx.models.eviction.method import Eviction

# The text is repeated as if from this far away, or heads that look only a little way back would use up the budget.
_DISTANCE = 2048
# Later layers have longer outputs, and add them to a longer residual stream. So they count for less than their length.
_LAYER_EXPONENT = 0.5


class KVzip(Eviction):
    """A score is the log of the most that a token adds to the output of any query that repeats its block."""

    budget = "model"

    def __init__(self) -> None:
        self._grams: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: a trial of its projection, and each head's

    def score(self, layer: Layer) -> Tensor:
        lengths = self._output_lengths(layer).clamp_(min=1e-12).log_()
        scores = (_largest_weights(layer).clamp_(min=1e-12).log_() + lengths).amax(1)
        return scores - _LAYER_EXPONENT * lengths.mean()

    def _output_lengths(self, layer: Layer) -> Tensor:
        """Return the length [kv_heads, group, T] of each value after each query head's output projection."""
        size, values = layer.attention.spec.q_dim, layer.values[:, None]
        trial, kept = _projected(layer, torch.arange(size).sin()[None]), self._grams.get(layer.index)
        if kept is None or kept[0].device != trial.device or not kept[0].equal(trial):  # the weights have changed
            outputs = _projected(layer, torch.eye(size + 1, size))
            rows = (outputs[:-1] - outputs[-1]).view(len(values), -1, values.shape[-1], outputs.shape[-1])
            kept = self._grams[layer.index] = trial, (rows @ rows.mT).to(values.device)
        return (values @ kept[1] * values).sum(-1).clamp_(min=0).sqrt_()


def _projected(layer: Layer, x: Tensor) -> Tensor:
    """Call the output projection on x [N, all heads' features], since its weight may be in any form."""
    own = layer.attention.tp_group.scatter(x.to(layer.values.device, layer.model.compute_dtype))
    return layer.attention.output(own[None, :, None])[0].float()


def _largest_weights(layer: Layer) -> Tensor:
    """Return each query head's largest weight [kv_heads, group, T] on each key, among the sinks and both copies."""
    distance = min(_DISTANCE, (layer.model.config.trained_length or _DISTANCE) // 4)
    repeat, sinks, length = layer.continuation(layer.ids, distance), layer.sink_keys, len(layer.ids)
    keys, first = torch.cat([sinks, layer.keys, repeat.keys], 1), sinks.shape[1]
    mask = keys.new_full((length, keys.shape[1]), -torch.inf).triu_(first + length + 1)
    largest, group = [], len(repeat.queries) // len(keys)
    for head, queries in enumerate(repeat.queries):  # one head's scores stay in a CPU's cache
        scores = torch.addmm(mask, queries, keys[head // group].T, alpha=keys.shape[-1] ** -0.5)
        largest.append(scores.softmax(-1)[:, first : first + length].amax(0))
    return torch.stack(largest).unflatten(0, (-1, group))

"""Reading a whole batch without a caller's cache, and scoring its targets. `LanguageModel` documents the arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from longctx.cache import Cache
from longctx.kernels import IGNORE
from longctx.kernels.transfer import to_device, to_host
from longctx.layout import Layout, Phase
from longctx.models import head_losses
from longctx.models.layers import LMHead
from longctx.routing import Routing
from longctx.runtime.inputs import check_inputs, check_shapes, check_vocabulary
from longctx.runtime.interface import CausalModel
from longctx.runtime.prefill import advance
from longctx.runtime.runners import runner_for
from longctx.runtime.scoring import fills_prompts, teacher_force


class _Model(CausalModel, Protocol):
    @property
    def head(self) -> LMHead: ...

    def new_cache(self) -> Cache: ...

    def mask_targets(self, targets: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None) -> Tensor: ...


class ScoredBatch(NamedTuple):
    """All but `ids` is on the host."""

    ids: Tensor
    attention_mask: Tensor | None
    document_ids: Tensor | None
    targets: Tensor  # [B * T], with -100 for each that does not count

    @classmethod
    def of(
        cls, model: _Model, ids: Tensor, targets: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None
    ) -> Self:
        """Check a caller's tensors, and fetch them to the host in one copy."""
        check_shapes(ids, targets=targets, attention_mask=attention_mask, document_ids=document_ids)
        given, attention_mask, document_ids = to_host(targets, attention_mask, document_ids)
        assert given is not None
        targets = model.mask_targets(given, attention_mask, document_ids)
        if attention_mask is not None:
            targets = targets.masked_fill(attention_mask == 0, IGNORE)
        check_vocabulary("targets", targets * (targets != IGNORE), model.config.vocab)
        return cls(ids, attention_mask, document_ids, targets.flatten().long())

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.ids, self.attention_mask, self.document_ids

    @property
    def scored(self) -> Tensor:
        return self.targets.view(self.ids.shape) != IGNORE


def uncached_states(model: _Model, ids: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None) -> Tensor:
    """Return the head's input [B, T, D] at every token."""
    return _read(model, ids, _checked_layout(model, ids, attention_mask, document_ids, Phase.PREFILL))


def loss(
    model: _Model, batch: ScoredBatch, pasts: Sequence[int], caches: Sequence[Any] | None
) -> tuple[Tensor, Tensor]:
    config, counts = model.config, to_device(batch.scored.sum(1), batch.ids.device)
    routing = Routing() if model.training and config.aux_loss_coef else None
    extra = list[Tensor]() if model.training and torch.is_grad_enabled() else None
    layout = replace(_scored_layout(model, batch, Phase.PREFILL, pasts), routing=routing, extra_losses=extra)
    hidden = _read(model, batch.ids, layout, caches).flatten(0, 1)
    total = head_losses.loss_sum(model.head, hidden, batch.targets, config.vocab)
    balancing = [] if routing is None else [config.aux_loss_coef * (routing.losses() * counts).sum()]
    for term in (*balancing, *(extra or ())):
        total = total + (term - term.detach())
    return total, counts.sum()


def token_losses(model: _Model, batch: ScoredBatch, *, as_decoded: bool) -> Tensor:
    if as_decoded:
        hidden, targets = teacher_forced_states(model, batch)
    else:
        hidden, targets = uncached_states(model, *batch.inputs).flatten(0, 1), batch.targets
    # In decoding, a quantized head rounds its input as well, which the kernel for the loss does not.
    losses_of = head_losses.by_calling if as_decoded and model.config.is_quantized else head_losses.token_losses
    return losses_of(model.head, hidden, targets, model.config.vocab).view(batch.ids.shape)


def teacher_forced_states(model: _Model, batch: ScoredBatch) -> tuple[Tensor, Tensor]:
    model.config.check_decodable()
    if fills_prompts(model):
        hidden = teacher_force(runner_for(model, repeats=False), *batch.inputs, batch.scored)
    elif model.config.approximates_in_a_cache:
        runner = runner_for(model, repeats=False)
        hidden = advance(runner, model.new_cache(), *batch.inputs, Phase.TEACHER_FORCED, batch.scored)
    else:
        hidden = _read(model, batch.ids, _scored_layout(model, batch, Phase.TEACHER_FORCED))
    return hidden.flatten(0, 1), to_device(batch.targets, hidden.device)


def _checked_layout(
    model: _Model, ids: Tensor, mask: Tensor | None, documents: Tensor | None, phase: Phase, pasts: Sequence[int] = ()
) -> Layout:
    check_inputs(ids, mask, documents, model.config.vocab)
    layout = Layout.of(ids, mask, documents, phase, pasts)
    model.check_positions(layout.longest)
    return layout


def _scored_layout(model: _Model, batch: ScoredBatch, phase: Phase, pasts: Sequence[int] = ()) -> Layout:
    layout, scored = _checked_layout(model, *batch.inputs, phase, pasts), batch.scored
    return replace(layout, first_targets=layout.first_of(scored), scored=layout.arrange(scored))


def _read(model: _Model, ids: Tensor, layout: Layout, caches: Sequence[Any] | None = None) -> Tensor:
    ids = ids if layout.real is None else layout.arrange(ids) * layout.real  # padding may hold any number
    return layout.restore(model.hidden_states(ids, layout, caches))


def perplexity_of(loss: float) -> float:
    """Return exp(loss), which is infinite for a loss above 709."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf

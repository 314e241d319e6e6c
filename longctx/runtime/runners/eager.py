"""The runner that calls every module."""

import torch
from torch import Tensor

from longctx.layout import Layout, Phase
from longctx.runtime.interface import CausalModel
from longctx.runtime.step import Step


class Runner:
    def __init__(self, model: CausalModel) -> None:
        self.model = model

    @torch.no_grad()
    def run(self, step: Step) -> Tensor:
        """Advance the step's sequences, and return the head's input [N, D]. A `CACHE_ONLY` step gives no rows."""
        layout = step.layout()
        self.model.check_positions(layout.longest)
        if step.phase is Phase.CACHE_ONLY:
            self.model.write_cache(step.as_rows(step.ids, layout), layout, step.caches())
            hidden = step.ids[:0]
        else:
            hidden = self._hidden_states(step, layout).flatten(0, 1)
        for sequence, count in zip(step.sequences, step.counts, strict=True):
            sequence.length += count
        return hidden

    def explain(self) -> str:
        """Say how a decoding step runs, and name whatever falls back to a slower way."""
        return f"Decoding calls every module, as the fused kernel is for a CPU and the model is on {self.model.device}."

    def _hidden_states(self, step: Step, layout: Layout) -> Tensor:
        return self.model.hidden_states(step.as_rows(step.ids, layout), layout, step.caches())

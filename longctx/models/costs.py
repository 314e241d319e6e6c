"""What a model costs, as its family works it out from the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Costs:
    """The arithmetic and the activations, in elements, of one sequence of a given length."""

    mixing_flops: float  # forward, per token, in attention and retention; products with weights come on top
    activations: tuple[int, ...]  # per token, what each layer keeps for the backward pass
    dropout_scores: int = 0  # what a layer keeps besides on a CPU, whose fused attention has no dropout
    prefill_skips: tuple[str, ...] = ()  # prefixes of the parameters that only a prompt's last token needs
    prefill_skipped_flops: float = 0  # likewise, of `mixing_flops`
    repeats: Mapping[str, int] = field(default_factory=dict)  # by prefix, how often a token passes those modules

    def passes(self, module: str) -> int:
        return next((count for prefix, count in self.repeats.items() if module.startswith(prefix)), 1)


@dataclass(frozen=True)
class StepReads:
    """The shares of its matrices and of its cache that one decoding step has to read."""

    matrices: Mapping[str, float] = field(default_factory=dict)  # by module; 1 for those not named
    cache: float = 1


def attention_flops(width: int, context: int, window: int | None = None) -> float:
    """Forward FLOPs per token of one causal attention layer: two products with the keys that it sees on average."""
    seen = min(window or context, context)
    return 4 * width * (seen - seen * (seen - 1) / (2 * context))

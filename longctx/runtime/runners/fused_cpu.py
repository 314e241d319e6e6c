"""The runner that takes a few tokens through each run of fusable parts in one CPU kernel, and calls the others."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from longctx.cache import KVCache, SequenceCache
from longctx.kernels.backend import FEW_TOKENS, decoding_kernels, widened_for_decoding
from longctx.kernels.blocks import FusedAttention, FusedBlock, FusedLayerInput, FusedRecurrentMixer
from longctx.layout import Layout, Phase
from longctx.runtime.fusion import ModuleWatch, NotFusable, fused_form, why_altered
from longctx.runtime.interface import CausalModel
from longctx.runtime.runners.eager import Runner
from longctx.runtime.runners.replay import Replay
from longctx.runtime.step import Step

log = logging.getLogger(__name__)


class _Call(NamedTuple):
    """One branch of a layer, or with None the whole layer, called as a module."""

    layer: int
    branch: int | None


class _Fused(NamedTuple):
    program: Any
    parts: list[tuple[int, Any]]  # each block's layer and part


class _Plan:
    """How one stack of layers runs. It is kept on the stack, since hooks can lead from here back to the model."""

    def __init__(self, name: str, layers: nn.ModuleList, width: int, cpu: ModuleType) -> None:
        self.watch, self.pieces, self.fallbacks = ModuleWatch(layers), list[_Call | _Fused](), dict[str, str]()
        self._names = {id(module): path for path, module in layers.named_modules(prefix=name)}
        found = [each for index, layer in enumerate(layers) for each in self._blocks(index, layer, width, cpu)]
        for is_fused, run in groupby(found, lambda each: each[1] is not None):
            calls, blocks = zip(*run, strict=True)
            if is_fused:
                parts = [(call.layer, block.part) for call, block in zip(calls, blocks, strict=True)]
                self.pieces.append(_Fused(cpu.Program(blocks, width), parts))
            else:
                self.pieces += calls

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the stack has its weights elsewhere, and makes its own plan

    def _blocks(self, index: int, layer: Any, width: int, cpu: ModuleType) -> list[tuple[_Call, FusedBlock | None]]:
        blocks: list[tuple[_Call, FusedBlock | None]] = []
        for branch in range(len(getattr(layer, "branches", [None]))):
            try:
                block = fused_form(layer, branch)
                if not cpu.can_fuse(block, width):
                    part = layer.get_submodule(layer.branches[branch].part)
                    raise NotFusable(part, "has weights of a shape or a layout that the kernel cannot read")
            except NotFusable as refusal:
                self.fallbacks[self._names[id(refusal.module)]], block = refusal.reason, None
                if refusal.module is layer or why_altered(layer):
                    return [(_Call(index, None), None)]
            blocks.append((_Call(index, branch), block))
        return blocks


class FusedCpuRunner(Runner):
    """Looking for changes in the modules takes a tenth of a small model's step.

    So it looks at its first use of a stack, and again only if the model runs a user's code, which could change them.
    Whoever lets such code run between two steps takes a new runner.
    """

    def __init__(self, model: CausalModel) -> None:
        super().__init__(model)
        self._plans: dict[nn.ModuleList, _Plan] = {}
        self._replay: Replay | None = None
        self._whole_step: tuple[ModuleType, Any, Any] | None = None  # if one program has run all of a stack

    def run(self, step: Step) -> Tensor:
        is_single = step.phase is Phase.DECODE and len(step.sequences) == sum(step.counts)
        if is_single and self._replay and (hidden := self._replay.run(step.sequences, step.ids)) is not None:
            return hidden
        self._replay = self._whole_step = None
        hidden = super().run(step)
        if is_single and self._whole_step:
            self._replay = self._record(*self._whole_step, step.sequences)
        return hidden

    @cached_property
    def _runs_users_code(self) -> bool:
        return any(why_altered(module) for module in self.model.modules())

    def explain(self) -> str:
        with torch.no_grad():
            cpu = decoding_kernels(widened_for_decoding(torch.empty(1, 1, 1, dtype=self.model.compute_dtype)))
        if cpu is None:
            return "Decoding calls every module: the CPU kernels take no fp64, no autocast and no forked process."
        plans = [self._plan(layers, self.model.config.dim, cpu) for layers in self.model.stacks().values()]
        if fallbacks := {name: reason for plan in plans for name, reason in plan.fallbacks.items()}:
            return _describe(fallbacks)
        return f"Decoding runs every layer in the fused kernel, for up to {FEW_TOKENS} tokens a step."

    def _hidden_states(self, step: Step, layout: Layout) -> Tensor:
        offered = replace(layout, run_fused=self._run_stack) if len(step.ids) <= FEW_TOKENS else layout
        return super()._hidden_states(step, offered)

    def _run_stack(
        self, layers: nn.ModuleList, x: Tensor, layout: Layout, rotations: Mapping[Any, Any], caches: Sequence[Any]
    ) -> Tensor | None:
        """Return the result of calling the layers, or None if the caller has to do that."""
        if (cpu := decoding_kernels(widened_for_decoding(x))) is None:
            return None
        for piece in (pieces := self._plan(layers, x.shape[-1], cpu).pieces):
            if isinstance(piece, _Fused):
                inputs = [_input_of(part, caches[layer], layout, x) for layer, part in piece.parts]
                arguments = piece.program.arguments(inputs, layout.counts)
                x = piece.program.run(x.float(), rotations, arguments).to(x.dtype)
                self._whole_step = (cpu, piece.program, arguments) if len(pieces) == 1 else None
            elif piece.branch is None:
                x = layers[piece.layer](x, layout, rotations, caches[piece.layer])
            else:
                layer: Any = layers[piece.layer]
                x = layer.run_branch(piece.branch, x, layout, rotations, caches[piece.layer])
        return x

    def _record(
        self, cpu: ModuleType, program: Any, arguments: Any, sequences: Sequence[SequenceCache]
    ) -> Replay | None:
        model = self.model
        is_plain = model.compute_dtype == torch.float32 and not self._runs_users_code
        if is_plain and all(isinstance(layer, KVCache) for layer in sequences[0].layers):
            with suppress(NotFusable):
                if ends := cpu.ends_for(fused_form(cast(nn.Module, model)), model.config.dim):
                    return Replay(model, ends, program, arguments, sequences)
        return None

    def _plan(self, layers: nn.ModuleList, width: int, cpu: ModuleType) -> _Plan:
        if layers in self._plans and not self._runs_users_code:
            return self._plans[layers]
        plan = vars(layers).get("_fusion_plan")
        if plan is None or plan.watch.sees_a_change():
            name = next(name for name, stack in self.model.stacks().items() if stack is layers)
            plan = vars(layers)["_fusion_plan"] = _Plan(name, layers, width, cpu)
            if plan.fallbacks:
                _log_once(_describe(plan.fallbacks))
        self._plans[layers] = plan
        return plan


def _input_of(part: Any, cache: Any, layout: Layout, x: Tensor) -> Any:
    if isinstance(part, FusedAttention):
        return cache.extend(layout.counts, x)
    if isinstance(part, FusedRecurrentMixer):
        return cache.writable()
    return layout.layer_inputs[part.layer] if isinstance(part, FusedLayerInput) else None


def _describe(fallbacks: Mapping[str, str]) -> str:
    """Name each reason once, with the layers in which it holds."""
    alike: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for name, reason in fallbacks.items():
        stack, index, part = re.split(r"\.(\d+)", name, maxsplit=1)
        alike[stack, part, reason].append(int(index))
    causes = (f"{stack}.{_ranges(indices)}{part} {reason}" for (stack, part, reason), indices in alike.items())
    return f"Decoding calls these parts as modules, and fuses any others: {'; '.join(causes)}."


def _ranges(indices: Iterable[int]) -> str:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


@lru_cache
def _log_once(message: str) -> None:
    log.info("%s", message)

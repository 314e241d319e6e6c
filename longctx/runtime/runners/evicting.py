"""The runner that stops at the end of each block of a sequence, for the model to evict from it."""

import torch
from torch import Tensor

from longctx.cache import SequenceCache
from longctx.cache.eviction import DECODING_ROOM
from longctx.layout import Phase
from longctx.runtime.runners.eager import Runner
from longctx.runtime.step import Step


class EvictingRunner(Runner):
    def __init__(self, inner: Runner) -> None:
        super().__init__(inner.model)
        self._inner, self._block_size = inner, inner.model.config.resolved_eviction.schedule.block_size

    def explain(self) -> str:
        return self._inner.explain()

    def run(self, step: Step) -> Tensor:
        if all(count <= self._room(each) for each, count in zip(step.sequences, step.counts, strict=True)):
            return self._run_within_blocks(step)
        unread = dict(zip(step.sequences, step.ids.split(step.counts), strict=True))
        outputs: dict[SequenceCache, list[Tensor]] = {each: [] for each in step.sequences}
        while unread:
            ids = [own[: self._room(each)] for each, own in unread.items()]
            part = Step(list(unread), torch.cat(ids), list(map(len, ids)), step.phase)
            hidden = self._run_within_blocks(part)
            by_sequence = hidden.split(part.counts) if len(hidden) else [hidden] * len(ids)
            for each, count, own in zip(part.sequences, part.counts, by_sequence, strict=True):
                outputs[each].append(own)
                unread[each] = unread[each][count:]
            unread = {each: own for each, own in unread.items() if len(own)}
        return torch.cat([part for parts in outputs.values() for part in parts])

    def _room(self, sequence: SequenceCache) -> int:
        return self._block_size - sequence.length % self._block_size

    def _run_within_blocks(self, step: Step) -> Tensor:
        ids = step.ids.tolist()
        for sequence, count in zip(step.sequences, step.counts, strict=True):
            assert sequence.block is not None
            sequence.block.ids, ids = (*sequence.block.ids, *ids[:count]), ids[count:]
            if sequence.block.expected_length < sequence.length + count:  # so that all heads grow in the same step
                ahead = min(self._room(sequence), DECODING_ROOM) if step.phase is Phase.DECODE else 0
                sequence.reserve(sequence.length + max(ahead, count))
        hidden = self._inner.run(step)
        for sequence in step.sequences:
            if sequence.length % self._block_size == 0:
                self.model.evict(sequence)
        return hidden

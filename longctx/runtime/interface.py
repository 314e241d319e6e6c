"""What the runtime needs of a model. `LanguageModel` documents each member."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from longctx.cache import Cache, SequenceCache
from longctx.layout import Layout, Phase


class CausalModel(Protocol):
    training: bool
    prefill_chunk_size: int
    exact_start: int
    exact_tail: int
    predicts_kv: bool
    tail_phase: ClassVar[Phase]
    reread_length: int | None

    @property
    def config(self) -> Any: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def compute_dtype(self) -> torch.dtype: ...

    @property
    def head(self) -> nn.Linear: ...

    def __call__(self, input_ids: Tensor, *, cache: Cache) -> Tensor: ...

    def prefill(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        *,
        cache: Cache,
        progress: Callable[[int], object] | None,
    ) -> Tensor: ...

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor: ...

    def write_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None: ...

    def new_sequence(self) -> SequenceCache: ...

    def evict(self, sequence: SequenceCache) -> None: ...

    def check_length(self, length: int, new_tokens: int = 0) -> None: ...

    def check_positions(self, needed: int) -> None: ...

    def stacks(self) -> dict[str, nn.ModuleList]: ...

    def modules(self) -> Iterator[nn.Module]: ...

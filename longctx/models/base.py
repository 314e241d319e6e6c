"""The one interface through which training, evaluation, decoding and benchmarks use every family."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longctx.cache import Cache, CacheSize, KVCache, LayerCache, SequenceCache
from longctx.cache.eviction import EvictingCache, OpenBlock, Schedule
from longctx.errors import ConfigError
from longctx.layout import Layout, Phase
from longctx.models import scoring
from longctx.models.config import ModelConfig
from longctx.models.costs import Costs, StepReads
from longctx.models.eviction.method import Eviction, evict
from longctx.models.eviction.methods import method_for
from longctx.models.layers import LMHead, Part, Rotations
from longctx.models.splits import FlashAttnFormat, ParallelStyle, Split, Splits
from longctx.runtime.generation import generate
from longctx.runtime.prefill import advance, prefill
from longctx.runtime.runners import runner_for
from longctx.runtime.sampling import Sampling
from longctx.system.hardware import DTYPES


class LengthWarning(UserWarning):
    """A sequence is longer than any that the model was trained on."""


class LanguageModel(nn.Module, ABC):
    """A causal language model.

    `input_ids`, `attention_mask`, `document_ids` and `targets` are all [B, T]. The mask is 0 on padding, which may
    stand anywhere. A document ends where `document_ids` changes, and the next one sees nothing of it.
    """

    # Tokens that `prefill` reads at a time on a CPU; a GPU takes a multiple. This bounds its activations,
    # which for a longer chunk would leave a CPU's caches.
    prefill_chunk_size = 1024
    # With a tail, a prompt goes through `write_cache` but for its last tokens, and for its document's first ones.
    exact_start = exact_tail = 0
    tail_phase: ClassVar = Phase.PREFILL
    predicts_kv = False  # whether `write_cache` leaves another cache than `hidden_states` would
    head_has_outliers: ClassVar = False  # whether a few of its input's features are too large to round with the rest
    # For the random choices of a training step that all ranks must make alike. The trainer sets it before each step.
    training_seed = 0
    # If decoding passes this length, all cached keys are out of date, and the sequence is read again.
    reread_length: int | None = None
    config: ModelConfig

    # What a family provides.

    embedding_name: ClassVar[str]  # the path of the token embedding among its modules
    head_name: ClassVar[str]

    @abstractmethod
    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        """Return the head's input [B, T, D] for `ids` [B, T], which stand as `layout` says, and advance `caches`."""

    @abstractmethod
    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Return the untrained parameter of this `name` and `shape`, drawn from `generator`."""

    def flash_attn_format(self) -> FlashAttnFormat | None:
        """Return the model's names in flash-attn's GPT classes, if they can hold it."""
        return None

    def step_reads(self, batch: int) -> StepReads:
        """Return the shares of the weights and the cache that a decoding step of `batch` rows reads."""
        return StepReads()

    def mask_targets(
        self, targets: Tensor, attention_mask: Tensor | None = None, document_ids: Tensor | None = None
    ) -> Tensor:
        """Return `targets` with -100 where this model scores none, given `attention_mask` and `document_ids`."""
        return targets

    def write_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Advance `caches` over `ids` [B, T] in `layout`, for tokens whose logits nobody wants."""
        self.hidden_states(ids, layout, caches)

    def token_tables(self) -> list[nn.Embedding]:
        """Return the embeddings that have a row for each token of the vocabulary."""
        return [self.embedding]

    def cache_key_salt(self, length: int) -> int:
        """Return what a prompt's `length` decides about its cache. Only prompts that agree in it share a prefix."""
        return length if self.config.adapts_to_prompt else 0

    # What every family gets.

    @property
    def embedding(self) -> nn.Embedding:
        return attrgetter(self.embedding_name)(self)

    @property
    def head(self) -> LMHead:
        return attrgetter(self.head_name)(self)

    @property
    def device(self) -> torch.device:
        return next(chain(self.embedding.parameters(), self.embedding.buffers())).device

    @property
    def compute_dtype(self) -> torch.dtype:
        if self.config.compute_dtype != "auto":
            return DTYPES[self.config.compute_dtype]
        weight = next(self.parameters())  # the embedding or, if that is quantized, a norm
        return torch.promote_types(weight.dtype, torch.float32) if weight.is_cpu else weight.dtype

    def tie_weights(self) -> None:
        """Give the head the embedding's matrix, if the config ties them."""
        if self.config.tie_embeddings and isinstance(self.head, nn.Linear):  # a quantized head is tied as it is filled
            self.head.weight = self.embedding.weight

    def stacks(self) -> dict[str, nn.ModuleList]:
        """Return the lists of layers by name, as a token passes them."""
        lists = {name: module for name, module in self.named_modules() if isinstance(module, nn.ModuleList)}
        return {name: each for name, each in lists.items() if not any(name.startswith(f"{x}.") for x in lists)}

    def layers_in_order(self) -> list[nn.Module]:
        """Return the layers of all stacks."""
        return [layer for stack in self.stacks().values() for layer in stack]

    def run_layers(
        self, layers: nn.ModuleList, x: Tensor, layout: Layout, rotations: Rotations, caches: Sequence[Any] | None
    ) -> Tensor:
        """Pass x [B, T, D] through `layers`. Each gets `layout`, `rotations` and its item of `caches`."""
        if layout.run_fused and (out := layout.run_fused(layers, x, layout, rotations, caches)) is not None:
            return out
        recompute = self.config.activation_checkpointing and torch.is_grad_enabled()
        for index, layer in enumerate(layers):
            arguments = x, layout, rotations, None if caches is None else caches[index]
            x = checkpoint(layer, *arguments, use_reentrant=False) if recompute else layer(*arguments)
        return x

    def splits(self) -> Splits:
        """Return how the modules divide under tensor parallelism."""
        modules = dict(self.named_modules(remove_duplicate=False))
        parts = {name: module for name, module in modules.items() if isinstance(module, Part)}
        named = {f"{path}.{name}": split for path, part in parts.items() for name, split in part.splits().items()}
        by_token = Split(ParallelStyle.VOCAB, self.config.vocab, "tokens")
        named |= dict.fromkeys((self.embedding_name, self.head_name), by_token)
        return {name: named[name] for name in modules if name in named}

    def costs(self, context: int) -> Costs:
        """Return the FLOPs and activations of a sequence of `context` tokens."""
        layers = [[each.costs(context) for each in _parts(layer)] for layer in self.layers_in_order()]
        return Costs(
            mixing_flops=sum(part.mixing_flops for parts in layers for part in parts),
            activations=tuple(sum(part.activations for part in parts) for parts in layers),
            dropout_scores=max(part.dropout_scores for parts in layers for part in parts),
        )

    def new_sequence(self) -> SequenceCache:
        """Return the empty cache of one sequence. `hidden_states` gets its layers in the order of their parts."""
        config = self.config
        caches = [part.new_cache(config.resolved_cache_dtype) for part in _parts(self)]
        if eviction := config.resolved_eviction:
            caches = [_evicting(cache, eviction.schedule) for cache in caches]
        for cache in (each for each in caches if isinstance(each, KVCache)):
            cache.configure(config.backend, config.attention_threshold if config.sparse_attention else None)
        return SequenceCache([cache for cache in caches if cache is not None], OpenBlock() if eviction else None)

    @cached_property
    def eviction_method(self) -> Eviction | None:
        """The method that `model.eviction` names."""
        return method_for(eviction) if (eviction := self.config.resolved_eviction) else None

    def evict(self, sequence: SequenceCache) -> None:
        """Drop the tokens that lose in the block which `sequence` has just read to its end."""
        config, method = self.config.resolved_eviction, self.eviction_method
        assert config is not None
        assert method is not None
        evict(self, method, config, sequence)

    def new_cache(self, capacity: int | None = None) -> Cache:
        """Return an empty cache for a batch. A `capacity` is the most tokens of a row, and is allocated at once."""
        return Cache(self.new_sequence(), capacity, self.config)

    def cache_size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """Return the bytes that one sequence of `context` tokens keeps, if the model computes in `dtype`."""
        return CacheSize.sum_of(layer.size(context, dtype) for layer in self.new_sequence().layers)

    def explain(self) -> str:
        """Say how a decoding step runs, and name each part that falls back to a slower way, with the reason."""
        return runner_for(self).explain()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Return the logits [B, T, V].

        Args:
            input_ids: [B, T].
            attention_mask: [B, T], 0 on padding.
            document_ids: [B, T]. A document ends where this changes.
            cache: what came before. The call advances it, and then records no gradient.
        """
        if cache is None:
            return self.head(scoring.uncached_states(self, input_ids, attention_mask, document_ids))
        # A caller of this method cannot name the phase, so one token a row after a prompt counts as decoded.
        phase = Phase.DECODE if any(cache.lengths) and input_ids.shape[-1:] == (1,) else Phase.PREFILL
        if phase is Phase.DECODE:
            self.config.check_decodable()
        with torch.no_grad(), cache.used_by(self.config):
            runner = runner_for(self, repeats=False)
            return self.head(advance(runner, cache, input_ids, attention_mask, document_ids, phase))

    def loss(
        self,
        input_ids: Tensor,
        targets: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        pasts: Sequence[int] = (),
        caches: Sequence[Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy and the number of its terms, without ever holding all logits.

        In training mode, its gradient also has that of the experts' or the indexer's own loss, once for each term.

        Args:
            input_ids, attention_mask, document_ids: [B, T], as in `forward`.
            targets: [B, T], already shifted: position t predicts targets[t]. -100 skips it.
            pasts, caches: for context parallelism: the tokens before each row, and each layer's way to them.
        """
        batch = scoring.ScoredBatch.of(self, input_ids, targets, attention_mask, document_ids)
        return scoring.loss(self, batch, pasts, caches)

    def token_losses(
        self,
        input_ids: Tensor,
        targets: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        as_decoded: bool = False,
    ) -> Tensor:
        """Return the terms of `loss`, [B, T], with 0 for those skipped.

        Args:
            input_ids, targets, attention_mask, document_ids: [B, T], as in `loss`.
            as_decoded: give what generation would for each row alone, with all that it approximates.
        """
        batch = scoring.ScoredBatch.of(self, input_ids, targets, attention_mask, document_ids)
        return scoring.token_losses(self, batch, as_decoded=as_decoded)

    def teacher_forced_states(
        self,
        input_ids: Tensor,
        targets: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the head's inputs [B * T, D] as if the targets were decoded, and the targets [B * T] that count.

        `input_ids`, `targets`, `attention_mask` and `document_ids` are [B, T], as in `loss`.
        """
        batch = scoring.ScoredBatch.of(self, input_ids, targets, attention_mask, document_ids)
        return scoring.teacher_forced_states(self, batch)

    @torch.no_grad()
    def prefill(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: Cache | None = None,
        *,
        progress: Callable[[int], object] | None = None,
    ) -> Tensor:
        """Read a prompt in chunks, and return the logits [B, V] of each row's last real token.

        Args:
            input_ids, attention_mask, document_ids: [B, T], as in `forward`.
            cache: what came before. The call advances it.
            progress: called with the size of each chunk once that is read.
        """
        cache = self.new_cache() if cache is None else cache
        with cache.used_by(self.config):
            runner = runner_for(self, repeats=False)
            return self.head(prefill(runner, cache, input_ids, attention_mask, document_ids, progress))

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 16,
        stop_at_eos: bool = False,
        *,
        stop_ids: Sequence[int] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Return the new ids [B, N]. A row that has stopped repeats its stop token until all rows have.

        Args:
            input_ids, attention_mask: the prompts, [B, T], as in `forward`.
            max_new_tokens: the most that N can be.
            stop_at_eos, stop_ids: stop at the config's `eos_token_ids`, and at these.
            temperature, top_k, top_p: sample, with these applied in this order. With none of them, decoding is greedy.
            seed: makes sampling repeatable.
            cache: what the prompts follow. It takes in all but each row's last new token, which is its stop token if
                it has stopped. So begin the next call with the last column of the result.
        """
        sampling = Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed})
        stops = [*stop_ids, *(self.config.eos_token_ids if stop_at_eos else ())]
        cache = self.new_cache() if cache is None else cache
        return generate(self, cache, input_ids, attention_mask, max_new_tokens, sampling, stops)

    def check_length(self, length: int, new_tokens: int = 0) -> None:
        """Refuse a prompt's `length` and `new_tokens` beyond the model's positions. Warn beyond its trained length."""
        needed, trained = length + max(new_tokens - 1, 0), self.config.trained_length  # the last new token is not read
        what = f"{length:,} tokens" + (f" of prompt and {new_tokens:,} new ones" if new_tokens else "")
        self.check_positions(needed, what)
        if trained is not None and needed > trained:
            message = f"{what} exceed the {trained:,} that this model was trained on. {self.config.ways_to_extend}"
            warnings.warn(message, LengthWarning, stacklevel=2)

    def check_positions(self, needed: int, what: str = "") -> None:
        """Refuse more positions than the model has. `what` names the `needed` tokens for the message."""
        if (limit := self.config.position_limit) is not None and needed > limit:
            what = what or f"{needed:,} tokens"
            raise ConfigError(f"{what} exceed this model's table of {limit:,} positions. {self.config.ways_to_extend}")


def _parts(module: nn.Module) -> list[Part]:
    return [each for _, each in module.named_modules(remove_duplicate=False) if isinstance(each, Part)]


def _evicting(cache: LayerCache | None, schedule: Schedule) -> LayerCache | None:
    if isinstance(cache, KVCache) and cache.groups[-1].window is None:
        return EvictingCache(cache.groups[0].heads, cache.head_dim, cache.dtype, schedule)
    return cache

"""The one interface through which training, evaluation, decoding and benchmarks use every family."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longctx import kernels
from longctx.config.arithmetic import ceil_div
from longctx.errors import ConfigError
from longctx.kernels.transfer import to_device, to_host
from longctx.models import head_losses
from longctx.models.cache import Cache, CacheSize, LayerCache
from longctx.models.config import CacheDtype, ModelConfig
from longctx.models.costs import Costs, StepReads
from longctx.models.decoding import decode
from longctx.models.inputs import check_inputs, check_shapes, check_vocabulary
from longctx.models.layers import LMHead
from longctx.models.layout import Layout, Phase, count_real
from longctx.models.sampling import Sampling
from longctx.models.splits import FlashAttnFormat, Splits
from longctx.system.hardware import DTYPES

# In a smaller chunk of a prompt, a GPU would be done with a layer before the host has launched the next.
_FEWEST_TOKENS_FOR_A_GPU = 8192


class LengthWarning(UserWarning):
    """A sequence is longer than any that the model was trained on."""


class LanguageModel(nn.Module, ABC):
    """A causal language model.

    `input_ids`, `attention_mask`, `document_ids` and `targets` are all [B, T]. The mask is 0 on padding, which may
    stand anywhere. A document ends where `document_ids` changes, and the next one sees nothing of it.
    """

    # Tokens that `prefill` reads at a time on a CPU; a GPU takes a multiple. This bounds its activations.
    prefill_chunk_size = 4096
    # The last tokens of a prompt that have to run every layer, where `fill_cache` only approximates a cache.
    exact_tail = 0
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
        """From `ids` [B, T], arranged as `layout` says, to the input of the head [B, T, D]. It advances `caches`."""

    @abstractmethod
    def layer_caches(self, dtype: CacheDtype = "auto") -> list[LayerCache]:
        """Empty caches, which keep keys and values in `dtype`. `hidden_states` gets them back in this order."""

    @abstractmethod
    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """The untrained parameter of this `name` and `shape`, drawn from `generator`."""

    @abstractmethod
    def costs(self, context: int) -> Costs:
        """The FLOPs and activations of a sequence of `context` tokens."""

    @abstractmethod
    def splits(self) -> Splits:
        """How the modules divide under tensor parallelism."""

    def flash_attn_format(self) -> FlashAttnFormat | None:
        """The model's names in flash-attn's GPT classes, if they can hold it."""
        return None

    def step_reads(self, batch: int) -> StepReads:
        """The shares of the weights and the cache that a decoding step of `batch` rows reads."""
        return StepReads()

    def mask_targets(
        self, targets: Tensor, attention_mask: Tensor | None = None, document_ids: Tensor | None = None
    ) -> Tensor:
        """`targets`, with -100 where this model scores none. They, `attention_mask` and `document_ids` are [B, T]."""
        return targets

    def fill_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Advance `caches` over `ids` [B, T] in `layout`, for tokens whose logits nobody wants."""
        self.hidden_states(ids, layout, caches)

    def prefill_boundaries(self, length: int) -> list[int]:
        """Where `prefill` cuts a prompt of this `length`. Every chunk but the last only fills the cache."""
        size = self.prefill_chunk_size
        if self.device.type == "cuda":
            size *= ceil_div(_FEWEST_TOKENS_FOR_A_GPU, size)
        return [] if self.config.depends_on_call_length else list(range(size, length, size))

    def adaptation_to(self, length: int) -> int:
        """What a prompt's length decides about its cache. Two prompts may share a prefix only if they agree in it."""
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

    def layers_in_order(self) -> list[nn.Module]:
        """The layers of all stacks, as a token passes them."""
        return [layer for module in self.modules() if isinstance(module, nn.ModuleList) for layer in module]

    def run_layers(self, layers: nn.ModuleList, x: Tensor, *shared: Any, caches: Sequence[Any] | None = None) -> Tensor:
        """Pass x [B, T, D] through `layers`. Each also gets the `shared` arguments, and its own of the `caches`."""
        recompute = self.config.activation_checkpointing and torch.is_grad_enabled()
        for index, layer in enumerate(layers):
            arguments = shared if caches is None else (*shared, caches[index])
            x = checkpoint(layer, x, *arguments, use_reentrant=False) if recompute else layer(x, *arguments)
        return x

    def new_cache(self, capacity: int | None = None) -> Cache:
        """An empty cache. With a `capacity` in tokens it allocates once; without, it grows."""
        return Cache(self.layer_caches(self.config.resolved_cache_dtype), capacity, self.config)

    def cache_size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """The bytes that one sequence of `context` tokens keeps, if the model computes in `dtype`."""
        sizes = (layer.size(context, dtype) for layer in self.new_cache().layers)
        return CacheSize(*map(sum, zip(*sizes, strict=True)))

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
        decoding = cache is not None and any(cache.lengths) and input_ids.shape[-1:] == (1,)
        phase = Phase.DECODE if decoding else Phase.PREFILL
        with torch.set_grad_enabled(torch.is_grad_enabled() and cache is None), self._using(cache):
            return self.head(self._hidden(input_ids, attention_mask, document_ids, cache, phase))

    def loss(
        self,
        input_ids: Tensor,
        targets: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy and the number of its terms, without ever holding all logits.

        Args:
            input_ids, attention_mask, document_ids: [B, T], as in `forward`.
            targets: [B, T], already shifted: position t predicts targets[t]. -100 skips it.
            cache: for context parallelism, whose caches pass gradients on.
        """
        targets, attention_mask, document_ids = self._scored(input_ids, targets, attention_mask, document_ids)
        count = to_device((targets != kernels.IGNORE).sum(), input_ids.device)
        with self._using(cache):
            hidden = self._hidden(input_ids, attention_mask, document_ids, cache, targets=targets).flatten(0, 1)
            return head_losses.loss_sum(self.head, hidden, targets, self.config.vocab), count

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
            as_decoded: give what decoding each row alone would. It matters under sparsity or `cache_dtype`.
        """
        targets, attention_mask, document_ids = self._scored(input_ids, targets, attention_mask, document_ids)
        phase = Phase.TEACHER_FORCED if as_decoded else Phase.PREFILL
        needs_cache = as_decoded and self.config.resolved_cache_dtype != "auto"
        with torch.set_grad_enabled(torch.is_grad_enabled() and not needs_cache):
            hidden = self._hidden(input_ids, attention_mask, document_ids, None, phase).flatten(0, 1)
        return head_losses.token_losses(self.head, hidden, targets, self.config.vocab).view(input_ids.shape)

    def teacher_forced_states(
        self, input_ids: Tensor, targets: Tensor, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The head's inputs [B * T, D] as if each row's targets were decoded, and the targets [B * T] that count.

        `input_ids`, `targets` and `attention_mask` are [B, T], as in `loss`.
        """
        targets, attention_mask, _ = self._scored(input_ids, targets, attention_mask, None)
        hidden = self._hidden(input_ids, attention_mask, None, None, Phase.TEACHER_FORCED, targets)
        return hidden.flatten(0, 1), to_device(targets, hidden.device)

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
        with self._using(cache):
            for size, hidden in self.prefill_chunks(input_ids, attention_mask, document_ids, cache=cache):
                last = None if hidden is None else hidden[:, -1]
                if progress is not None:
                    progress(size)
            return self.head(last)

    @torch.no_grad()
    def prefill_chunks(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        *,
        cache: Cache,
        cuts: Iterable[int] = (),
        all_layers: bool = False,
    ) -> Iterator[tuple[int, Tensor | None]]:
        """`prefill`, a chunk at a time. Yield its size, and the head's input [B, size, D] unless it was only filled.

        Args:
            input_ids, attention_mask, document_ids, cache: as in `prefill`.
            cuts: columns at which to pause as well. They change nothing but the rounding, so they are not taken if
                the model depends on a call's length.
            all_layers: give the head's input for every chunk.
        """
        check_inputs(input_ids, attention_mask, document_ids, self.config.vocab)
        counts = count_real(input_ids, attention_mask)
        width = max(*counts, 1)
        longest = max(cache.lengths_after(counts))
        if document_ids is None:  # refuse now, not halfway through
            reach = max(past + count for past, count in zip(cache.positions or [0] * len(counts), counts, strict=True))
            self._check_positions(reach, f"{reach:,} tokens")
        cache.reserve(longest)

        inputs = [input_ids, attention_mask, document_ids]
        if attention_mask is not None:  # with the padding in front, every row ends in the last column
            order = attention_mask.bool().argsort(dim=1, stable=True)[:, -width:]
            inputs = [None if x is None else x.gather(1, order) for x in inputs]
        boundaries = self.prefill_boundaries(width)
        filled = 0 if all_layers else max(boundaries, default=0)
        pauses = () if self.config.depends_on_call_length else (cut for cut in cuts if 0 < cut < width)
        for start, stop in pairwise(sorted({0, *boundaries, *pauses, width})):
            ids, mask, documents = (None if x is None else x[:, start:stop] for x in inputs)
            assert ids is not None
            upcoming, hidden = [width - stop] * len(ids), None
            if (names := inputs[2]) is not None:
                upcoming = (names[:, stop:] == names[:, stop - 1, None]).cumprod(1).sum(1).tolist()
            with self._using(cache):
                layout = self._layout(ids, mask, documents, cache, Phase.PREFILL)
                layout = replace(layout, upcoming=upcoming if stop < width else ())
                if stop <= filled:
                    self.fill_cache(_real_ids(ids, layout), layout, cache.layers)
                else:
                    hidden = layout.restore(self.hidden_states(_real_ids(ids, layout), layout, cache.layers))
                layout.advance(cache, documents)
            yield stop - start, hidden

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
        stops = input_ids.new_tensor([*stop_ids, *(self.config.eos_token_ids if stop_at_eos else ())])
        tokens: list[Tensor] = []
        kept = None if cache is None else stops  # masking costs time, and only a cache that outlasts the call needs it
        steps = decode(self, input_ids, attention_mask, max_new_tokens, sampling=sampling, cache=cache, stops=kept)
        with self._using(cache):
            for token in steps:
                tokens.append(tokens[-1].where(torch.isin(tokens[-1], stops), token) if tokens else token)
                if kept is None and torch.isin(tokens[-1], stops).all():  # with them, `decode` ends by itself
                    break
        return torch.stack(tokens, 1) if tokens else input_ids[:, :0]

    def check_length(self, length: int, new_tokens: int = 0) -> None:
        """Refuse a prompt's `length` and `new_tokens` beyond the model's positions. Warn beyond its trained length."""
        needed, trained = length + max(new_tokens - 1, 0), self.config.trained_length  # the last new token is not read
        what = f"{length:,} tokens" + (f" of prompt and {new_tokens:,} new ones" if new_tokens else "")
        self._check_positions(needed, what)
        if trained is not None and needed > trained:
            message = f"{what} exceed the {trained:,} that this model was trained on. {self.config.ways_to_extend}"
            warnings.warn(message, LengthWarning, stacklevel=2)

    def _check_positions(self, needed: int, what: str) -> None:
        limit = self.config.position_limit
        if limit is not None and needed > limit:
            raise ConfigError(f"{what} exceed this model's table of {limit:,} positions. {self.config.ways_to_extend}")

    def _using(self, cache: Cache | None) -> AbstractContextManager[None]:
        return nullcontext() if cache is None else cache.used_by(self.config)

    def _hidden(
        self,
        ids: Tensor,
        attention_mask: Tensor | None,
        document_ids: Tensor | None,
        cache: Cache | None = None,
        phase: Phase = Phase.PREFILL,
        targets: Tensor | None = None,
    ) -> Tensor:
        check_inputs(ids, attention_mask, document_ids, self.config.vocab)
        attention_mask, document_ids = to_host(attention_mask, document_ids)
        if phase is not Phase.PREFILL:
            self.config.check_decodable()
        if phase is Phase.TEACHER_FORCED and self.config.resolved_cache_dtype != "auto":
            cache = self.new_cache()  # its rounding is part of decoding
        layout = self._layout(ids, attention_mask, document_ids, cache, phase)
        if targets is not None:
            scored = layout.arrange(targets.view(ids.shape) != kernels.IGNORE)
            layout = replace(layout, first_targets=scored.byte().argmax(1, keepdim=True))
        hidden = self.hidden_states(_real_ids(ids, layout), layout, None if cache is None else cache.layers)
        if cache is not None:
            layout.advance(cache, document_ids)
        return layout.restore(hidden)

    def _layout(
        self, ids: Tensor, mask: Tensor | None, documents: Tensor | None, cache: Cache | None, phase: Phase
    ) -> Layout:
        layout = Layout.of(ids, mask, documents, cache, phase)
        self._check_positions(layout.longest, f"{layout.longest:,} tokens")
        if cache is not None:  # every check has passed, and the layers come next
            cache.begin_write()
        return layout

    def _scored(
        self, ids: Tensor, targets: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The targets [B * T] that count, the mask and the documents, on the host. One copy fetches all three."""
        check_shapes(ids, targets=targets, attention_mask=attention_mask, document_ids=document_ids)
        given, attention_mask, document_ids = to_host(targets, attention_mask, document_ids)
        assert given is not None
        targets = self.mask_targets(given, attention_mask, document_ids)
        if attention_mask is not None:
            targets = targets.masked_fill(attention_mask == 0, kernels.IGNORE)
        check_vocabulary("targets", targets * (targets != kernels.IGNORE), self.config.vocab)
        return targets.flatten().long(), attention_mask, document_ids


def _real_ids(ids: Tensor, layout: Layout) -> Tensor:
    """Padding may hold any number, so it is read as id 0."""
    return ids if layout.real is None else layout.arrange(ids) * layout.real

"""One decoder for every Llama-style architecture. Parameters have the names that transformers gives them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.cache import SharedKV
from longctx.kernels.blocks import FusedEnds
from longctx.layout import Layout
from longctx.models.base import LanguageModel
from longctx.models.costs import Costs, StepReads
from longctx.models.eviction.learned import SCORER, KeyScorer
from longctx.models.layers import (
    Attention,
    Embedding,
    LMHead,
    PerLayerEmbedding,
    Rotations,
    rotation_at,
)
from longctx.models.llama.compression_config import FILL
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.frequencies import rotary_frequencies
from longctx.models.llama.layers import decoder_layers, norm
from longctx.models.llama.predicted_kv import PredictingAttention
from longctx.models.matrices import experts, projections
from longctx.runtime.fusion import NotFusable, fused_form

_INIT_STD = 0.02


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig, attention_class: type[Attention]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab, config.dim)
        self.layers, self.norm = decoder_layers(config, attention_class), norm(config)
        self.per_layer: PerLayerEmbedding | None = None
        if width := config.per_layer_input_dim:
            sizes = config.vocab, config.dim, config.n_layers, width
            self.per_layer = PerLayerEmbedding(*sizes, config.norm_eps, config.backend)


class Llama(LanguageModel):
    embedding_name, head_name = "model.embed_tokens", "lm_head"
    attention_class: ClassVar[type[Attention]] = Attention
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config, self._kv_sources = config, config.kv_sources
        self._first_skipped = min(config.first_predicted_layer, config.first_shared_kv_layer)  # by `write_cache`
        if config.compression and config.compression.split:
            # A document's first tokens have huge activations, which no fit predicts.
            self.exact_start, self.exact_tail = config.compression.sinks, config.compression.tail
            self.predicts_kv = True
        elif config.n_shared_kv_layers:
            self.exact_tail = 1
        self.model = Decoder(config, self.attention_class)
        self.lm_head = LMHead(config.dim, config.vocab, config.backend)
        self.lm_head.softcap = config.logit_softcap
        if config.compression and config.compression.keep:
            sizes = config.n_layers, config.kv_heads, config.resolved_head_dim, config.compression.scorer_dim
            self.add_module(SCORER, KeyScorer(*sizes))
        self.tie_weights()
        self.reread_length = config.unscaled_length if config.rope_method == "longrope" else None
        ropes = {spec.rope for spec in config.attention_specs if spec.rope is not None}
        with torch.device("cpu"):  # the model may be built on the meta device
            self._frequencies = {rope: rotary_frequencies(config, 0, *rope) for rope in ropes}

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        x, layout = self._embed(ids, layout)
        caches = self._with_shared_kv(caches) if self._kv_sources else caches
        return self.head_input(self.run_layers(self.model.layers, x, layout, self.rotations(layout, x), caches))

    def write_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Skip the upper layers. Their keys and values are those of lower ones, or are predicted."""
        (x, layout), split = self._embed(ids, layout), self._first_skipped
        rotations = self.rotations(layout, x)
        x = self.run_layers(self.model.layers[:split], x, layout, rotations, caches)
        if self.predicts_kv:
            normed = kernels.rms_norm(x, None, self.config.norm_eps, self.config.backend)
            attentions = [each for each in self.model.layers.modules() if isinstance(each, PredictingAttention)]
            for attention, cache in zip(attentions, caches[split:], strict=True):
                attention.cache_predictions(normed, layout, rotations, cache)

    def token_tables(self) -> list[nn.Embedding]:
        return [self.embedding, *([] if self.model.per_layer is None else [self.model.per_layer.embed_tokens])]

    def scale_input(self, embedded: Tensor) -> Tensor:
        config, x = self.config, embedded.to(self.compute_dtype)
        if config.scale_embeddings:
            x = x * torch.tensor(config.dim**0.5, dtype=x.dtype)  # Gemma was trained with the factor rounded
        return x if config.embedding_multiplier == 1 else x * config.embedding_multiplier

    def head_input(self, x: Tensor) -> Tensor:
        """Return the normed stream. The head has no bias, so dividing its input divides the logits."""
        x = self.model.norm(x)
        return x if self.config.logits_scaling == 1 else x / self.config.logits_scaling

    def fused_form(self) -> FusedEnds:
        """With `rotations`, this is all that a decoding step needs besides the layers."""
        config = self.config
        if config.depends_on_call_length or self.model.per_layer is not None:
            raise NotFusable(self, "computes more than an embedding before its layers")
        multiplier = config.embedding_multiplier * (config.dim**0.5 if config.scale_embeddings else 1)
        return FusedEnds(fused_form(self.embedding), multiplier, fused_form(self.model.norm), 1 / config.logits_scaling)

    def rotations(self, layout: Layout, like: Tensor) -> Rotations:
        config, rotations = self.config, Rotations()
        for rope, (frequencies, magnitude) in self._frequencies.items():
            if config.depends_on_call_length:
                frequencies, magnitude = rotary_frequencies(config, layout.longest, *rope)
            rotations[rope] = rotation_at(
                layout.positions,
                frequencies,
                like,
                interleaved=False,
                backend=config.backend,
                magnitude=magnitude,
                constant=not config.depends_on_call_length,
            )
        return rotations

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") or self.config.unit_offset_norms else torch.ones(shape)
        return torch.empty(shape).normal_(std=_INIT_STD, generator=generator)

    def costs(self, context: int) -> Costs:
        upper = tuple(f"model.layers.{index}." for index in range(self._first_skipped, self.config.n_layers))
        skipped = (each for each in self.model.layers[self._first_skipped :].modules() if isinstance(each, Attention))
        return replace(
            super().costs(context),
            prefill_skips=tuple(name for name in (*projections(self), *experts(self)) if name.startswith(upper)),
            prefill_skipped_flops=sum(attention.costs(context).mixing_flops for attention in skipped),
        )

    def step_reads(self, batch: int) -> StepReads:
        shares = dict.fromkeys((name for name, _ in self.named_modules() if FILL in name), 0.0)
        for name, module in experts(self).items():  # as if each row chose by itself, at random
            shares[name] = 1 - (1 - module.active_share) ** batch
        return StepReads(shares)

    def _embed(self, ids: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        x, per_layer = self.scale_input(self.model.embed_tokens(ids)), self.model.per_layer
        return x, layout if per_layer is None else replace(layout, layer_inputs=per_layer(ids, x))

    def _with_shared_kv(self, caches: Sequence[Any] | None) -> list[Any]:
        """Return an item for every layer, from the caches of those that have one."""
        own = list(caches or [None] * self._first_skipped)
        shared = {source: SharedKV(own[source]) for source in self._kv_sources}
        return [shared.get(layer, cache) for layer, cache in enumerate(own)] + [shared[n] for n in self._kv_sources]

"""One decoder for every Llama-style architecture. Parameters have the names that transformers gives them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels.transfer import constant_on
from longctx.layout import Layout
from longctx.models.base import LanguageModel
from longctx.models.costs import Costs, StepReads
from longctx.models.layers import (
    Attention,
    Branch,
    DecoderLayer,
    Embedding,
    GatedMlp,
    LMHead,
    RMSNorm,
    Rotations,
    rotation_at,
)
from longctx.models.llama.compression_config import FILL
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.frequencies import rotary_frequencies
from longctx.models.llama.predicted_kv import PredictingAttention
from longctx.models.lora import projections

_INIT_STD = 0.02
_PRE_NORMS = Branch("input_layernorm", "self_attn"), Branch("post_attention_layernorm", "mlp")
_BOTH_NORMS = (
    Branch("input_layernorm", "self_attn", "post_attention_layernorm"),
    Branch("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
)


def _norm(config: LlamaConfig) -> RMSNorm:
    return RMSNorm(config.dim, config.norm_eps, config.backend, config.norm_offset)


def _layer(config: LlamaConfig, attention: Attention) -> DecoderLayer:
    mlp = GatedMlp(config.dim, config.hidden_dim, config.backend, activation=config.activation, bias=config.mlp_bias)
    modules = {"input_layernorm": _norm(config), "self_attn": attention}
    modules |= {"post_attention_layernorm": _norm(config), "mlp": mlp}
    if config.post_norms:
        modules |= {"pre_feedforward_layernorm": _norm(config), "post_feedforward_layernorm": _norm(config)}
    branches = _BOTH_NORMS if config.post_norms else _PRE_NORMS
    return DecoderLayer(config.dim, modules, *branches, multiplier=config.residual_multiplier)


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig, attentions: Sequence[Attention]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab, config.dim)
        self.layers = nn.ModuleList(_layer(config, attention) for attention in attentions)
        self.norm = _norm(config)


class Llama(LanguageModel):
    embedding_name, head_name = "model.embed_tokens", "lm_head"
    attention_class: ClassVar[type[Attention]] = Attention
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config, self._first_predicted = config, config.n_layers
        if config.compression and config.compression.split:
            self._first_predicted, self.predicts_kv = config.compression.split, True
            # A document's first tokens have huge activations, which no fit predicts.
            self.exact_start, self.exact_tail = config.compression.sinks, config.compression.tail
        specs, options = config.attention_specs, {"bias": config.qkv_bias, "out_bias": config.out_bias}
        kinds = [self.attention_class if n < self._first_predicted else PredictingAttention for n in range(len(specs))]
        attentions = [
            kind(config.dim, spec, config.backend, out_name="o_proj", norm_offset=config.norm_offset, **options)
            for kind, spec in zip(kinds, specs, strict=True)
        ]
        for attention in attentions:
            if isinstance(attention, PredictingAttention):
                attention.add_predictors(config.dim)
        self.model = Decoder(config, attentions)
        self.lm_head = LMHead(config.dim, config.vocab, config.backend)
        self.tie_weights()
        self.reread_length = config.unscaled_length if config.rope_method == "longrope" else None
        self._ropes = {spec.rope for spec in specs if spec.rope is not None}

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        x = self.scale_input(self.model.embed_tokens(ids))
        return self.head_input(self.run_layers(self.model.layers, x, layout, self.rotations(layout, x), caches))

    def write_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Run the layers below the split, and cache the keys and values that are predicted for the others."""
        x, split = self.scale_input(self.model.embed_tokens(ids)), self._first_predicted
        rotations = self.rotations(layout, x)
        x = self.run_layers(self.model.layers[:split], x, layout, rotations, caches)
        normed = kernels.rms_norm(x, None, self.config.norm_eps, self.config.backend)
        attentions = [each for each in self.model.layers.modules() if isinstance(each, PredictingAttention)]
        for attention, cache in zip(attentions, caches[split:], strict=True):
            attention.cache_predictions(normed, layout, rotations, cache)

    def scale_input(self, embedded: Tensor) -> Tensor:
        config, x = self.config, embedded.to(self.compute_dtype)
        if config.scale_embeddings:
            x = x * torch.tensor(config.dim**0.5, dtype=x.dtype)  # Gemma was trained with the factor rounded
        return x if config.embedding_multiplier == 1 else x * config.embedding_multiplier

    def head_input(self, x: Tensor) -> Tensor:
        """Return the normed stream. The head has no bias, so dividing its input divides the logits."""
        x = self.model.norm(x)
        return x if self.config.logits_scaling == 1 else x / self.config.logits_scaling

    def rotations(self, layout: Layout, like: Tensor) -> Rotations:
        config, rotations = self.config, Rotations()
        for rope in self._ropes:
            frequencies, magnitude = rotary_frequencies(config, layout.longest, rope[0])
            if not config.depends_on_call_length:
                frequencies = constant_on(like.device, frequencies)
            rotations[rope] = rotation_at(
                layout.positions, frequencies, like, interleaved=False, backend=config.backend, magnitude=magnitude
            )
        return rotations

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") or self.config.unit_offset_norms else torch.ones(shape)
        return torch.empty(shape).normal_(std=_INIT_STD, generator=generator)

    def costs(self, context: int) -> Costs:
        upper = tuple(f"model.layers.{index}." for index in range(self._first_predicted, self.config.n_layers))
        skipped = (each for each in self.modules() if isinstance(each, PredictingAttention))
        return replace(
            super().costs(context),
            prefill_skips=tuple(name for name in projections(self) if name.startswith(upper)),
            prefill_skipped_flops=sum(attention.costs(context).mixing_flops for attention in skipped),
        )

    def step_reads(self, batch: int) -> StepReads:
        return StepReads(dict.fromkeys((name for name, _ in self.named_modules() if FILL in name), 0.0))

"""A self-decoder of fixed-size state, under a cross-decoder whose layers share one KV cache.

Parameters have the names of the authors' checkpoints.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.cache import CacheDtype, KVBatch, KVCache, SequenceCache
from longctx.kernels.kv import DenseKVView, KVView
from longctx.layout import Layout, Phase
from longctx.models.base import LanguageModel
from longctx.models.costs import Costs, StepReads
from longctx.models.layers import (
    Branch,
    DecoderLayer,
    Embedding,
    GatedMlp,
    Linear,
    LMHead,
    Part,
    RMSNorm,
    Rotation,
    Rotations,
    rotation_at,
    split_heads,
)
from longctx.models.splits import Splits, TensorParallelGroup, attention_splits
from longctx.models.yoco.config import SELF_MIXERS, YocoConfig
from longctx.models.yoco.indexer import Indexer, Teachers
from longctx.models.yoco.mixers import CrossAttention, cross_heads
from longctx.models.yoco.self_mixers import as_constructed, self_mixer

# With this factor, Scalable Softmax starts as the plain softmax does at about 30 tokens.
INITIAL_SOFTMAX_SCALE = 0.3


def _layer(config: YocoConfig, mixer: Part) -> DecoderLayer:
    modules = {
        "mixer_layer_norm": RMSNorm(config.dim, config.norm_eps, config.backend),
        "mixer": mixer,
        "final_layer_norm": RMSNorm(config.dim, config.norm_eps, config.backend),
        # Despite the names, SiLU acts on fc1.
        "ffn": GatedMlp(config.dim, config.hidden_dim, config.backend, names=("fc1", "gate", "fc2")),
    }
    return DecoderLayer(config.dim, modules, Branch("mixer_layer_norm", "mixer"), Branch("final_layer_norm", "ffn"))


class SelfDecoder(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_layer(config, self_mixer(config)) for _ in range(config.n_layers // 2))


class _Memory(NamedTuple):
    """What the cross-decoder may see."""

    shared: KVView
    index_keys: KVView | None = None
    index_input: Tensor | None = None  # of this call's tokens, for their index queries


class CrossDecoder(Part):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.spec, self.backend, self.tp_group = config.cross_spec, config.backend, TensorParallelGroup()
        self.kv_layer_norm = RMSNorm(config.dim, config.norm_eps, config.backend)
        self.k_proj = Linear(config.dim, config.cross_spec.kv_dim, config.backend)
        self.v_proj = Linear(config.dim, config.cross_spec.kv_dim, config.backend)
        self.layers = nn.ModuleList(_layer(config, CrossAttention(config)) for _ in range(config.n_layers // 2))
        self.indexer = Indexer(config, config.indexer) if config.indexer else None

    def remember(self, x: Tensor, layout: Layout, rotations: Rotations, caches: Sequence[KVBatch] | None) -> _Memory:
        """Project the self-decoder's output, and add it to `caches`: the shared one, and then any indexer's."""
        x = self.kv_layer_norm(x)
        keys = cross_heads(self.k_proj(x), self.spec, rotations, self.backend)
        values = split_heads(self.v_proj(x), self.spec.head_dim)
        if caches is None:
            shared: KVView = DenseKVView(keys, values, layout.rows(), self.spec.head_groups(self.tp_group))
        else:
            shared = caches[0].update(keys, values, layout)
        if self.indexer is None:
            return _Memory(shared)
        return _Memory(shared, self.indexer.keys(x, layout, rotations, caches[1] if caches else None), x)

    def new_cache(self, dtype: CacheDtype) -> KVCache:
        return KVCache(self.spec.head_groups(self.tp_group), self.spec.head_dim, dtype)

    def splits(self) -> Splits:
        return attention_splits(self.spec.n_heads, self.spec.n_kv_heads, out="out_proj")


class Yoco(LanguageModel):
    exact_tail, tail_phase = 1, Phase.DECODE  # a prompt's last token gives the first new one
    embedding_name, head_name = "embed_tokens", "output_projection"
    config: YocoConfig

    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config.vocab, config.dim)
        self.self_decoder = SelfDecoder(config)
        self.cross_decoder = CrossDecoder(config)
        self.layer_norm = RMSNorm(config.dim, config.norm_eps, config.backend)
        self.output_projection = LMHead(config.dim, config.vocab, config.backend)
        self.tie_weights()

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        x, memory, rotations = self._self_decode(ids, layout, caches)
        # No cross-decoder layer reads another token's state, so it can skip the tokens before the first target.
        first_targets = layout.first_targets if caches is None and layout.rows() is None else None
        if skipped := 0 if first_targets is None else int(first_targets.min()):
            x, layout = x[:, skipped:], replace(layout, positions=layout.positions[:, skipped:])
            rotations = {key: replace(each, freqs_cis=each.freqs_cis[:, skipped:]) for key, each in rotations.items()}
        x = self.layer_norm(self._cross_decode(x, layout, rotations, memory))
        return F.pad(x, (0, 0, skipped, 0)) if skipped else x

    def write_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Skip the cross-decoder, which writes to no cache. That makes prefill linear in the length."""
        self._self_decode(ids, layout, caches)

    def new_sequence(self) -> SequenceCache:
        """Each pass through the self-decoder has states of its own. The cross-decoder's caches come last."""
        sequence, depth = super().new_sequence(), len(self.self_decoder.layers)
        for _ in range(1, self.config.self_loops):
            sequence.layers[:0] = super().new_sequence().layers[:depth]
        return sequence

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        config = self.config
        within_mixer = name.partition(".mixer.")[2] if name.startswith("self_decoder") else ""
        is_drawn_here = isinstance(self.get_submodule(name.rpartition(".")[0]), Linear)  # its constructor draws nothing
        if within_mixer and config.self_mixer not in SELF_MIXERS and not is_drawn_here:
            return as_constructed(config, within_mixer, generator)
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.full(shape, INITIAL_SOFTMAX_SCALE if name.endswith("softmax_scale") else 1.0)
        fan_out, fan_in = shape
        if name == "embed_tokens.weight":
            return torch.empty(shape).normal_(std=fan_in**-0.5, generator=generator)
        bound = fan_in**-0.5
        if within_mixer and config.self_mixer == "retention" and config.sliding_window is None:
            gain = 0.5 if "out_proj" in name else 2**-2.5
            bound = gain * (6 / (fan_in + fan_out)) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def costs(self, context: int) -> Costs:
        def flops_in(module: nn.Module) -> float:
            return sum(each.costs(context).mixing_flops for each in module.modules() if isinstance(each, Part))

        once, depth, loops = super().costs(context), len(self.self_decoder.layers), self.config.self_loops
        return replace(
            once,
            mixing_flops=loops * flops_in(self.self_decoder) + flops_in(self.cross_decoder),
            activations=once.activations[:depth] * loops + once.activations[depth:],
            prefill_skips=("cross_decoder.layers.", "cross_decoder.indexer.q_proj"),
            prefill_skipped_flops=flops_in(self.cross_decoder),
            repeats={"self_decoder.": loops},
        )

    def step_reads(self, batch: int) -> StepReads:
        if indexer := self.config.indexer:  # its keys, and next to nothing else
            return StepReads(cache=0.5 * indexer.dim / (indexer.dim + self.config.cross_spec.kv_dim))
        return StepReads(cache=0.5 if self.config.attend_top_k else 1)  # all keys, and next to no values

    def _self_decode(
        self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None
    ) -> tuple[Tensor, _Memory, Rotations]:
        config, layers = self.config, self.self_decoder.layers
        x = self.embed_tokens(ids).to(self.compute_dtype) * config.dim**0.5
        rotations = {(config.rope_theta, width): self._rotation(layout, width, x) for width in config.rotated_widths}
        for _ in range(config.self_loops):
            x = self.run_layers(layers, x, layout, rotations, caches)
            caches = caches and caches[len(layers) :]
        return x, self.cross_decoder.remember(x, layout, rotations, caches), rotations

    def _cross_decode(self, x: Tensor, layout: Layout, rotations: Rotations, memory: _Memory) -> Tensor:
        (shared, index, normed), layers, indexer = memory, self.cross_decoder.layers, self.cross_decoder.indexer
        if indexer is None or index is None or normed is None:
            return self.run_layers(layers, x, layout, rotations, [shared] * len(layers))
        chosen, queries = indexer(normed[:, -x.shape[1] :], rotations, shared, index)
        if layout.extra_losses is None or layout.scored is None:
            return self.run_layers(layers, x, layout, rotations, [chosen] * len(layers))
        teachers, scored = Teachers(chosen), layout.scored[:, -x.shape[1] :]
        out = self.run_layers(layers, x, layout, rotations, [teachers] * len(layers))
        layout.extra_losses.append(indexer.distillation_loss(queries, teachers, shared, index, scored))
        return out

    def _rotation(self, layout: Layout, head_dim: int, like: Tensor) -> Rotation:
        # Unlike the usual RoPE, the exponents reach 1: the slowest frequency is exactly 1 / theta.
        frequencies = self.config.rope_theta ** -torch.linspace(0, 1, head_dim // 2, dtype=torch.float64)
        return rotation_at(layout.positions, frequencies, like, interleaved=True, backend=self.config.backend)

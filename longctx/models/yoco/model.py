"""A self-decoder of fixed-size state, under a cross-decoder whose layers share one KV cache.

Parameters have the names of the authors' checkpoints.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels.transfer import constant_on
from longctx.models.base import LanguageModel
from longctx.models.cache import KVCache, KVView, LayerCache, RecurrentState
from longctx.models.config import CacheDtype
from longctx.models.costs import Costs, StepReads
from longctx.models.fused import Block, run_fused
from longctx.models.layers import Embedding, Linear, LMHead, RMSNorm, split_heads
from longctx.models.layout import Layout, Phase
from longctx.models.rope import Rotation, rotation_at
from longctx.models.splits import ParallelStyle, Split, Splits, attention_splits, mlp_splits, vocabulary_splits
from longctx.models.yoco.config import YocoConfig
from longctx.models.yoco.costs import yoco_costs
from longctx.models.yoco.mixers import CrossAttention, GatedRetention, WindowAttention, cross_heads

# With this factor, Scalable Softmax starts as the plain softmax does at about 30 tokens.
INITIAL_SOFTMAX_SCALE = 0.3


class FeedForward(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.backend = config.backend
        self.fc1 = Linear(config.dim, config.hidden_dim, config.backend)
        self.gate = Linear(config.dim, config.hidden_dim, config.backend)
        self.fc2 = Linear(config.hidden_dim, config.dim, config.backend)

    def forward(self, x: Tensor) -> Tensor:
        # Despite the names, SiLU acts on fc1.
        return self.fc2(kernels.swiglu(self.fc1(x), self.gate(x), self.backend))


class Layer(nn.Module):
    def __init__(self, config: YocoConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer_layer_norm = RMSNorm(config.dim, config.norm_eps, config.backend)
        self.mixer = mixer
        self.final_layer_norm = RMSNorm(config.dim, config.norm_eps, config.backend)
        self.ffn = FeedForward(config)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.mixer(self.mixer_layer_norm(x), *context)
        fused = run_fused(self, self._mlp_block, x)
        return x + self.ffn(self.final_layer_norm(x)) if fused is None else fused

    def _mlp_block(self) -> list[Block] | None:
        ffn = self.ffn
        return [Block(self.final_layer_norm, (ffn.fc1, ffn.gate, ffn.fc2))] if type(ffn) is FeedForward else None


class SelfDecoder(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        mixer = GatedRetention if config.sliding_window is None else WindowAttention
        self.layers = nn.ModuleList(Layer(config, mixer(config)) for _ in range(config.n_layers // 2))


class CrossDecoder(nn.Module):
    def __init__(self, config: YocoConfig) -> None:
        super().__init__()
        self.spec, self.backend = config.cross_spec, config.backend
        self.kv_layer_norm = RMSNorm(config.dim, config.norm_eps, config.backend)
        self.k_proj = Linear(config.dim, config.cross_spec.kv_dim, config.backend)
        self.v_proj = Linear(config.dim, config.cross_spec.kv_dim, config.backend)
        self.layers = nn.ModuleList(Layer(config, CrossAttention(config)) for _ in range(config.n_layers // 2))

    def project_kv(self, x: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | None) -> KVView:
        x = self.kv_layer_norm(x)
        keys = cross_heads(self.k_proj(x), self.spec, rotation, self.backend)
        values = split_heads(self.v_proj(x), self.spec.head_dim)
        return KVView(keys, values, layout.rows()) if cache is None else cache.update(keys, values, layout)


class Yoco(LanguageModel):
    # Activations of this many tokens stay in a CPU's cache, and retention loses nothing by small chunks.
    prefill_chunk_size = 1024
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
        x, shared, rotation = self._self_decode(ids, layout, caches)
        # No cross-decoder layer reads another token's state, so it can skip the tokens before the first target.
        skipped = 0 if layout.first_targets is None or shared.rows is not None else int(layout.first_targets.min())
        positions = layout.positions
        if skipped:
            x, positions = x[:, skipped:], positions[:, skipped:]
            rotation = rotation and replace(rotation, freqs_cis=rotation.freqs_cis[:, skipped:])
        # The last token of a prompt is a call of its own, and gives the first new one, so it counts as decoded.
        as_decoded = layout.phase is not Phase.PREFILL or (ids.shape[1] == 1 and not torch.is_grad_enabled())
        top_k = self.config.attend_top_k if as_decoded else None
        x = self.layer_norm(self.run_layers(self.cross_decoder.layers, x, shared, positions, rotation, top_k))
        return F.pad(x, (0, 0, skipped, 0)) if skipped else x

    def fill_cache(self, ids: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """The cross-decoder writes to no cache, so a prompt skips it. That makes prefill linear in the length."""
        self._self_decode(ids, layout, caches)

    def prefill_boundaries(self, length: int) -> list[int]:
        return [*super().prefill_boundaries(length - 1), length - 1] if length > 1 else []

    def layer_caches(self, dtype: CacheDtype = "auto") -> list[LayerCache]:
        config = self.config
        spec, entries = config.window_spec, config.dim * config.self_head_dim
        own = (KVCache(spec, dtype) if spec.window else RecurrentState(entries) for _ in self.self_decoder.layers)
        return [*own, KVCache(config.cross_spec, dtype)]

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, INITIAL_SOFTMAX_SCALE if name.endswith("softmax_scale") else 1.0)
        fan_out, fan_in = shape
        if name == "embed_tokens.weight":
            return torch.empty(shape).normal_(std=fan_in**-0.5, generator=generator)
        bound = fan_in**-0.5
        if self.config.sliding_window is None and name.startswith("self_decoder") and ".mixer." in name:
            gain = 0.5 if "out_proj" in name else 2**-2.5
            bound = gain * (6 / (fan_in + fan_out)) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def splits(self) -> Splits:
        config, own = self.config, "self_decoder.layers.*.mixer"
        heads, kv_heads = config.n_attn_heads, config.n_attn_kv_heads or config.n_attn_heads
        into = Split(ParallelStyle.COLWISE, config.n_self_heads, "heads")
        return (
            {f"{own}.{x}_proj": into for x in ("q", "k", "v", "g", "gt")}
            | {f"{own}.out_proj": Split(ParallelStyle.ROWWISE, config.n_self_heads, "heads")}
            | attention_splits("cross_decoder*", heads, kv_heads, out="out_proj")
            | mlp_splits(config.hidden_dim, into=("*.ffn.fc1", "*.ffn.gate"), out="*.ffn.fc2")
            | vocabulary_splits(config.vocab, self.embedding_name, self.head_name)
        )

    def costs(self, context: int) -> Costs:
        return yoco_costs(self.config, context)

    def step_reads(self, batch: int) -> StepReads:
        return StepReads(cache=0.5 if self.config.attend_top_k else 1)  # all keys, and next to no values

    def _self_decode(
        self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None
    ) -> tuple[Tensor, KVView, Rotation | None]:
        config = self.config
        x = self.embed_tokens(ids).to(self.compute_dtype) * config.dim**0.5
        widths = {config.self_head_dim, config.cross_head_dim} if config.cross_rope else {config.self_head_dim}
        rotations = {width: self._rotation(layout, width, x) for width in widths}
        x = self.run_layers(self.self_decoder.layers, x, layout, rotations[config.self_head_dim], caches=caches)
        rotation = rotations[config.cross_head_dim] if config.cross_rope else None
        return x, self.cross_decoder.project_kv(x, layout, rotation, caches[-1] if caches else None), rotation

    def _rotation(self, layout: Layout, head_dim: int, like: Tensor) -> Rotation:
        # Unlike the usual RoPE, the exponents reach 1: the slowest frequency is exactly 1 / theta.
        frequencies = self.config.rope_theta ** -torch.linspace(0, 1, head_dim // 2, dtype=torch.float64)
        frequencies = constant_on(like.device, frequencies)
        return rotation_at(layout.positions, frequencies, like, interleaved=True, backend=self.config.backend)

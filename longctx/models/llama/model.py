"""One decoder for every Llama-style architecture. Parameters have the names that transformers gives them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx import kernels
from longctx.kernels.transfer import constant_on
from longctx.models.attention import SelfAttention
from longctx.models.attention_spec import AttentionSpec
from longctx.models.base import LanguageModel
from longctx.models.cache import KVCache, LayerCache
from longctx.models.config import CacheDtype
from longctx.models.costs import Costs, attention_flops
from longctx.models.fused import Block, run_fused
from longctx.models.layers import Embedding, Linear, LMHead, RMSNorm
from longctx.models.layout import Layout
from longctx.models.llama.config import LlamaConfig
from longctx.models.llama.frequencies import rotary_frequencies
from longctx.models.rope import Rotation, Rotations, rotation_at
from longctx.models.splits import Splits, attention_splits, mlp_splits, vocabulary_splits

_INIT_STD = 0.02


def _norm(config: LlamaConfig) -> RMSNorm:
    return RMSNorm(config.dim, config.norm_eps, config.backend, config.norm_offset)


class Attention(SelfAttention):
    def __init__(self, config: LlamaConfig, spec: AttentionSpec) -> None:
        super().__init__(config.dim, spec, config.backend, bias=config.qkv_bias, norm_offset=config.norm_offset)
        self.o_proj = Linear(spec.q_dim, config.dim, config.backend, config.out_bias)

    def forward(self, x: Tensor, layout: Layout, rotation: Rotation | None, cache: KVCache | None) -> Tensor:
        return self.o_proj(self.attend(x, layout, rotation, cache))


class Mlp(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.backend, self.activation = config.backend, config.activation
        self.gate_proj = Linear(config.dim, config.hidden_dim, config.backend, config.mlp_bias)
        self.up_proj = Linear(config.dim, config.hidden_dim, config.backend, config.mlp_bias)
        self.down_proj = Linear(config.hidden_dim, config.dim, config.backend, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if self.activation == "gelu_tanh":
            return self.down_proj(F.gelu(gate, approximate="tanh") * up)
        return self.down_proj(kernels.swiglu(gate, up, self.backend))


class Layer(nn.Module):
    """With `post_norms`, `post_attention_layernorm` is on the attention's output. Without, it is on the MLP's input."""

    attention_class: ClassVar[type[Attention]] = Attention

    def __init__(self, config: LlamaConfig, spec: AttentionSpec) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = self.attention_class(config, spec)
        self.post_attention_layernorm = _norm(config)
        self.mlp = Mlp(config)
        self.post_norms, self.rope_theta = config.post_norms, spec.rope_theta
        if config.post_norms:
            self.pre_feedforward_layernorm = _norm(config)
            self.post_feedforward_layernorm = _norm(config)

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, cache: KVCache | None = None) -> Tensor:
        rotation = rotations.get(self.rope_theta)
        attended = self.self_attn(self.input_layernorm(x), layout, rotation, cache)
        if not self.post_norms:
            x = x + attended
            return x + self.mlp(self.post_attention_layernorm(x))
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))

    def blocks(self) -> list[Block] | None:
        """`forward` as the fused step takes it, unless a part has been replaced."""
        attention, mlp = self.self_attn, self.mlp
        is_plain = type(attention) is self.attention_class and type(mlp) is Mlp
        if not is_plain or type(self).forward is not Layer.forward:
            return None
        norms: list[Any] = [None, self.post_attention_layernorm, None]
        if self.post_norms:
            norms = [self.post_attention_layernorm, self.pre_feedforward_layernorm, self.post_feedforward_layernorm]
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        return [
            Block(self.input_layernorm, projections, attention, norm_after=norms[0]),
            Block(norms[1], (mlp.gate_proj, mlp.up_proj, mlp.down_proj), None, mlp.activation, norms[2]),
        ]


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab, config.dim)
        self.layers = nn.ModuleList(Layer(config, spec) for spec in config.attention_specs)
        self.norm = _norm(config)


class Llama(LanguageModel):
    embedding_name, head_name = "model.embed_tokens", "lm_head"
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self.lm_head = LMHead(config.dim, config.vocab, config.backend)
        self.tie_weights()
        self.reread_length = config.unscaled_length if config.rope_method == "longrope" else None
        self._thetas = {spec.rope_theta for spec in config.attention_specs} - {None}

    def embed(self, ids: Tensor) -> Tensor:
        x = self.model.embed_tokens(ids).to(self.compute_dtype)
        if self.config.scale_embeddings:
            x = x * torch.tensor(self.config.dim**0.5, dtype=x.dtype)  # Gemma was trained with the factor rounded
        return x

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        x = self.embed(ids)
        return self.model.norm(self.run_decoder(x, layout, self.rotations(layout, x), caches))

    def run_decoder(self, x: Tensor, layout: Layout, rotations: Rotations, caches: Sequence[Any] | None) -> Tensor:
        """All layers, in one kernel where that can be."""
        layers = self.model.layers
        if caches is not None:
            out = run_fused(layers, self._blocks, x, layout, rotations, caches[: len(layers)])
            if out is not None:
                return out
        return self.run_layers(layers, x, layout, rotations, caches=caches)

    def _blocks(self) -> list[Block] | None:
        parts = [layer.blocks() if isinstance(layer, Layer) else None for layer in self.model.layers]
        return None if None in parts else [block for part in parts for block in part or ()]

    def rotations(self, layout: Layout, like: Tensor) -> Rotations:
        rotate = partial(rotation_at, layout.positions, like=like, interleaved=False, backend=self.config.backend)
        rotations = Rotations()
        for theta in self._thetas:
            frequencies, magnitude = rotary_frequencies(self.config, layout.longest, theta)
            if not self.config.depends_on_call_length:
                frequencies = constant_on(like.device, frequencies)
            rotations[theta] = rotate(frequencies, magnitude=magnitude)
        return rotations

    def layer_caches(self, dtype: CacheDtype = "auto") -> list[LayerCache]:
        return [KVCache(spec, dtype) for spec in self.config.attention_specs]

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") or self.config.unit_offset_norms else torch.ones(shape)
        return torch.empty(shape).normal_(std=_INIT_STD, generator=generator)

    def splits(self) -> Splits:
        config = self.config
        return (
            attention_splits("*.self_attn", config.n_heads, config.kv_heads, out="o_proj")
            | mlp_splits(config.hidden_dim, into=("*.gate_proj", "*.up_proj"), out="*.down_proj")
            | vocabulary_splits(config.vocab, self.embedding_name, self.head_name)
        )

    def costs(self, context: int) -> Costs:
        config, windows = self.config, self.config.windows
        q_dim, kv_dim = config.n_heads * config.resolved_head_dim, config.kv_heads * config.resolved_head_dim
        # Two norms' inputs and outputs, q, k, v, the attention's output, and the MLP's two projections and product.
        activations = 4 * config.dim + 2 * q_dim + 2 * kv_dim + 3 * config.hidden_dim
        # Further norms keep their inputs, and GeGLU its activated gate.
        activations += 2 * config.dim * config.post_norms + (q_dim + kv_dim) * config.qk_norm
        activations += config.hidden_dim * (config.activation != "silu")
        return Costs(
            mixing_flops=sum(attention_flops(q_dim, context, window) for window in windows),
            activations=(activations,) * config.n_layers,
        )

"""One decoder for GPT-2 and OPT."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.layout import Layout
from longctx.models.base import LanguageModel
from longctx.models.costs import Costs, StepReads
from longctx.models.gpt.config import GptConfig
from longctx.models.gpt.flash_attn import flash_attn_format
from longctx.models.gpt.layer import GptLayer
from longctx.models.gpt.sparse_layer import SparseLayer
from longctx.models.layers import Embedding, LayerNorm, Linear, LMHead
from longctx.models.sparse.config import ROUTER
from longctx.models.splits import FlashAttnFormat

_INIT_STD = 0.02


class Gpt(LanguageModel):
    embedding_name, head_name = "embed_tokens", "lm_head"
    head_has_outliers = True
    config: GptConfig

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.config = config
        dim, word_dim, backend = config.dim, config.word_dim, config.backend
        self.embed_tokens = Embedding(config.vocab, word_dim)
        self.embed_positions = Embedding(config.first_position + config.position_limit, dim)
        self.project_in = nn.Identity() if word_dim == dim else Linear(word_dim, dim, backend)
        self.layers = nn.ModuleList(
            SparseLayer(config, index) if config.decodes_sparsely else GptLayer(config)
            for index in range(config.n_layers)
        )
        self.final_layer_norm = LayerNorm(dim, config.eps) if config.norm_first else nn.Identity()
        self.project_out = nn.Identity() if word_dim == dim else Linear(dim, word_dim, backend)
        self.lm_head = LMHead(word_dim, config.vocab, backend)
        self.tie_weights()

    def hidden_states(self, ids: Tensor, layout: Layout, caches: Sequence[Any] | None) -> Tensor:
        config, dtype = self.config, self.compute_dtype
        stream = torch.promote_types(dtype, torch.float32) if config.residual_in_fp32 else dtype
        x = self.project_in(self.embed_tokens(ids).to(dtype)).to(stream)
        x = x + self.embed_positions(layout.positions + config.first_position).to(stream)
        if config.variant != "opt":
            x = F.dropout(x, config.dropout, self.training)
        x = self.run_layers(self.layers, x, replace(layout, branch_dtype=dtype), {}, caches)
        return self.project_out(self.final_layer_norm(x).to(dtype))

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        config = self.config
        if ROUTER in name:  # a head router is linear, so it can start with no opinion
            spread = shape[-1] ** -0.5 / 2 if "mlp_router" in name else 0
            return torch.empty(shape).normal_(std=spread, generator=generator)
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        # GPT-2 shrinks what writes to the residual stream, so that the stream does not grow with depth.
        shrunk = config.variant != "opt" and name.endswith(("out_proj.weight", "fc2.weight"))
        std = _INIT_STD / (2 * config.n_layers) ** 0.5 if shrunk else _INIT_STD
        weight = torch.empty(shape).normal_(std=std, generator=generator)
        if config.variant == "fairseq" and name == "embed_positions.weight":
            weight[0] = 0
        if config.variant == "fairseq" and name == "embed_tokens.weight" and config.pad_token_id is not None:
            weight[config.pad_token_id] = 0
        return weight

    def flash_attn_format(self) -> FlashAttnFormat:
        return flash_attn_format(self.config)

    def step_reads(self, batch: int) -> StepReads:
        reads = [layer.step_reads(batch) if isinstance(layer, SparseLayer) else StepReads() for layer in self.layers]
        matrices = {f"layers.{i}.{name}": share for i, own in enumerate(reads) for name, share in own.matrices.items()}
        return StepReads(matrices, sum(own.cache for own in reads) / len(reads))

    def costs(self, context: int) -> Costs:
        routers = tuple(name for name, _ in self.named_modules() if name.endswith("_router"))
        return replace(super().costs(context), prefill_skips=routers)

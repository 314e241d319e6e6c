"""The experts in a config of transformers."""

from collections.abc import Mapping
from typing import Any

from longctx.models.llama.config import LlamaConfig

_SHARED = {"per_token": "num_experts_per_tok", "aux_loss_coef": "router_aux_loss_coef"}
GRANITE_EXPERTS = _SHARED | {"n_experts": "num_local_experts", "hidden_dim": "intermediate_size"}
QWEN_EXPERTS = _SHARED | {"n_experts": "num_experts", "hidden_dim": "moe_intermediate_size"}
GEMMA_EXPERTS = {"per_token": "top_k_experts", "n_experts": "num_experts", "hidden_dim": "moe_intermediate_size"}


def read_experts(source: Mapping[str, Any], fields: Mapping[str, str], **others: Any) -> dict[str, Any]:
    given = {ours: source[theirs] for ours, theirs in fields.items() if source.get(theirs) is not None}
    return {"experts": given | others}


def write_experts(config: LlamaConfig, fields: Mapping[str, str]) -> dict[str, Any]:
    return {theirs: getattr(config.experts, ours) for ours, theirs in fields.items()} if config.experts else {}

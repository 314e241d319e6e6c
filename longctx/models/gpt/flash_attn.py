"""GPT-2 and OPT as the GPT classes of flash-attn name them."""

from longctx.models.gpt.config import GptConfig
from longctx.models.keys import Key, KeyTable
from longctx.models.splits import FlashAttnFormat

_THEIRS, _OURS = "transformer.layers.{i}", "layers.{i}"
_ROUTERS = ("mlp_router.fc1", "mlp_router.fc2", "mha_router.linear1")
_TABLE = KeyTable(
    (
        Key("transformer.embeddings.word_embeddings", ("embed_tokens",)),
        Key("transformer.embeddings.position_embeddings", ("embed_positions",)),
        Key("transformer.embeddings.project_in", ("project_in",)),
        Key(f"{_THEIRS}.norm1", (f"{_OURS}.self_attn_layer_norm",)),
        Key(f"{_THEIRS}.mixer.Wqkv", tuple(f"{_OURS}.self_attn.{x}_proj" for x in "qkv")),
        Key(f"{_THEIRS}.mixer.out_proj", (f"{_OURS}.self_attn.out_proj",)),
        Key(f"{_THEIRS}.norm2", (f"{_OURS}.final_layer_norm",)),
        Key(f"{_THEIRS}.mlp.fc1", (f"{_OURS}.fc1",)),
        Key(f"{_THEIRS}.mlp.fc2", (f"{_OURS}.fc2",)),
        *(Key(f"{_THEIRS}.{name}", (f"{_OURS}.{name}",)) for name in _ROUTERS),
        Key("transformer.ln_f", ("final_layer_norm",)),
    )
)


def flash_attn_format(config: GptConfig) -> FlashAttnFormat:
    tied_head = {"lm_head.weight": "embed_tokens.weight"} if config.tie_embeddings else {}
    return FlashAttnFormat(
        _TABLE, "embed_positions.weight", config.first_position, tied_head, config.word_dim == config.dim
    )

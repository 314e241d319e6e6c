"""YOCO in the format of transformers, which has no class for it: the folder carries `modeling_yoco.py`.

longctx only copies that file. It reads such a folder by its config and weights, and never runs the code there.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longctx.models.keys import HfFormat, KeyTable, read_fields, write_fields
from longctx.models.yoco.config import SELF_MIXERS, YocoConfig

# The defaults are those of `modeling_yoco.YocoConfig`.
_FIELDS = {
    "vocab_size": ("vocab_size", 32000),
    "dim": ("hidden_size", 1024),
    "hidden_dim": ("intermediate_size", 3072),
    "n_layers": ("num_hidden_layers", 24),
    "n_self_heads": ("num_self_heads", 4),
    "n_attn_heads": ("num_attention_heads", 8),
    "n_attn_kv_heads": ("num_key_value_heads", None),
    "self_mixer": ("self_mixer", "retention"),
    "self_loops": ("self_loops", 1),
    "indexer": ("indexer", None),
    "sliding_window": ("sliding_window", None),
    "max_position_embeddings": ("max_position_embeddings", 4096),
    "rope_theta": ("rope_theta", 10_000.0),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "cross_rope": ("cross_rope", True),
    "cross_qk_norm": ("cross_qk_norm", False),
    "scalable_softmax": ("scalable_softmax", False),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_WRITTEN_ELSEWHERE = {"family", "bos_token_id", "eos_token_ids", "pad_token_id", *YocoConfig.RUNTIME_KEYS}
_AUTO_MAP = {"AutoConfig": "modeling_yoco.YocoConfig", "AutoModelForCausalLM": "modeling_yoco.YocoForCausalLM"}


def _read(source: Mapping[str, Any]) -> dict[str, Any]:
    return {"family": "yoco"} | read_fields(source, _FIELDS)


def _write(config: YocoConfig) -> dict[str, Any]:
    indexer = config.indexer and config.indexer.to_dict()
    return write_fields(config, _FIELDS) | {"indexer": indexer, "auto_map": _AUTO_MAP}


def _unsupported_reason(config: YocoConfig) -> str | None:
    if config.self_mixer not in SELF_MIXERS:
        return f"its modelling file does not have your model.self_mixer={config.self_mixer}"
    lost = [name for name in config.changed() if name not in _FIELDS.keys() | _WRITTEN_ELSEWHERE]
    return f"its modelling file does not compute model.{lost[0]}" if lost else None


HF_FORMATS = (
    HfFormat(
        "yoco",
        "YocoForCausalLM",
        KeyTable(),
        _read,
        _write,
        _unsupported_reason,
        modeling_file=Path(__file__).with_name("modeling_yoco.py"),
    ),
)

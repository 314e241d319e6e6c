"""The tokenizer classes of transformers. Each has default special tokens, and most replace a file's splitting rules."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

log = logging.getLogger(__name__)

SPACE = "\u2581"
END_OF_TEXT = "<|endoftext|>"
GENERIC = "TokenizersBackend"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Pipeline(NamedTuple):
    """What surrounds a BPE model."""

    normalizer: Any
    pre_tokenizer: Any
    decoder: Any
    byte_fallback: bool = False


class TokenizerClass(NamedTuple):
    special_tokens: Mapping[str, str]
    pipeline: Callable[[Mapping[str, Any]], Pipeline] | None = None  # from tokenizer_config.json; None keeps the file's
    resets_flags: bool = False  # its special tokens lose `lstrip` and the like


def piece_decoder(*, strips_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def _gpt2(settings: Mapping[str, Any]) -> Pipeline:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    return Pipeline(None, to_bytes, decoders.ByteLevel())


def _qwen2(settings: Mapping[str, Any]) -> Pipeline:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    return Pipeline(normalizers.NFC(), pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel())


def _llama(settings: Mapping[str, Any]) -> Pipeline:
    prefixed = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    spaces = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    return Pipeline(None, spaces, piece_decoder(strips_space=prefixed), byte_fallback=True)


def _gemma(settings: Mapping[str, Any]) -> Pipeline:
    return Pipeline(normalizers.Replace(" ", SPACE), None, piece_decoder(strips_space=False), byte_fallback=True)


CLASSES = {
    GENERIC: TokenizerClass({}),
    "GPT2Tokenizer": TokenizerClass(dict.fromkeys(("unk_token", "bos_token", "eos_token"), END_OF_TEXT), _gpt2),
    "Qwen2Tokenizer": TokenizerClass(
        dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT), _qwen2, resets_flags=True
    ),
    "LlamaTokenizer": TokenizerClass({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, _llama),
    "GemmaTokenizer": TokenizerClass({f"{x}_token": f"<{x}>" for x in ("unk", "bos", "eos", "pad", "mask")}, _gemma),
}
_USUAL = {
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}
_ALWAYS_GENERIC = ("mistral", "ministral", "phi3")  # transformers does not trust the class that these name


def class_for(settings: Mapping[str, Any], model_config: Mapping[str, Any], *, byte_level: bool) -> str | None:
    """The class that `AutoTokenizer` chooses, or None where it has nothing to go by or we do not know the class.

    Args:
        settings, model_config: the folder's tokenizer_config.json and config.json.
        byte_level: whether its tokenizer.json spells text in bytes, which Llama's class cannot read.
    """
    model_type = model_config.get("model_type")
    named = (settings.get("tokenizer_class") or model_config.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type in _ALWAYS_GENERIC or named == "PreTrainedTokenizer" or (named == "LlamaTokenizer" and byte_level):
        return GENERIC
    if not named:
        return _USUAL.get(str(model_type))
    if named not in CLASSES:
        log.warning("The tokenizer's class %s is unknown here, so its files are taken as they are.", named)
    return named if named in CLASSES else None

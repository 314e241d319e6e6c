"""Fitting a model's vocabulary to a tokenizer."""

from longctx.errors import ConfigError
from longctx.models.config import ModelConfig
from longctx.tokenizers import Tokenizer


def fit_to_tokenizer(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The tokenizer sets the vocabulary and the special ids, unless the config pins them."""
    if config.vocab_size is not None and config.vocab_size < tokenizer.vocab_size:
        raise ConfigError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens and the model only {config.vocab_size:,}. "
            "Use the model's own tokenizer or, for a new model, model.vocab_size=null."
        )
    return config.with_defaults(
        vocab_size=tokenizer.vocab_size,
        bos_token_id=tokenizer.bos_id,
        eos_token_ids=() if tokenizer.eos_id is None else (tokenizer.eos_id,),
        pad_token_id=tokenizer.pad_id,
    )

"""How the tests ask a model, and what its replies depend on."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from longctx.cache import Cache
from longctx.checkpoints.identity import identity
from longctx.errors import ConfigError
from longctx.inference import GenerationConfig, NativeEngine, Stops, TextGenerator
from longctx.models.base import LanguageModel, LengthWarning
from longctx.models.config import ModelConfig
from longctx.runtime.sampling import Sampling
from longctx.sharding import ranks
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import has_only_reasoning

log = logging.getLogger(__name__)

ASK_PLAINLY = "With --no-chat, the model is asked without the template that has it think."
_MOST_NAMED = 10


def greedy_reply(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_new_tokens: int,
    *,
    chat: bool = False,
    cache: Cache | None = None,
    progress: Callable[[int], object] | None = None,
) -> str:
    """The text that goes on from the prompt, with BOS and PAD banned. With `chat` it ends where a turn does."""
    stops = Stops.of_model(model.config, tokenizer, chat=chat)
    controls = [token for token in {tokenizer.bos_id, tokenizer.pad_id} - stops.token_ids if token is not None]
    config = GenerationConfig(max_new_tokens, Sampling(suppress_tokens=tuple(controls)), stops)
    generator = TextGenerator(NativeEngine(model, cache), tokenizer)
    with warnings.catch_warnings(action="ignore", category=LengthWarning):  # a test warns once, of its longest prompt
        return generator.generate([prompt], config, continue_text=True, mark_reasoning=True, progress=progress)[0].text


def check_shared_readings(config: ModelConfig) -> None:
    if config.adapts_to_prompt:
        raise ConfigError(
            "What this model keeps of a text depends on the whole prompt, so questions cannot share a reading. "
            "Drop --questions."
        )


def read_once(model: LanguageModel, ids: list[int], progress: Callable[[int], object]) -> Cache:
    """Return the cache of a text. Each question goes on from a fork of it, and so sees no other question."""
    cache = model.new_cache()
    model.prefill(torch.tensor([ids], device=model.device), cache=cache, progress=progress)
    return cache


def count_unanswered(replies: Mapping[str, str], way_out: str) -> int:
    """Count the replies that ended while thinking, and name them, by their keys, in a warning."""
    names = [name for name, reply in replies.items() if has_only_reasoning(reply)]
    if names and ranks.rank() == 0:
        listed = "; ".join(names[:_MOST_NAMED]) + ("; and more" if len(names) > _MOST_NAMED else "")
        message = "%d of %d replies ran out of tokens or stopped while thinking, and are scored as empty (%s). %s"
        log.warning(message, len(names), len(replies), listed, way_out)
    return len(names)


def model_setup(model: LanguageModel, tokenizer: Tokenizer) -> dict[str, Any]:
    """A `TrialLog`'s record of the model. Every rank must call this."""
    # A family's own runtime settings leave a cache as it is, so `identity` lacks them. They do change a reply.
    config = model.config
    own = sorted(config.RUNTIME_KEYS.difference(ModelConfig.RUNTIME_KEYS).intersection(config.changed()))
    decoding = {name: getattr(config, name) for name in own} or None
    return {"model": ranks.all_gather_object(identity(model)), "tokenizer": tokenizer.fingerprint, "decoding": decoding}

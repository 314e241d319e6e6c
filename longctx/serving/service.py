"""The loaded model that `serve` and `chat` share, and the way from a request to its job."""

import logging
import os
import secrets
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate
from longctx.config.serving import CACHE_DISK, CACHE_MEMORY, MAX_BATCH_SIZE, PREFILL_CHUNK_SIZE, TEMPERATURE, TOP_P
from longctx.config.settings import Settings
from longctx.data.chat_templates import with_chat_template
from longctx.display.units import format_bytes, parse_bytes
from longctx.errors import ConfigError
from longctx.inference import GenerationConfig, Stops
from longctx.inference.engine import SAMPLING_FIELDS
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.prefix_files import open_folder
from longctx.inference.scheduler import Scheduler
from longctx.loading.distributed import build_on_ranks
from longctx.models.base import LanguageModel
from longctx.models.device_map import CPU
from longctx.planning.work import cache_bytes
from longctx.runtime.sampling import Sampling
from longctx.serving.limits import CHARS_PER_TOKEN
from longctx.system.hardware import available_memory, pick_device
from longctx.tasks.selection import select
from longctx.tokenizers.chat import DATE_VARIABLE, Message, current_date
from longctx.tokenizers.reasoning import CLOSING, OPENING
from longctx.tokenizers.streaming import encode_in_chunks

log = logging.getLogger(__name__)

# Of the memory for running requests. Activations take the rest, and on a GPU so does a cache while it grows.
_SHARE_FOR_CACHES, _SHARE_FOR_SCORES = 1 / 2, 1 / 8


class ServiceConfig(Settings):
    device: str = "auto"
    fast: bool = False
    chat_template: ChatTemplate = "hf"
    parse_special: bool = False
    sampling: Sampling = Sampling()  # for a request with no temperature, top-k or top-p, in place of the model's own
    max_context: PositiveInt | None = None  # None is the length that the model was trained on
    max_batch_size: PositiveInt = MAX_BATCH_SIZE
    prefill_chunk_size: PositiveInt = PREFILL_CHUNK_SIZE
    cache_dir: Path | None = None
    cache_memory: NonNegativeInt = parse_bytes(CACHE_MEMORY)
    cache_disk: NonNegativeInt = parse_bytes(CACHE_DISK)


class ContextError(ConfigError):
    """A prompt and its reply do not fit the context."""


class Service:
    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler, max_context: int, config: ServiceConfig) -> None:
        self.name, self._published = checkpoint.name, checkpoint.generation
        self.scheduler, self.tokenizer, self.max_context = scheduler, scheduler.tokenizer, max_context
        self._model_config, self._parse_special = scheduler.model.config, config.parse_special
        self._sampling = config.sampling
        self.vocab = self._model_config.vocab

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of what the chat template has made of escaped messages."""
        return self._encode(text, parse_special=True, as_prompt=False)

    def count_rendered(self, text: str) -> int:
        """Their number, which may exceed the context."""
        _check_unicode(text)
        return sum(map(len, encode_in_chunks(self.tokenizer, text, parse_special=True)))

    def escape(self, value: Any) -> Any:
        """Make the spelling of a control token, or of a tag such as `<tool_call>`, stay text in any JSON value."""
        return value if self._parse_special else self.tokenizer.escape_all(value, self.tokenizer.marks)

    def escape_message(self, message: Message) -> Message:
        """The same, but a reply may hold its own reasoning between its tags."""
        if self._parse_special or message["role"] != "assistant":
            return self.escape(message)
        content = self.tokenizer.escape_all(message["content"], self.tokenizer.marks - {OPENING, CLOSING})
        return self.escape({**message, "content": ""}) | {"content": content}

    def encode_prompt(self, prompt: str | list[int]) -> list[int]:
        """Ids are taken as they are, with no BOS added."""
        if isinstance(prompt, str):
            self.check_chars(len(prompt))
            return self._encode(prompt, parse_special=self._parse_special, as_prompt=True)
        if (outside := next((token for token in prompt if not 0 <= token < self.vocab), None)) is not None:
            raise ConfigError(
                f"The prompt holds {outside}, outside the vocabulary of {self.vocab:,}. Use the model's tokenizer."
            )
        return prompt

    def generation_config(
        self, prompt: list[int], max_new_tokens: int | None, sampling: Sampling, stops: Stops
    ) -> GenerationConfig:
        """Check that the reply fits. By default it may fill the context, and is sampled by the service's settings."""
        if not prompt:
            raise ConfigError("The prompt has no tokens. Give at least one.")
        room = self.max_context - len(prompt) + 1  # the last new token is not read
        if room < (max_new_tokens or 1):
            new = f" and {max_new_tokens:,} new ones" if max_new_tokens else ""
            raise self._too_long(f"{len(prompt):,} tokens of prompt{new}")
        if sampling.seed is None:
            sampling = sampling.replace(seed=secrets.randbits(63))
        length = room if max_new_tokens is None else max_new_tokens
        if sampling.is_unset:
            sampling = sampling.replace(**self._default_sampling)
        return GenerationConfig.with_defaults(self._published, length, sampling, sampling.is_unset or None, stops)

    @cached_property
    def _default_sampling(self) -> dict[str, Any]:
        """Empty if the model's own settings hold."""
        if not self._sampling.is_unset:
            return self._sampling.model_dump(include={"temperature", "top_k", "top_p"})
        has_its_own = any(self._published.get(name) for name in SAMPLING_FIELDS)
        return {} if has_its_own else {"temperature": TEMPERATURE, "top_p": TOP_P}

    @cached_property
    def text_stops(self) -> Stops:
        return Stops.of_model(self._model_config, self.tokenizer)

    @cached_property
    def chat_stops(self) -> Stops:
        return Stops.of_model(self._model_config, self.tokenizer, chat=True)

    def check_chars(self, count: int) -> None:
        """Some texts cannot be cut into chunks, and a tokenizer takes a hundred times their size."""
        if count > (most := CHARS_PER_TOKEN * self.max_context):
            raise self._too_long(f"The prompt's first {most:,} characters, at no more than {CHARS_PER_TOKEN} a token,")

    def _encode(self, text: str, *, parse_special: bool, as_prompt: bool) -> list[int]:
        _check_unicode(text)
        ids: list[int] = []
        for chunk in encode_in_chunks(self.tokenizer, text, parse_special=parse_special, as_prompt=as_prompt):
            ids += chunk
            if len(ids) > self.max_context:  # without the time that the rest would take
                raise self._too_long(f"The prompt's first {len(ids):,} tokens")
        return ids

    def _too_long(self, what: str) -> ContextError:
        return ContextError(
            f"{what} exceed the context of {self.max_context:,} tokens. Send or ask for less, or raise --max-context."
        )


@contextmanager
def open_service(checkpoint: str | None, overrides: Sequence[str], config: ServiceConfig) -> Iterator[Service]:
    """Load the model. Leaving the block waits until the cache is on disk."""
    chosen = select(checkpoint, overrides, fast=config.fast, device=config.device)
    if chosen.config.device_map != "none":
        raise ConfigError("The prefix cache is that of one device. Drop model.device_map.")
    chosen.config.check_decodable()
    if (max_context := config.max_context or chosen.config.trained_length) is None:
        raise ConfigError("This model does not say how long a text it was trained on. Give --max-context.")
    tokenizer = with_chat_template(chosen.tokenizer(), config.chat_template)
    if tokenizer.prints_date:
        _explain_date()
    with nullcontext() if config.cache_dir is None else open_folder(config.cache_dir.expanduser()) as folder:
        available = available_memory(pick_device(config.device))
        model = build_on_ranks(chosen, config.device)
        model.check_length(max_context)
        prefix_bytes, batch_bytes = _share_memory(model, available, config.cache_memory)
        on_host = batch_bytes if model.device.type == "cpu" else min(batch_bytes, available_memory(CPU))
        if model.config.depends_on_call_length:
            log.warning("This model's results depend on a prompt's length, so each is read whole and decoded alone.")
        scheduler = Scheduler(
            model,
            tokenizer,
            PrefixCache(model, prefix_bytes, folder, config.cache_disk),
            max_batch_size=config.max_batch_size,
            chunk_size=config.prefill_chunk_size,
            max_cache_bytes=batch_bytes * _SHARE_FOR_CACHES,
            max_score_bytes=on_host * _SHARE_FOR_SCORES,
        )
        yield Service(chosen, scheduler, _context_that_fits(model, max_context, batch_bytes), config)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError("The prompt is not valid Unicode: it holds half a surrogate pair. Remove that.") from None


def _explain_date() -> None:
    today = current_date()  # which refuses a malformed variable now, and not at each request
    if not os.environ.get(DATE_VARIABLE):
        log.warning(
            "This chat template prints today's date, so the prefix cache misses each document again the next day. "
            "To keep the date as it is, set %s=%s.",
            DATE_VARIABLE,
            today.date(),
        )


def _share_memory(model: LanguageModel, available: int, cache_memory: int) -> tuple[int, int]:
    """The bytes for the prefix cache, which is on the host, and for the caches of running requests."""
    free = max(available - sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())), 0)
    if model.device.type != "cpu":
        return cache_memory, free
    if cache_memory > free // 2:
        cache_memory = free // 2
        log.warning("--cache-memory is lowered to %s, which is half the free memory.", format_bytes(cache_memory))
    return cache_memory, free - cache_memory


def _context_that_fits(model: LanguageModel, wanted: int, room: int) -> int:
    fitting = bisect_right(range(1, wanted + 1), room, key=lambda n: cache_bytes(model, n, model.compute_dtype))
    if fitting < wanted:
        log.warning(
            "--max-context is lowered to %s tokens, whose cache takes the %s that is free. "
            "For more, lower --cache-memory or set model.cache_dtype=int8.",
            f"{fitting:,}",
            format_bytes(room),
        )
    return fitting

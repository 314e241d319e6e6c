"""Continuing a text, streamed."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate
from longctx.data.chat_templates import with_chat_template
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError
from longctx.files import check_new_file
from longctx.inference import Engine, EngineConfig, GenerationConfig, NativeEngine, open_engine
from longctx.inference.document_cache import PendingText, read_and_save, reopen
from longctx.inference.stopping import Stops
from longctx.inference.text_generator import TextGenerator
from longctx.loading.distributed import build_on_ranks
from longctx.models.sampling import Sampling
from longctx.sharding import ranks
from longctx.tasks.selection import select
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import encode_long


@dataclass(frozen=True)
class Request:
    prompt: str
    max_new_tokens: int | None
    sampling: Sampling
    do_sample: bool | None = None
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    stop_at_eos: bool = True
    chat: bool = False
    system: str | None = None
    chat_template: ChatTemplate = "hf"
    parse_special: bool = False
    cache: Path | None = None  # that the prompt follows
    save_cache: Path | None = None
    force: bool = False


@dataclass(frozen=True)
class Generated:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    finish_reason: Literal["length", "stop"]
    prefill_seconds: float
    decode_seconds: float


def generate(
    checkpoint: str | None,
    overrides: Sequence[str],
    request: Request,
    engine_config: EngineConfig,
    write: Callable[[str], object],
) -> Generated:
    """Call `write` with each new stretch of text, as soon as it is certain."""
    if not all(request.stop):
        raise ConfigError("A stop string is empty, and would match at once. Drop it.")
    try:
        (request.prompt + (request.system or "")).encode()
    except UnicodeEncodeError:
        raise ConfigError(
            "The prompt is not valid UTF-8. Check the terminal's encoding, or use --prompt-file."
        ) from None
    chosen = select(checkpoint, overrides)
    tokenizer = with_chat_template(chosen.tokenizer(), request.chat_template)
    if request.chat and not request.parse_special:
        system = request.system and tokenizer.escape_special(request.system)
        request = replace(request, prompt=tokenizer.escape_special(request.prompt), system=system)
    stops = Stops.of_model(chosen.config, tokenizer, chat=request.chat) if request.stop_at_eos else Stops()
    stops = stops.including(request.stop_ids, request.stop)
    with _open_engine(chosen, tokenizer, request, engine_config) as (engine, prompt, cached):
        prompt, sampling = ranks.all_gather_object(prompt)[0], request.sampling  # a pipe reaches rank 0 only
        if sampling.seed is None:  # every rank has to draw the same tokens
            sampling = sampling.replace(seed=ranks.on_rank_zero(lambda: secrets.randbits(63)))
        config = GenerationConfig.with_defaults(
            chosen.generation, request.max_new_tokens, sampling, request.do_sample, stops
        )
        result = _stream(TextGenerator(engine, tokenizer), prompt, config, write)
        return replace(result, prompt_tokens=cached + len(prompt))


@contextmanager
def _open_engine(
    chosen: Checkpoint, tokenizer: Tokenizer, request: Request, engine_config: EngineConfig
) -> Iterator[tuple[Engine, list[int], int]]:
    """The engine, the tokens that it has to read, and how many it has read already."""
    if request.cache is None and request.save_cache is None:
        prompt = _encode(tokenizer, request)
        with open_engine(chosen, engine_config) as engine:
            yield engine, prompt, 0
        return
    if engine_config.engine != "longctx" or engine_config.world_size > 1 or chosen.config.device_map != "none":
        raise ConfigError("A saved cache is that of one device. Drop --engine, --world-size and model.device_map.")
    if request.cache is not None and request.system is not None:
        raise ConfigError("A system message comes before the document. Give --system when you save the cache.")
    if request.save_cache is not None:
        check_new_file(request.save_cache, force=request.force)
    model = build_on_ranks(chosen, engine_config.device)
    if request.cache is not None:
        cache, pending = reopen(model, tokenizer, request.cache, chat=request.chat)
    else:
        opening, closing = tokenizer.chat_frame(request.system) if request.chat else ("", None)
        cache, pending = model.new_cache(), PendingText("", opening, closing, request.parse_special or request.chat)
    pending = pending._replace(
        text=pending.text + request.prompt, parse_special=pending.parse_special or request.parse_special
    )
    if request.save_cache is not None:
        pending = read_and_save(model, tokenizer, cache, pending, request.save_cache)
    yield NativeEngine(model, cache), pending.ids(tokenizer), sum(cache.lengths)


def _stream(
    generator: TextGenerator, prompt: list[int], config: GenerationConfig, write: Callable[[str], object]
) -> Generated:
    began, token_times = time.perf_counter(), list[float]()

    def on_text(_: int, text: str) -> None:
        prefill.close()
        token_times.append(time.perf_counter())
        if ranks.rank() == 0:
            write(text)

    with ExitStack() as prefill:
        advance = prefill.enter_context(progress_bar("Reading the prompt", len(prompt), unit="tokens"))
        (done,) = generator.generate([prompt], config, continue_text=True, progress=advance, on_text=on_text)
    first_token = min(token_times, default=began)
    seconds = first_token - began, time.perf_counter() - first_token
    return Generated(done.text, done.token_ids, len(prompt), done.finish_reason or "length", *seconds)


def _encode(tokenizer: Tokenizer, request: Request) -> list[int]:
    if not request.chat:
        return encode_long(tokenizer, request.prompt, parse_special=request.parse_special, as_prompt=True)
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": request.prompt}], parse_special=True)

"""Continuing a text, streamed."""

import logging
import secrets
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from longctx.checkpoints.cache_file import CACHE_FILE
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate
from longctx.data.chat_templates import with_chat_template
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError
from longctx.files import check_result_file
from longctx.inference import Engine, EngineConfig, GenerationConfig, NativeEngine, open_engine
from longctx.inference.document_cache import ModelArguments, PendingText, model_arguments_of, read_and_save, reopen
from longctx.inference.stopping import Stops
from longctx.inference.text_generator import TextGenerator
from longctx.loading.distributed import build_on_ranks
from longctx.loading.fast import SPECULATION, fast_overrides
from longctx.loading.sources import lasting_name
from longctx.runtime.sampling import Sampling
from longctx.sharding import ranks
from longctx.system.imports import name_no_more
from longctx.tasks.selection import chooses_model, select
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import encode_long

log = logging.getLogger(__name__)

_BETWEEN_RESULTS = "\n\n---\n\n"
# For each prompt: the engine, the tokens that it has to read, how many it has read already, and the distinct ones.
_Starts = Generator[tuple[Engine, list[int], int, Sequence[int]], None, None]


@dataclass(frozen=True)
class Request:
    document: str  # each prompt follows it, and it is what `save_cache` keeps
    prompts: Sequence[str]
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
    cache: Path | None = None  # that the document follows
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


@dataclass(frozen=True)
class Generations:
    results: list[Generated]


def generate(
    checkpoint: str | None,
    overrides: Sequence[str],
    request: Request,
    engine_config: EngineConfig,
    write: Callable[[str], object],
) -> list[Generated]:
    """Continue each prompt in turn. Call `write` with each new stretch of text, as soon as it is certain."""
    if not all(request.stop):
        raise ConfigError("A stop string is empty, and would match at once. Drop it.")
    try:
        "".join([request.document, *request.prompts, request.system or ""]).encode()
    except UnicodeEncodeError:
        raise ConfigError(
            "The prompt is not valid UTF-8. Check the terminal's encoding, or use --prompt-file."
        ) from None
    own = (
        model_arguments_of(request.cache)
        if request.cache and checkpoint is None and not chooses_model(overrides)
        else None
    )
    if own:
        log.info("Using %s, which filled %s", own, request.cache)
        checkpoint, overrides = own.checkpoint, [*own.overrides, *overrides]
        name_no_more()
    chosen = select(checkpoint, overrides)
    if engine_config.fast:  # a saved cache notes the settings themselves, since a later --fast may have others
        added = fast_overrides(chosen, overrides, engine_config.device, engine_config.world_size, has_cache=bool(own))
        chosen, overrides = chosen.with_overrides(added), [*overrides, *(text for text in added if text != SPECULATION)]
    tokenizer = with_chat_template(chosen.tokenizer(), request.chat_template)
    if request.chat and not request.parse_special:
        request = _escaped(request, tokenizer)
    stops = Stops.of_model(chosen.config, tokenizer, chat=request.chat) if request.stop_at_eos else Stops()
    stops = stops.including(request.stop_ids, request.stop)
    if request.cache is None and request.save_cache is None:
        starts = _from_text(chosen, tokenizer, request, engine_config)
    else:
        name = None if checkpoint is None and chooses_model(overrides) else lasting_name(chosen.name)
        starts = _from_cache(chosen, tokenizer, request, engine_config, ModelArguments(name, overrides))
    results: list[Generated] = []
    with closing(starts):
        for engine, prompt, cached, cached_tokens in starts:
            prompt = ranks.all_gather_object(prompt)[0]  # a pipe reaches rank 0 only
            sampling = request.sampling.replace(cached_tokens=cached_tokens)
            if sampling.seed is None:  # every rank has to draw the same tokens
                sampling = sampling.replace(seed=ranks.on_rank_zero(lambda: secrets.randbits(63)))
            config = GenerationConfig.with_defaults(
                chosen.generation, request.max_new_tokens, sampling, request.do_sample, stops
            )
            if results and ranks.rank() == 0:
                write(_BETWEEN_RESULTS)
            result = _stream(TextGenerator(engine, tokenizer), prompt, config, write)
            results.append(replace(result, prompt_tokens=cached + len(prompt)))
    return results


def _escaped(request: Request, tokenizer: Tokenizer) -> Request:
    escape = tokenizer.escape_special
    return replace(
        request,
        document=escape(request.document),
        prompts=list(map(escape, request.prompts)),
        system=request.system and escape(request.system),
    )


def _from_text(chosen: Checkpoint, tokenizer: Tokenizer, request: Request, engine_config: EngineConfig) -> _Starts:
    prompts = [_encode(tokenizer, request, request.document + prompt) for prompt in request.prompts]
    with open_engine(chosen, engine_config) as engine:
        yield from ((engine, prompt, 0, ()) for prompt in prompts)


def _from_cache(
    chosen: Checkpoint, tokenizer: Tokenizer, request: Request, engine_config: EngineConfig, arguments: ModelArguments
) -> _Starts:
    if engine_config.engine != "longctx" or engine_config.world_size > 1 or chosen.config.device_map != "none":
        raise ConfigError("A saved cache is that of one device. Drop --engine, --world-size and model.device_map.")
    if request.cache is not None and request.system is not None:
        raise ConfigError("A system message comes before the document. Give --system when you save the cache.")
    if request.save_cache is not None:
        check_result_file(request.save_cache, CACHE_FILE, force=request.force)
    model = build_on_ranks(chosen, engine_config.device)
    if request.cache is not None:
        cache, pending = reopen(model, tokenizer, request.cache, chat=request.chat)
    else:
        opening, ending = tokenizer.chat_frame(request.system) if request.chat else ("", None)
        cache, pending = model.new_cache(), PendingText("", opening, ending, request.parse_special or request.chat)
    pending = pending._replace(
        text=pending.text + request.document, parse_special=pending.parse_special or request.parse_special
    )
    if request.save_cache is not None:
        pending = read_and_save(model, tokenizer, cache, pending, request.save_cache, arguments)
    for prompt in request.prompts:
        ids = pending._replace(text=pending.text + prompt).ids(tokenizer)
        yield NativeEngine(model, cache.fork()), ids, sum(cache.lengths), pending.cached_tokens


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


def _encode(tokenizer: Tokenizer, request: Request, text: str) -> list[int]:
    if not request.chat:
        return encode_long(tokenizer, text, parse_special=request.parse_special, as_prompt=True)
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": text}], parse_special=True)

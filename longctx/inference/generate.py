"""Continuing a text, streamed."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import ChatTemplate
from longctx.data.chat_labels import ChatLabeller
from longctx.data.chat_templates import with_chat_template
from longctx.display.progress import progress_bar
from longctx.errors import ConfigError
from longctx.files import check_new_file
from longctx.inference import Engine, EngineConfig, GenerationConfig, NativeEngine, open_engine
from longctx.inference.document_cache import PendingText, read_and_save, reopen
from longctx.loading.distributed import build_on_ranks
from longctx.models.sampling import Sampling
from longctx.sharding import ranks
from longctx.tasks.selection import select
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import decode_stream, encode_long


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
    ends, stops = [*chosen.config.eos_token_ids, tokenizer.eos_id], [*request.stop]
    if request.chat and request.stop_at_eos:
        labeller = ChatLabeller(tokenizer)
        ends, stops = [*ends, labeller.end_id], [*stops, *labeller.stop_strings]
    stop_ids = {*request.stop_ids, *(token for token in ends if token is not None and request.stop_at_eos)}
    with _opened(chosen, tokenizer, request, engine_config) as (engine, prompt, cached):
        prompt, sampling = ranks.all_gather_object(prompt)[0], request.sampling  # a pipe reaches rank 0 only
        if sampling.seed is None:  # every rank has to draw the same tokens
            sampling = sampling.replace(seed=ranks.on_rank_zero(lambda: secrets.randbits(63)))
        decoding = GenerationConfig.settle(
            chosen.generation, request.max_new_tokens, sampling, request.do_sample, stop_ids
        )
        result = _stream(engine, tokenizer, prompt, decoding, stops, write)
        return replace(result, prompt_tokens=cached + len(prompt))


@contextmanager
def _opened(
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
    engine: Engine,
    tokenizer: Tokenizer,
    prompt: list[int],
    decoding: GenerationConfig,
    stops: Sequence[str],
    write: Callable[[str], object],
) -> Generated:
    new_ids: list[int] = []
    began = first_token = time.perf_counter()

    def tokens() -> Iterator[int]:
        nonlocal first_token
        with ExitStack() as reading:
            advance = reading.enter_context(progress_bar("Reading the prompt", len(prompt), unit="tokens"))
            for token in engine.stream(prompt, decoding, advance):
                if not new_ids:
                    reading.close()
                    first_token = time.perf_counter()
                new_ids.append(token)
                if token in decoding.stop_ids:
                    return
                yield token

    text, cutter = "", StopStrings(stops)
    for part in cutter.cut(decode_stream(tokenizer, tokens(), prompt)):
        if ranks.rank() == 0:
            write(part)
        text += part
    stopped = cutter.matched or any(token in decoding.stop_ids for token in new_ids[-1:])
    seconds = first_token - began, time.perf_counter() - first_token
    return Generated(text, new_ids, len(prompt), "stop" if stopped else "length", *seconds)


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.matched = False

    def cut(self, parts: Iterable[str]) -> Iterator[str]:
        """Pass text on up to the first stop string, holding back whatever could be the start of one."""
        held = ""
        for part in parts:
            held += part
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                self.matched = True
                yield held[: min(found)]
                return
            safe = next(
                (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops)), len(held)
            )
            yield held[:safe]
            held = held[safe:]
        yield held


def _encode(tokenizer: Tokenizer, request: Request) -> list[int]:
    if not request.chat:
        return encode_long(tokenizer, request.prompt, parse_special=request.parse_special, as_prompt=True)
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": request.prompt}], parse_special=True)

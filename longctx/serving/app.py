"""The routes. They run in the event loop's thread, and leave the model to the scheduler's."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from longctx.errors import LongctxError
from longctx.inference.jobs import Event, Finished, Job, NewToken, Progress
from longctx.serving.access import Access
from longctx.serving.api_error import ApiError
from longctx.serving.guard import Guard, error_response, json_response, read_body
from longctx.serving.limits import check_json
from longctx.serving.metrics import Metrics
from longctx.serving.protocols.answer import Answer
from longctx.serving.protocols.chat import ChatRequest
from longctx.serving.protocols.completions import CompletionRequest
from longctx.serving.protocols.messages import MessagesRequest
from longctx.serving.protocols.request import GenerationRequest
from longctx.serving.protocols.responses import ResponsesRequest
from longctx.serving.service import ContextError, Service
from longctx.serving.turns import Turns

KEEP_ALIVE_SECONDS = 5.0
_CLIENT_LEFT = 499  # as nginx has it. Only /metrics shows it
_PROTOCOLS: dict[str, type[GenerationRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}

Asked = TypeVar("Asked", bound=GenerationRequest)


def create_app(service: Service, *, name: str, access: Access, max_requests: int, max_body: int) -> ASGIApp:
    routes = _Routes(service, name, max_body)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, LongctxError, HTTPException, Exception):
        app.add_exception_handler(kind, _show_error)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.show_metrics)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{model:path}")(routes.show_model)
    app.post("/v1/messages/count_tokens")(routes.count_tokens)
    for path in _PROTOCOLS:
        app.post(path)(routes.generate)
    guarded = Guard(app, access, max_requests, routes.metrics)
    if not access.origins:
        return guarded
    # Outermost, since a browser's preflight carries no key, and a page must be able to read any error.
    return CORSMiddleware(guarded, access.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["*"])


class _Routes:
    def __init__(self, service: Service, name: str, max_body: int) -> None:
        self._service, self._name, self._max_body = service, name, max_body
        # Requests with schemas are prepared apart, so that slow ones hold up no others.
        self._turns, self._compilers = Turns(service), ThreadPoolExecutor(2, "schemas")
        self.metrics = Metrics(service.scheduler)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "longctx"}
        self._card["max_model_len"] = service.max_context

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def show_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def show_model(self, model: str) -> Response:
        self._check_name(model)
        return json_response(self._card)

    async def count_tokens(self, request: Request) -> Response:
        asked, _ = await asyncio.to_thread(self._parse, MessagesRequest, await read_body(request, self._max_body))
        count = await asyncio.to_thread(lambda: self._service.count_rendered(self._turns.render(asked.turn)))
        return json_response({"input_tokens": count})

    async def generate(self, request: Request) -> Response:
        kind = _PROTOCOLS[request.scope["route"].path]
        asked, has_schema = await asyncio.to_thread(self._parse, kind, await read_body(request, self._max_body))
        jobs, answer = await asyncio.get_running_loop().run_in_executor(
            self._compilers if has_schema else None, self._prepare, asked, request.state.client
        )
        request.state.until_sent.callback(self._service.scheduler.release, jobs)
        events = self._events(request, jobs)
        if asked.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_stream(answer, events), headers=headers, media_type="text/event-stream")
        async with aclosing(events):
            async for indexed in events:
                if indexed is not None:
                    answer.push(*indexed)
        return await asyncio.to_thread(_whole, answer, has_scores=jobs[0].top_logprobs is not None)

    def _check_name(self, model: str | None) -> None:
        if model not in (None, self._name):
            raise ApiError(404, "model_not_found", f"This server has one model, {self._name}. Ask for that.", "model")

    def _parse(self, kind: type[Asked], body: bytes) -> tuple[Asked, bool]:
        check_json(body, self._service.max_context)
        asked = kind.parse(body)
        self._check_name(asked.model)
        return asked, asked.has_schema

    def _prepare(self, asked: GenerationRequest, client: str) -> tuple[list[Job], Answer]:
        jobs, scope = asked.jobs(self._turns), asked.cache_scope(client)
        for job in jobs:
            job.cache_scope, job.holds_scores = scope, job.top_logprobs is not None
        self._service.scheduler.check_fits(jobs)
        return jobs, asked.answer(self._name, self._turns, jobs)

    async def _events(self, request: Request, jobs: list[Job]) -> AsyncGenerator[tuple[int, Event] | None]:
        """Run the jobs, and yield each event with its job's index, or None after a silence. Closing cancels them."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event] | None]()

        def post(index: int, event: Event) -> None:
            if not jobs[index].cancelled:  # the loop may be gone
                loop.call_soon_threadsafe(queue.put_nowait, (index, event))

        async def watch_client() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            queue.put_nowait(None)

        watcher, began = asyncio.create_task(watch_client()), time.monotonic()
        unstarted, unfinished = set(range(len(jobs))), len(jobs)
        try:
            self._service.scheduler.submit(jobs, [partial(post, index) for index in range(len(jobs))])
            while unfinished:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        indexed = await queue.get()
                except TimeoutError:
                    yield None
                    continue
                if indexed is None:
                    raise ApiError(_CLIENT_LEFT, "client_left", "The client has closed the connection.")
                index, event = indexed
                unfinished -= isinstance(event, Finished)
                if isinstance(event, NewToken) and index in unstarted:
                    unstarted.remove(index)
                    self.metrics.first_token.observe(time.monotonic() - began)
                yield indexed
        finally:
            watcher.cancel()
            for job in jobs:
                job.cancelled = True


async def _stream(answer: Answer, events: AsyncGenerator[tuple[int, Event] | None]) -> AsyncGenerator[str]:
    """Server-sent events. An error that comes after the status has been sent is the last of them."""

    def gained(index: int) -> str:
        return "".join(map(answer.framed, answer.chunks(index)))

    for chunk in answer.opening():
        yield answer.framed(chunk)
    last_sent = time.monotonic()
    try:
        async with aclosing(events):
            async for indexed in events:
                text = ""
                if indexed is not None:
                    index, event = indexed
                    answer.push(index, event)
                    is_large = isinstance(event, Progress) and event.scores
                    text = await asyncio.to_thread(gained, index) if is_large else gained(index)
                if text or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    yield text or ": keep-alive\n\n"
                    last_sent = time.monotonic()
    except ApiError as error:
        yield answer.framed(answer.failure(error))
        return
    yield "".join(map(answer.framed, answer.closing())) + answer.last_line


def _whole(answer: Answer, *, has_scores: bool) -> Response:
    if not has_scores:
        return json_response(answer.whole())
    body = bytearray()
    for piece in json.JSONEncoder().iterencode(answer.whole()):  # `dumps` would hold the GIL, for seconds
        body += piece.encode()
    return Response(memoryview(body), media_type="application/json")


async def _show_error(request: Request, error: Exception) -> Response:
    param = _PROTOCOLS.get(path := request.url.path, GenerationRequest).prompt_param
    match error:
        case ApiError():
            shown = error
        case ContextError():
            shown = ApiError(400, "context_length_exceeded", str(error), param)
        case LongctxError():
            shown = ApiError(400, "invalid_prompt", str(error), param)
        case HTTPException(status_code=status):
            message = f"There is no {request.method} {path}. Try POST /v1/chat/completions."
            shown = ApiError(status, "unknown_route", message)
        case _:
            shown = ApiError(500, "internal_error", f"The server failed with {type(error).__name__}.")
    return error_response(shown, path)

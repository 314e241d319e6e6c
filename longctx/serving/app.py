"""The routes. They run in the event loop's thread, and leave the model to the scheduler's."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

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
from longctx.serving.protocol import ChatRequest, CompletionRequest, GenerationRequest
from longctx.serving.responses import Answer, ChatAnswer, CompletionAnswer
from longctx.serving.service import ContextError, Service

KEEP_ALIVE_SECONDS = 5.0
_CLIENT_LEFT = 499  # as nginx has it. Only /metrics shows it


def create_app(service: Service, *, name: str, access: Access, max_requests: int, max_body: int) -> ASGIApp:
    routes = _Routes(service, name, max_body)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, LongctxError, HTTPException, Exception):
        app.add_exception_handler(kind, _show_error)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.show_metrics)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{model:path}")(routes.show_model)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    guarded = Guard(app, access, max_requests, routes.metrics)
    if not access.origins:
        return guarded
    # Outermost, since a browser's preflight carries no key, and a page must be able to read any error.
    return CORSMiddleware(guarded, access.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["*"])


class _Routes:
    def __init__(self, service: Service, name: str, max_body: int) -> None:
        self._service, self._name, self._max_body = service, name, max_body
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

    async def chat_completions(self, request: Request) -> Response:
        return await self._respond(request, ChatRequest)

    async def completions(self, request: Request) -> Response:
        return await self._respond(request, CompletionRequest)

    def _check_name(self, model: str | None) -> None:
        if model not in (None, self._name):
            raise ApiError(404, "model_not_found", f"This server has one model, {self._name}. Ask for that.", "model")

    def _prepare(
        self, kind: type[GenerationRequest], body: bytes, client: str
    ) -> tuple[GenerationRequest, list[Job], Answer]:
        check_json(body, self._service.max_context)
        asked, tokenizer = kind.parse(body), self._service.tokenizer
        self._check_name(asked.model)
        jobs = asked.jobs(self._service)
        scope = asked.cache_scope(client)
        for job in jobs:
            job.cache_scope, job.holds_scores = scope, job.top_logprobs is not None
        self._service.scheduler.check_fits(jobs)
        if isinstance(asked, CompletionRequest):
            return asked, jobs, CompletionAnswer(self._name, tokenizer, jobs, asked)
        return asked, jobs, ChatAnswer(self._name, tokenizer, jobs)

    async def _respond(self, request: Request, kind: type[GenerationRequest]) -> Response:
        asked, jobs, answer = await asyncio.to_thread(
            self._prepare, kind, await read_body(request, self._max_body), request.state.client
        )
        request.state.until_sent.callback(self._service.scheduler.release, jobs)
        events = self._events(request, jobs)
        if asked.stream:
            chunks = _stream(answer, events, include_usage=asked.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")
        async with aclosing(events):
            async for indexed in events:
                if indexed is not None:
                    answer.push(*indexed)
        return await asyncio.to_thread(_whole, answer, has_scores=jobs[0].top_logprobs is not None)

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


async def _stream(
    answer: Answer, events: AsyncGenerator[tuple[int, Event] | None], *, include_usage: bool
) -> AsyncGenerator[str]:
    """Server-sent events. An error that comes after the status has been sent is the last of them."""
    no_usage = {"usage": None} if include_usage else {}

    def gained(index: int) -> str:
        return "".join(_data(chunk | no_usage) for chunk in answer.chunks(index))

    for chunk in answer.opening():
        yield _data(chunk | no_usage)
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
        yield _data(error.body)
        return
    if include_usage:
        yield _data(answer.usage_chunk())
    yield "data: [DONE]\n\n"


def _whole(answer: Answer, *, has_scores: bool) -> Response:
    if not has_scores:
        return json_response(answer.whole())
    body = bytearray()
    for piece in json.JSONEncoder().iterencode(answer.whole()):  # `dumps` would hold the GIL, for seconds
        body += piece.encode()
    return Response(memoryview(body), media_type="application/json")


def _data(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


async def _show_error(request: Request, error: Exception) -> Response:
    param = "messages" if request.url.path.endswith("/chat/completions") else "prompt"
    match error:
        case ApiError():
            return error_response(error)
        case ContextError():
            return error_response(ApiError(400, "context_length_exceeded", str(error), param))
        case LongctxError():
            return error_response(ApiError(400, "invalid_prompt", str(error), param))
        case HTTPException(status_code=status):
            message = f"There is no {request.method} {request.url.path}. Try POST /v1/chat/completions."
            return error_response(ApiError(status, "unknown_route", message))
    return error_response(ApiError(500, "internal_error", f"The server failed with {type(error).__name__}."))

"""Applies `access` and `limits` to HTTP requests, before any work is done for them."""

import asyncio
import json
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longctx.serving.access import Access
from longctx.serving.api_error import ApiError
from longctx.serving.limits import check_body, check_queue
from longctx.serving.metrics import Metrics

BODY_SECONDS = 60  # for a request's body to arrive, and for a client to take each piece of a response
_PIECE_BYTES = 2**16


def json_response(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a name that is not valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    body = error.anthropic_body if path.startswith("/v1/messages") else error.body
    return json_response(body, error.status, error.headers)


class Guard:
    """Middleware. A request holds its place until the last byte of its response, streamed or not.

    It gives the routes `request.state.client`, and the `ExitStack` `request.state.until_sent` for what else they hold.
    """

    def __init__(self, app: ASGIApp, access: Access, max_requests: int, metrics: Metrics) -> None:
        self._app, self._access, self._max_requests, self._metrics = app, access, max_requests, metrics
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                await self._serve(scope, receive, partial(self._send, send, deadline))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            client = self._access.client(scope["path"], Headers(scope=scope))
            if takes_place := scope["method"] == "POST":
                check_queue(self._requests, self._max_requests)
        except ApiError as refusal:
            await error_response(refusal, scope["path"])(scope, receive, send)
            return
        self._requests += takes_place
        try:
            with ExitStack() as until_sent:
                await self._app({**scope, "state": {"client": client, "until_sent": until_sent}}, receive, send)
        finally:
            self._requests -= takes_place

    async def _send(self, send: Send, deadline: asyncio.Timeout, message: Message) -> None:
        """In pieces, since uvicorn would take a whole body at once, and keep it for as long as the client likes."""
        if message["type"] == "http.response.start":
            self._metrics.responses.labels(message["status"]).inc()
            await send(message)
            return
        body = message.get("body", b"")
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            more = message.get("more_body", False) or start + _PIECE_BYTES < len(body)
            deadline.reschedule(asyncio.get_running_loop().time() + BODY_SECONDS)
            await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": more})
        deadline.reschedule(None)


async def read_body(request: Request, limit: int) -> bytes:
    check_body(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                check_body(len(body), limit)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "body_incomplete", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)

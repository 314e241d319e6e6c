"""What a request has to pass before any work is done for it: the key, the queue and the size of its body."""

import asyncio
import json
import secrets
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longctx.display.units import format_bytes
from longctx.serving.metrics import Metrics
from longctx.serving.protocol import ApiError

BODY_SECONDS = 60


def json_response(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a name that is not valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return json_response(error.body, error.status, headers.get(error.status))


class Guard:
    """Middleware. A request holds its place until the last byte of its response, streamed or not."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_requests: int, metrics: Metrics) -> None:
        self._app, self._api_key, self._max_requests, self._metrics = app, api_key, max_requests, metrics
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        if (refusal := self._refusal(scope)) is not None:
            await error_response(refusal)(scope, receive, counting)
            return
        takes_place = scope["method"] == "POST"
        self._requests += takes_place
        try:
            await self._app(scope, receive, counting)
        finally:
            self._requests -= takes_place

    def _refusal(self, scope: Scope) -> ApiError | None:
        if self._api_key is not None and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                return ApiError(401, "invalid_api_key", "Send the server's API key, as `Authorization: Bearer KEY`.")
        if scope["method"] == "POST" and self._requests >= self._max_requests:
            message = f"The server has {self._max_requests:,} requests already. Try again, or raise --max-requests."
            return ApiError(429, "queue_full", message)
        return None


async def read_body(request: Request, limit: int) -> bytes:
    message = f"The body is larger than {format_bytes(limit)}. Send less, or raise --max-body."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, "body_too_large", message)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise ApiError(413, "body_too_large", message)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "body_incomplete", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)

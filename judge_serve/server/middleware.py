"""Authentication, same-origin checks and request size limits."""

import asyncio
import json
from hmac import compare_digest
from http import HTTPStatus

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from judge_serve.network import is_loopback
from judge_serve.server.limits import HttpError, ServerLimits

STATIC_PATH = "/static"
PUBLIC_PATHS = ("/", "/health", "/ready", "/docs", "/openapi.json")
"""Paths that run no inference and expose no data. Every other path requires authentication."""


def build_error_response(error: HttpError) -> Response:
    """Serialize `error` in OpenAI's error format."""
    error_type = HTTPStatus(error.status).name.lower()
    headers = {"retry-after": "1"} if error.retry else {}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    body = json.dumps({"error": {"message": str(error), "type": error_type}})
    return Response(body, error.status, headers, "application/json")


class AccessMiddleware:
    """Requires `api_key`, or a same-origin loopback request without one, and enforces `limits`."""

    def __init__(self, app: ASGIApp, api_key: str | None, limits: ServerLimits) -> None:
        self.app = app
        self.api_key = api_key
        self.limits = limits
        self.active_request_count = 0
        self.buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        is_public_path = path in PUBLIC_PATHS or path.startswith(f"{STATIC_PATH}/")
        is_public = is_public_path and request.method in ("GET", "HEAD")
        try:
            if self.api_key is None:
                _validate_origin(request.headers, is_public)
            elif not is_public:
                _validate_api_key(request.headers, self.api_key)
            if request.method == "POST":
                await self._handle_post(request, send)
            else:
                await self.app(scope, receive, send)
        except HttpError as error:
            await build_error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _handle_post(self, request: Request, send: Send) -> None:
        self._validate_body_size(int(request.headers.get("content-length", 0)))
        if self.active_request_count >= self.limits.max_active_requests:
            raise HttpError(429, "Too many requests are in progress. Retry later.", retry=True)
        body = bytearray()
        self.active_request_count += 1
        try:
            await self._read_body(request, body)
            _validate_json(body)
            pending_messages: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay_body() -> Message:
                return pending_messages.pop() if pending_messages else await request.receive()

            await self.app(request.scope, replay_body, send)
        finally:
            self.active_request_count -= 1
            self.buffered_bytes -= len(body)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        timeout = self.limits.body_timeout
        try:
            async with asyncio.timeout(timeout):
                async for chunk in request.stream():
                    body += chunk
                    self.buffered_bytes += len(chunk)
                    self._validate_body_size(len(body))
                    if self.buffered_bytes > self.limits.max_buffered_bytes:
                        raise HttpError(429, "The request buffer is full. Retry later.", retry=True)
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {timeout:g} s.") from None

    def _validate_body_size(self, size: int) -> None:
        if size > (limit := self.limits.max_body_bytes):
            raise HttpError(413, f"The body exceeds {limit:,} bytes. Split the request.")


def _validate_json(body: bytearray) -> None:
    """Reject NaN, lone surrogates and deep nesting, all of which FastAPI's parser accepts."""
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.") from error


def _validate_api_key(headers: Headers, api_key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not compare_digest(token.strip().encode(), api_key.encode()):
        raise HttpError(401, "Send the server's API key as `Authorization: Bearer KEY`.")


def _validate_origin(headers: Headers, is_public: bool) -> None:
    """Block DNS rebinding and cross-site requests."""
    host = headers.get("host", "")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(hostname):
        raise HttpError(403, "Without an API key, `Host` must be localhost or a loopback address.")
    server_origin = f"http://{host}"
    is_cross_site = headers.get("origin", server_origin) != server_origin
    is_cross_site |= headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_cross_site and not is_public:
        raise HttpError(403, "Cross-site requests are not allowed.")

"""What one request may ask for, and the checks that turn it away before its body is read."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 64 * 2**20
MAX_IMAGES = 64
MAX_LABELS = 1000
MAX_WAITING_REQUESTS = 64
_PUBLIC = ("/", "/health", "/docs", "/openapi.json")
_TOO_LARGE = f"The request is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send fewer images."


class RequestGuard:
    """Checks the token, the body's size and the length of the queue."""

    def __init__(self, app: ASGIApp, token: str | None):
        self._app = app
        self._token = token
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif refusal := self._refusal(scope):
            await refusal(scope, receive, send)
        else:
            self._waiting += scope["method"] == "POST"
            try:
                await self._app(scope, _counting(receive), send)
            finally:
                self._waiting -= scope["method"] == "POST"

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._token and scope["path"] not in _PUBLIC:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.encode("latin1"), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                detail = "This server needs a token. Send it as: Authorization: Bearer TOKEN"
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413)
        if scope["method"] == "POST" and self._waiting >= MAX_WAITING_REQUESTS:
            detail = f"{MAX_WAITING_REQUESTS} requests are already waiting. Try again shortly."
            return JSONResponse({"detail": detail}, 503, {"Retry-After": "1"})
        return None


def _counting(receive: Receive) -> Callable[[], Awaitable[Message]]:
    """A body sent in chunks states no length, so it is measured as it arrives."""
    received = 0

    async def counted() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counted

"""What one request may ask for, and the checks that turn it away before any work is done."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import File, HTTPException, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, Headers
from starlette.exceptions import HTTPException as Refusal
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diki.errors import UsageError

MAX_BODY_BYTES = 64 * 2**20
MAX_IMAGES = 64
MAX_PIXELS = 51_000_000  # leaves room in PIXELS_IN_FLIGHT for a phone's photo beside it
MAX_LABELS = 1000
_MAX_FIELDS = MAX_LABELS + 100  # of a form. Starlette alone would stop at 1,000
MAX_WAITING_REQUESTS = 64
STALL_SECONDS = 10
LEAST_BYTES_A_SECOND = 2000
SHUTDOWN_SECONDS = 5  # for requests under way; Docker kills after 10
_TOO_LARGE = f"The request is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send fewer images."
_CLOSE, _RETRY = {"Connection": "close"}, {"Retry-After": "1"}
Images = Annotated[list[UploadFile], File(description=f"An image file. Up to {MAX_IMAGES}.")]


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise UsageError(f"{count} images are over the limit of {MAX_IMAGES}. Send fewer.")


class FormRoute(APIRoute):
    """A route whose form has room for all that the limits above allow."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_room(request: Request) -> Response:
            return await handle(_FormRequest(request.scope, request.receive))

        return with_room


class _FormRequest(Request):
    async def form(self, **limits: Any) -> FormData:  # type: ignore[override]
        try:
            return await super().form(max_fields=_MAX_FIELDS)
        except Refusal as error:
            if not error.detail.startswith("Too many"):
                raise
            limit = f"{MAX_IMAGES} images or {MAX_LABELS} labels"
            raise Refusal(422, f"The form is over the limit of {limit}. Send fewer.") from None


class RequestGuard:
    """Middleware that checks a request's body. A request queues only once its body is whole."""

    def __init__(self, app: ASGIApp):
        self._app = app
        self._uploads: set[_Upload] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            await JSONResponse({"detail": _TOO_LARGE}, 413)(scope, receive, send)
            return
        upload = _Upload(receive, headers)

        async def checked() -> Message:
            if upload.is_whole:
                return await receive()
            message = await upload.receive()
            self._check_room()
            return message

        self._uploads.add(upload)
        try:
            await self._app(scope, checked, send)
        except asyncio.CancelledError:
            detail = "The server is shutting down. Try again shortly."
            await JSONResponse({"detail": detail}, 503, _CLOSE | _RETRY)(scope, receive, send)
        finally:
            self._uploads.remove(upload)

    def _check_room(self) -> None:
        waiting = sum(upload.is_whole for upload in self._uploads)
        held = sum(upload.received for upload in self._uploads)
        if waiting > MAX_WAITING_REQUESTS or held > MAX_WAITING_REQUESTS * MAX_BODY_BYTES:
            detail = f"{MAX_WAITING_REQUESTS} requests are already waiting. Try again shortly."
            raise HTTPException(503, detail, _RETRY)


class _Upload:
    """A request's body, checked as it arrives, since a chunked body states no length."""

    def __init__(self, receive: Receive, headers: Headers):
        self.received = 0
        self.is_whole = False
        self._receive = receive
        self._started = time.monotonic()
        boundary = parse_options_header(headers.get("content-type"))[1].get(b"boundary")
        self._awaited_end = b"--%b--" % boundary if boundary else b""
        self._tail = b""

    async def receive(self) -> Message:
        behind = time.monotonic() - self._started - self.received / LEAST_BYTES_A_SECOND
        try:
            async with asyncio.timeout(STALL_SECONDS - max(behind, 0)):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, "The upload stalled. Send it again.", _CLOSE) from None
        self._note(message.get("body", b""))
        if self.received > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        self.is_whole = not message.get("more_body")
        if self.is_whole and self._awaited_end:  # the parser would drop the last file in silence
            raise HTTPException(400, "The form is cut off before its end. Send it again.")
        return message

    def _note(self, chunk: bytes) -> None:
        self.received += len(chunk)
        recent = self._tail + chunk
        if self._awaited_end in recent:
            self._awaited_end = b""
        self._tail = recent[-len(self._awaited_end) :] if self._awaited_end else b""

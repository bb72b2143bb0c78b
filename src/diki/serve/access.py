"""Check who may ask: the token and, on a teaching server, the site that a browser comes from."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PUBLIC = ("/", "/ask", "/health", "/docs", "/openapi.json")
_PRIVATE_HEADERS = {
    "Cache-Control": "no-store",  # or a deleted picture would live on in the browser's cache
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Access:
    def __init__(self, app: ASGIApp, token: str | None, own_site_only: bool):
        self._app = app
        self._token = token
        self._own_site_only = own_site_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def marked(message: Message) -> None:
            if self._own_site_only and message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_PRIVATE_HEADERS)
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self._app)(scope, receive, marked)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        is_public = path in _PUBLIC or path.startswith("/static/")
        # A site can point its own name at this machine, but it cannot know the token.
        if self._own_site_only and not self._token and not _is_local(headers.get("host", "")):
            detail = "Open this server as localhost or 127.0.0.1. Any other name needs a token."
            return JSONResponse({"detail": detail}, 403)
        if self._own_site_only and not is_public and _is_from_elsewhere(headers):
            return JSONResponse({"detail": "Only this server's own page may ask that."}, 403)
        if self._token and not is_public:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.encode("latin1"), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                problem = "That token is wrong" if given else "This server needs a token"
                detail = f"{problem}. Send it as: Authorization: Bearer TOKEN"
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _is_from_elsewhere(headers: Headers) -> bool:
    """Say whether a browser sent the request from another site.

    Browsers send `Sec-Fetch-Site` only to loopback and over TLS, so `Origin` is the fallback.
    Programs send neither.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")

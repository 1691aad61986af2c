"""Who may ask, and how much: the token, other web sites, and the limits on bodies and waiting requests."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY = 50_000_000  # bytes
MAX_WAITING = 64  # requests with a body
TOO_LARGE = f"the request is over the limit of {MAX_BODY // 10**6} MB"
PROTECTIONS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def part_of(address: str, part: str) -> str | None:
    with suppress(ValueError):
        return getattr(urlsplit(address), part)
    return None


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token, self.waiting = app, token, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received, has_body = 0, scope["method"] not in ("GET", "HEAD")

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY:
                raise HTTPException(413, TOO_LARGE)
            return message

        async def protected_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(PROTECTIONS)
            await send(message)

        if refusal := self.refusal(Headers(scope=scope), has_body, scope["path"]):
            return await refusal(scope, receive, protected_send)
        self.waiting += has_body
        try:
            await self.app(scope, limited_receive, protected_send)
        finally:
            self.waiting -= has_body

    def refusal(self, headers: Headers, has_body: bool, path: str) -> JSONResponse | None:
        if not self.token and not is_loopback(part_of("//" + headers.get("host", ""), "hostname")):
            # Another site can make its own name resolve to this machine.
            return refuse(403, "without a token, the service answers only to localhost")
        if is_from_another_site(headers) and (has_body or path != "/"):  # a link may open the page
            return refuse(403, "requests from other web sites are refused")
        if self.token and not hmac.compare_digest(token_in(headers), self.token.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="cat2real: any name, and the token as the password"'}
            return refuse(401, "send the header Authorization: Bearer TOKEN", challenge)
        if int(headers.get("content-length", 0)) > MAX_BODY:
            return refuse(413, TOO_LARGE)
        if has_body and self.waiting >= MAX_WAITING:
            return refuse(503, f"{MAX_WAITING} requests are already waiting", {"Retry-After": "1"})
        return None


def refuse(status: int, reason: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": reason}, status, headers)


def is_from_another_site(headers: Headers) -> bool:
    """Browsers say so. Over plain HTTP to another machine, they only name the origin."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and part_of(headers["origin"], "netloc") != headers.get("host")


def token_in(headers: Headers) -> bytes:
    """A program sends it as a bearer token, and a browser as the password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.casefold() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.casefold() == "bearer" else b""

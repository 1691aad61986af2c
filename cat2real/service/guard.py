"""Who may ask, and how much: the token, other web sites, and the limits on bodies and waiting requests."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY = 50_000_000  # bytes
MAX_WAITING, MAX_HELD = 64, 250_000_000  # requests with a body, and the bytes of all those bodies
FORM_LIMITS: Any = {"max_fields": 200_000, "max_part_size": MAX_BODY}
FROM_OUR_PAGE = "x-cat2real"  # a browser lets no other site send a header of its own without our consent
TOO_LARGE = f"the request is over the limit of {MAX_BODY // 10**6} MB"
BUSY = "too many requests are already waiting: try again"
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
        self.app, self.token, self.waiting, self.held = app, token, 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, received, has_body = Headers(scope=scope), 0, scope["method"] not in ("GET", "HEAD")
        size = int(headers.get("content-length", 0))

        async def limited_receive() -> Message:
            nonlocal received, size
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY:
                raise HTTPException(413, TOO_LARGE)
            if received > size:  # it has not said how long it is
                self.held, size = self.held + received - size, received
                if self.held > MAX_HELD:
                    raise HTTPException(503, BUSY, {"Retry-After": "1"})
            return message

        async def protected_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(PROTECTIONS)
            await send(message)

        if refusal := self.refusal(headers, has_body, size, scope["path"]):
            return await refusal(scope, receive, protected_send)
        self.waiting, self.held = self.waiting + has_body, self.held + size
        try:
            await self.app(scope, limited_receive, protected_send)
        finally:
            self.waiting, self.held = self.waiting - has_body, self.held - size

    def refusal(self, headers: Headers, has_body: bool, size: int, path: str) -> JSONResponse | None:
        if not self.token and not is_loopback(part_of("//" + headers.get("host", ""), "hostname")):
            # Another site can make its own name resolve to this machine.
            return refuse(403, "without a token, the service answers only to localhost")
        if is_from_another_site(headers) and (has_body or not (path == "/" or path.startswith("/page/"))):
            return refuse(403, "requests from other web sites are refused")
        if self.token and not hmac.compare_digest(token_in(headers), self.token.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="cat2real: any name, and the token as the password"'}
            return refuse(401, "send the header Authorization: Bearer TOKEN", challenge)
        if size > MAX_BODY:
            return refuse(413, TOO_LARGE)
        if has_body and (self.waiting >= MAX_WAITING or self.held + size > MAX_HELD):
            return refuse(503, BUSY, {"Retry-After": "1"})
        return None


def refuse(status: int, reason: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": reason}, status, headers)


def is_from_another_site(headers: Headers) -> bool:
    """Browsers say so. Over plain HTTP to another machine, they only name the origin, and a proxy may hide ours."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return (
        "origin" in headers
        and FROM_OUR_PAGE not in headers
        and part_of(headers["origin"], "netloc") != headers.get("host")
    )


def token_in(headers: Headers) -> bytes:
    """A program sends it as a bearer token, and a browser as the password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.casefold() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.casefold() == "bearer" else b""

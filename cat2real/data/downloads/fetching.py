"""One HTTP download, from an address that a table has given us and that we therefore do not trust."""

import ipaddress
import re
import socket
import threading
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import socksio

from cat2real.data.pictures import BadImage
from cat2real.errors import UserError

MAX_BYTES = 50_000_000
SILENCE, DEADLINE, LONGEST_WAIT = 20, 120, 120  # seconds: without a byte; for a whole image; for a Retry-After
ATTEMPTS, FIRST_PAUSE, REDIRECTS = 3, 0.5, 5
GIVE_UP_AFTER = 24  # images in a row that a host has not served, lest a dead one take all night
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
LOCAL_NAME = re.compile(r"[^.]*\.?|.*\.(local|localhost|localdomain|internal|lan|home|corp|arpa)\.?", re.IGNORECASE)
NAT64 = ipaddress.ip_network("64:ff9b::/96")


class TryAgain(BadImage):
    def __init__(self, reason: str, after: float | None = None) -> None:
        super().__init__(reason)
        self.after = after


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # it may be an IPv4 address in other clothes
        embeds = ip in NAT64 or int(ip) < 2**32
        ip = ip.ipv4_mapped or ip.sixtofour or (ipaddress.IPv4Address(int(ip) % 2**32) if embeds else ip)
    return ip.is_global and not (ip.is_multicast or getattr(ip, "is_site_local", False))


def check_host(host: str, addresses: Sequence[str], allowed: Sequence[str]) -> None:
    if host.casefold() not in allowed and not all(map(is_public, addresses)):
        raise BadImage(f"{host} is a loopback, private or link-local address. If it is yours, pass --allow-host {host}")


def proxy_for(url: httpx.URL) -> str | None:
    """By the usual variables. httpx would read them too, but fails on an IPv6 range in NO_PROXY."""
    proxies = urllib.request.getproxies()
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip(" []"), strict=False):
                return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class Routes(httpx.BaseTransport):
    """Each request goes directly, or through its proxy."""

    def __init__(self) -> None:
        self.transports: dict[str | None, httpx.HTTPTransport] = {}
        self.opening = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with self.opening:
            if (proxy := proxy_for(request.url)) not in self.transports:
                try:
                    self.transports[proxy] = httpx.HTTPTransport(proxy=proxy)
                except (ValueError, httpx.InvalidURL):
                    raise UserError(
                        "the proxy variables cannot be used: write http://HOST:PORT or socks5://HOST:PORT"
                    ) from None
        return self.transports[proxy].handle_request(request)

    def close(self) -> None:
        for transport in self.transports.values():
            transport.close()


class Fetcher(httpx.Client):
    """It can be shared between threads."""

    def __init__(self, allowed: Sequence[str]) -> None:
        headers = {"User-Agent": "cat2real", "Accept-Encoding": "identity"}
        super().__init__(timeout=SILENCE, headers=headers, transport=Routes())
        self.allowed = [host.strip(" []").casefold() for hosts in allowed for host in hosts.split(",")]
        self.failures: dict[str, int] = {}  # in a row, for each host
        self.not_before: dict[str, float] = {}  # a Retry-After holds for all of a host's images

    def fetch(self, address: str, conditions: dict[str, str]) -> tuple[bytes | None, dict[str, str]]:
        """The content, or None if `conditions` show it unchanged; and the conditions for next time."""
        try:
            url = httpx.URL(address)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise BadImage(f"not a valid URL ({error})") from None
        if self.failures.get(url.host, 0) >= GIVE_UP_AFTER:
            raise BadImage(f"{url.host} has failed {GIVE_UP_AFTER} times in a row, and is not asked again this time")
        for attempt in range(ATTEMPTS):
            while (wait := self.not_before.get(url.host, 0) - time.monotonic()) > 0:
                if wait > LONGEST_WAIT:
                    raise BadImage(f"{url.host} has asked to be left alone for {wait:.0f} more seconds")
                time.sleep(wait)
            try:
                result = self.follow(url, conditions)
            except TryAgain as error:
                reason, pause = str(error), FIRST_PAUSE * 2**attempt if error.after is None else error.after
                if error.after is not None or attempt < ATTEMPTS - 1:
                    self.not_before[url.host] = max(self.not_before.get(url.host, 0), time.monotonic() + pause)
                if pause > LONGEST_WAIT:
                    break
            else:
                self.failures[url.host] = 0
                return result
        self.failures[url.host] = self.failures.get(url.host, 0) + 1
        raise BadImage(reason)

    def follow(self, url: httpx.URL, conditions: dict[str, str]) -> tuple[bytes | None, dict[str, str]]:
        """Redirects are followed here, so that each is checked. Validators go only to the address that gave them."""
        validators = {name: value for name, value in conditions.items() if name != "address"}
        try:
            for _ in range(REDIRECTS + 1):
                asked = validators if conditions.get("address") == str(url) else {}
                with self.stream("GET", url, headers=asked, extensions=self.guard(url)) as response:
                    if response.status_code == 304 and asked:
                        return None, conditions
                    if not response.has_redirect_location:
                        return body(response), conditions_of(response) | {"address": str(url)}
                    url = url.join(response.headers["Location"])
        except (httpx.TransportError, socket.gaierror, socksio.SOCKSError) as error:
            raise TryAgain(f"cannot be fetched ({str(error) or type(error).__name__})") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise BadImage(f"cannot be fetched ({error})") from None
        raise BadImage(f"more than {REDIRECTS} redirects")

    def guard(self, url: httpx.URL) -> dict[str, Any]:
        """Check the host now, and once more when connected: a name can resolve differently the second time."""
        if url.scheme not in ("http", "https") or not url.host:
            raise BadImage("only http and https URLs are fetched")
        host = url.raw_host.decode()
        try:
            addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None)]
        except socket.gaierror:
            if not proxy_for(url):
                raise
            addresses = ["0.0.0.0"] if LOCAL_NAME.fullmatch(host) else []  # only the proxy can resolve it
        check_host(url.host, addresses, self.allowed)
        dialled = []

        def trace(event: str, details: dict[str, Any]) -> None:
            if event.endswith("connect_tcp.started"):
                dialled.append(details["host"])
            elif event.endswith("connect_tcp.complete") and dialled[-1] == host:  # and not the user's proxy
                stream = details["return_value"]
                try:
                    check_host(url.host, [stream.get_extra_info("server_addr")[0]], self.allowed)
                except BadImage:
                    stream.close()
                    raise

        return {"trace": trace}


def body(response: httpx.Response) -> bytes:
    if response.status_code in WORTH_RETRYING:
        raise TryAgain(f"the server answers {response.status_code}", retry_after(response.headers.get("Retry-After")))
    if response.status_code != 200:
        raise BadImage(f"the server answers {response.status_code}")
    content, deadline = bytearray(), time.monotonic() + DEADLINE
    announced = int(response.headers.get("Content-Length", 0))
    for block in response.iter_bytes():
        content += block
        if max(announced, len(content)) > MAX_BYTES:
            raise BadImage(f"over the limit of {MAX_BYTES // 10**6} MB")
        if time.monotonic() > deadline:
            raise BadImage(f"not downloaded within {DEADLINE} seconds")
    return bytes(content)


def conditions_of(response: httpx.Response) -> dict[str, str]:
    pairs = {"If-None-Match": "ETag", "If-Modified-Since": "Last-Modified"}
    return {ask: value for ask, told in pairs.items() if (value := response.headers.get(told)) and value.isascii()}


def retry_after(value: str | None) -> float | None:
    """It is a number of seconds, or a date."""
    with suppress(ValueError):
        if value:
            return int(value) if value.isdecimal() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None

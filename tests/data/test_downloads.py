"""Image URLs, against a server of our own on loopback. Other addresses are only ever given to the check."""

import io
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from kit import pattern, write_csv

from cat2real import Recognizer, UserError
from cat2real.data.catalogs import read_catalog
from cat2real.data.downloads import fetching, read_record
from cat2real.data.tables.reading import Reading


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        plans = self.server.plans.get(self.path, [(404, {}, b"")])
        status, headers, content = plans.pop(0) if len(plans) > 1 else plans[0]
        if "ETag" in headers and self.headers["If-None-Match"] == headers["ETag"]:
            status, content = 304, b""
        self.server.served.append((self.path, status, time.monotonic()))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def image(seed):
    pattern(seed).save(file := io.BytesIO(), "PNG")
    return 200, {"ETag": f'"{seed}"'}, file.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fetching, "FIRST_PAUSE", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.plans, http.served, http.url = (
            {f"/{i}": [image(i)] for i in range(12)},
            [],
            f"http://127.0.0.1:{http.server_port}",
        )
        threading.Thread(target=http.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield http
        http.shutdown()


def problem(folder, url, allowed=("127.0.0.1",)):
    write_csv(folder / "catalog.csv", [["product_id", "image"], [1, url]])
    return read_catalog(folder, Reading(allow_host=allowed)).images[0].problem


def test_later_nights_fetch_only_what_has_changed(server, shop):
    shop.edit(lambda rows: [row | {"image": f"{server.url}/{i}"} for i, row in enumerate(rows)])
    assert "embedded" not in shop.index("--allow-host", "127.0.0.1")  # the same images as from the files
    server.served.clear()
    server.plans |= {"/0": [image(99)], "/2": [(500, {}, b"")], "/4": [(200, {}, b"<html>Sorry</html>")]}
    assert shop.index() == {"products": 6, "images": 12, "images changed": 1, "embedded": 1}
    assert sorted(status for _, status, _ in server.served) == [200, 200, *[304] * 9, 500, 500, 500]
    found = Recognizer(shop.file).predict([pattern(99), pattern(2), pattern(4)])
    assert [p.matches[0][::2][:2] for p in found] == [(f"p{p}", pytest.approx(1)) for p in range(3)]


def test_retry_after_is_honoured(server, tmp_path):
    server.plans["/0"] = [(429, {"Retry-After": "1"}, b""), image(0)]
    assert not problem(tmp_path, f"{server.url}/0")
    (*_, first), (*_, second) = server.served
    assert second - first >= 1


def test_what_is_too_large_or_never_ends_is_given_up(server, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_BYTES", 50)
    server.plans |= {"/loop": [(302, {"Location": "/loop"}, b"")], "/later": [(503, {"Retry-After": "9999"}, b"")]}
    for path, cause in (("/0", "over the limit"), ("/loop", "redirects"), ("/later", "503"), ("/gone", "404")):
        assert cause in problem(tmp_path, server.url + path)


def test_a_silent_server_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "SILENCE", 0.05)
    monkeypatch.setattr(fetching, "FIRST_PAUSE", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in problem(tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}/a.jpg")


def test_loopback_needs_its_name_allowed_also_after_a_redirect(server, tmp_path):
    assert "--allow-host 127.0.0.1" in problem(tmp_path, f"{server.url}/0", allowed=()) and not server.served
    for target, cause in (
        (f"http://localhost:{server.server_port}/0", "--allow-host localhost"),
        ("file:///a.png", "only http"),
    ):
        server.plans["/away"] = [(302, {"Location": target}, b"")]
        assert cause in problem(tmp_path, f"{server.url}/away")
    assert {path for path, *_ in server.served} == {"/away"}


def test_a_name_that_changes_its_address_is_caught_on_connecting(server, tmp_path, monkeypatch):
    verdicts = iter([True, False])  # public when it is looked up, and not when it is connected to
    monkeypatch.setattr(fetching, "is_public", lambda _: next(verdicts))
    assert "--allow-host" in problem(tmp_path, f"{server.url}/0", allowed=()) and not server.served


def test_which_addresses_are_public():
    private = (
        "127.0.0.2 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1%1 fd00::1"
    )
    disguised = "::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(fetching.is_public, f"{private} {disguised}".split()))
    assert all(map(fetching.is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


@pytest.mark.parametrize(
    "record", ["", "[]", '{"size": 3, "conditions": 1, "checked": 0}', '{"size": 9, "conditions": {}}']
)
def test_a_damaged_copy_or_record_is_not_trusted(tmp_path, record):
    (tmp_path / "copy").write_bytes(b"abc")
    (tmp_path / "copy.json").write_text('{"size": 3, "conditions": {"If-None-Match": "a"}, "checked": 1}')
    assert read_record(tmp_path / "copy")["conditions"] == {"If-None-Match": "a"}
    (tmp_path / "copy.json").write_text(record)
    assert read_record(tmp_path / "copy") == {}


def test_a_repointed_redirect_is_fetched_anew(server, tmp_path):
    server.plans |= {"/a": [image(1)], "/b": [(200, image(1)[1], image(2)[2])]}  # another picture, with the same ETag
    write_csv(tmp_path / "catalog.csv", [["product_id", "image"], [1, f"{server.url}/latest"]])
    for target, seed in (("/a", 1), ("/a", 1), ("/b", 2)):
        server.plans["/latest"] = [(302, {"Location": target}, b"")]
        (copy,) = read_catalog(tmp_path, Reading(allow_host=["127.0.0.1"]), refresh=True).images
        assert Path(copy.path).read_bytes() == image(seed)[2]
    assert [status for path, status, _ in server.served if path != "/latest"] == [200, 304, 200]


def test_a_long_retry_after_holds_for_the_whole_host(server):
    server.plans = {f"/{i}": [(429, {"Retry-After": "300"}, b"")] for i in range(5)}
    with fetching.Fetcher(["127.0.0.1"]) as fetcher:
        for i in range(5):
            with pytest.raises(UserError, match="429|left alone"):
                fetcher.fetch(f"{server.url}/{i}", {})
    assert len(server.served) == 1


@pytest.fixture
def proxied(server, monkeypatch):
    """Our server is the proxy, and no name but its own can be resolved."""

    def resolve(host, *args, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            raise socket.gaierror("unknown")
        return real(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for name in [name for name in os.environ if name.casefold().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", server.url)
    return server


def test_names_that_only_the_proxy_can_resolve(proxied, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "fd00::/8,10.0.0.0/8,.own.test")
    proxied.plans["http://shop.test/0"] = [image(0)]
    assert not problem(tmp_path, "http://shop.test/0", allowed=())
    assert "--allow-host intranet" in problem(tmp_path, "http://intranet/0", allowed=())
    direct = ["http://[fd00::1]/", "http://10.1.2.3/", "http://a.own.test/"]
    assert [fetching.proxy_for(httpx.URL(url)) for url in [*direct, "http://shop.test"]] == [None] * 3 + [proxied.url]


def test_a_socks_proxy_is_used_or_refused_with_the_reason(proxied, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "SILENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as socks:
        monkeypatch.setenv("http_proxy", f"socks5://127.0.0.1:{socks.getsockname()[1]}")
        threading.Thread(target=lambda: [socks.accept()[0].close() for _ in range(3)], daemon=True).start()
        assert "cannot be fetched" in problem(tmp_path, "http://shop.test/0")
    monkeypatch.setenv("http_proxy", "socks4://127.0.0.1:1")
    with pytest.raises(UserError, match="proxy variables"):
        problem(tmp_path, "http://shop.test/0")


def test_a_login_page_at_every_address_is_no_quiet_night(server, shop):
    shop.edit(lambda rows: [row | {"image": f"{server.url}/{i}"} for i, row in enumerate(rows)])
    shop.index("--allow-host", "127.0.0.1")
    before, server.plans = shop.file.read_bytes(), {f"/{i}": [(200, {}, b"<html>Log in</html>")] for i in range(12)}
    with pytest.raises(UserError, match="no readable image"):
        shop.index()
    assert shop.file.read_bytes() == before


def test_signed_addresses_leave_no_old_downloads(server, shop, tmp_path):
    for night in range(3):
        server.plans |= {f"/{i}?{night}": [image(i)] for i in range(12)}
        shop.edit(lambda rows, n=night: [row | {"image": f"{server.url}/{i}?{n}"} for i, row in enumerate(rows)])
        shop.index("--allow-host", "127.0.0.1")
    assert len(list((tmp_path / "cache/downloads").glob("*/*"))) == 2 * 12

"""The HTTP service, as the real command on loopback."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from bays import pack
from kit import call, pattern, png, shelf_of, write_csv

from cat2real import Recognizer, UserError
from cat2real.model.embedding import Embedder
from cat2real.service import guard
from cat2real.service.live import Batcher, Live


def predict(client, *images, **fields):
    return client.post(
        "/predict", files=[("image", (f"{i}.png", image)) for i, image in enumerate(images)], data=fields
    )


def test_its_answers_equal_predicts(shop, serve, detector, tmp_path):
    shop.calibrate()
    _, client = serve("--detector", detector)
    crops, (shelf, boxes) = [pattern(i, 40 * (i % 4), i) for i in range(14)], shelf_of([0, 0, 2, 77])
    for i, image in enumerate([*crops, shelf]):
        image.save(tmp_path / f"{i}.png")
    write_csv(tmp_path / "boxes.csv", [["image", "x1", "y1", "x2", "y2"], *(["14.png", *box] for box in boxes)])
    (tmp_path / "only.txt").write_text("p0\np5")
    for response, rows in (
        (predict(client, *map(png, crops)), shop.predict(*(tmp_path / f"{i}.png" for i in range(14)))),
        (
            boxed := predict(client, png(shelf), boxes=json.dumps(boxes), only=["p0", "p5"]),
            shop.predict("--boxes", tmp_path / "boxes.csv", "--only", tmp_path / "only.txt"),
        ),
        (predict(client, png(shelf), detect="true"), shop.predict("--detector", detector, tmp_path / "14.png")),
    ):
        answers = [(p["status"], p["product_id"], p["name"], p["score"]) for p in response.json()["predictions"]]
        assert answers == [
            (r["status"], r["product_id"], r["name"], pytest.approx(float(r["score"]), abs=2e-4)) for r in rows
        ]
    assert [(c["product_id"], c["facings"]) for c in boxed.json()["counts"]] == [("p0", 2), ("p5", 0), ("", 2)]
    assert client.get("/health").json().items() >= dict(model="enc.pt", catalog="index.sqlite", products=6).items()
    assert client.get("/openapi.json").json()["paths"].keys() == {"/health", "/predict", "/audit"}

    mixed = predict(client, b"<html>", png(crops[0])).json()["predictions"]
    assert [p["status"] for p in mixed] == ["error", "ok"] and "damaged" in mixed[0]["note"]
    for fields in (
        dict(boxes="[[1, 2]]"),
        dict(boxes="[[0, 0, 1, NaN]]"),
        dict(boxes="[[0, 0, 0.5, 1]]"),
        dict(only="none"),
        dict(top=0),
    ):
        assert predict(client, png(shelf), **fields).status_code == 422
    assert client.post("/predict", data={"image": str(tmp_path / "0.png")}).status_code == 422


def test_a_sync_under_load_fails_no_request(shop, serve):
    _, client = serve()
    pattern(99).save(shop.data / "new.png")
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="new", image="new.png")])
    synced = threading.Event()

    def ask(i):
        while True:
            is_last = synced.is_set()
            own, new = predict(client, png(pattern(2 * i)), png(pattern(99))).raise_for_status().json()["predictions"]
            assert own["product_id"] == f"p{i}"
            if is_last:
                return new["product_id"]

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(ask, range(4))
        try:
            shop.index()
        finally:
            synced.set()
        assert list(answers) == ["new"] * 4
    shop.file.write_bytes(b"damaged" * 999)
    assert ask(0) == "new"


def test_requests_that_wait_share_a_batch(shop, monkeypatch):
    sizes, running, go_on, embed = [], threading.Event(), threading.Event(), Embedder.embed

    def slow(self, sources):
        sizes.append(len(sources))
        running.set(), go_on.wait()
        return embed(self, sources)

    monkeypatch.setattr(Embedder, "embed", slow)
    batcher = Batcher(Live(Recognizer(shop.file)))
    first = batcher.submit([pattern(0)])
    running.wait()
    others = [batcher.submit([pattern(i), b""][:: 1 if i else -1]) for i in range(2)]
    go_on.set()
    assert [list(future.result()[1].errors) for future in (first, *others)] == [[], [0], [1]] and sizes == [1, 4]


def test_other_sites_and_large_bodies_are_refused(serve):
    _, client = serve()
    decision = dict(reviewer="me", versions={1: 0}, verdict="skipped")
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test"},
    ):
        assert client.post("/review/decisions", json=decision, headers=headers).status_code == 403
        assert client.get("/review/packshot?product=p0", headers=headers).status_code == 403
    assert client.options("/review/undo", headers={"Origin": "http://other.test"}).status_code == 403  # no consent
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert client.get("/review/packshot?product=../catalog.csv").status_code == 404
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 60000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"  # before any of the body
    assert predict(client, *[b"x"] * 257).status_code == 413


def test_a_token_guards_everything(shop, serve):
    with pytest.raises(UserError, match="needs a token"):
        call("recognize", "serve", "--index", shop.file, "--host", "0.0.0.0")
    _, client = serve("--token", "secret")
    for path in ("/", "/page/main.js", "/health", "/review/packshot?product=p0"):
        assert client.get(path).status_code == client.get(path, auth=("", "wrong")).status_code == 401
        assert client.get(path, auth=("any", "secret")).status_code == 200
        assert client.get(path, headers={"Authorization": "Bearer secret"}).status_code == 200


def test_a_full_queue_and_an_unannounced_body_are_refused(shop, monkeypatch):
    from cat2real.service.app import make_app

    async def post(**options):
        transport = httpx.ASGITransport(make_app(Recognizer(shop.file), shop.data, None))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.post("/review/undo", **options)).status_code

    async def chunks():
        yield bytes(200)

    monkeypatch.setattr(guard, "MAX_BODY", 100)
    assert asyncio.run(post(content=chunks())) == 413
    monkeypatch.setattr(guard, "MAX_BODY", 1000)
    monkeypatch.setattr(guard, "MAX_HELD", 150)
    assert asyncio.run(post(content=chunks())) == asyncio.run(post(content=bytes(200))) == 503
    monkeypatch.setattr(guard, "MAX_WAITING", 0)
    assert asyncio.run(post(json={})) == 503


def test_a_long_assortment_is_taken_and_a_huge_png_is_not(bay_service, monkeypatch):
    client, _ = bay_service
    others = [f"0{7310000000000 + i}" for i in range(80_000)]
    for only in ([*others[:3000], "p3"], json.dumps([*others, "p3"])):
        (answer,) = predict(client, png(pack(3)), only=only).raise_for_status().json()["predictions"]
        assert [match["product_id"] for match in answer["matches"]] == ["p3"]
    monkeypatch.setattr("cat2real.service.api.MOST_HELD", 1000)
    for path in ("/predict", "/audit", "/review/photos"):
        assert client.post(path, files={"image": ("a.png", png(pack(3)))}).status_code == 413

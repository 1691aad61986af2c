"""The benchmark's rows on the page's requests, with many photos and products. Both are generated."""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import transformers
from PIL import Image

from cat2real.commands import recognize
from cat2real.data.annotations.reviews import open_labels, review_folder
from cat2real.data.writing import write_table
from experiments.scale import generated_vectors
from experiments.serving import listening
from experiments.timing import Rows

PHOTOS, PRODUCTS, BOXES, REPEATS = 5000, 45_000, 60, 200


def make_store(root: Path, share: float) -> Path:
    """A tenth of the boxes are labelled. They get their vectors when their photo is opened."""
    rng, products, photos = np.random.default_rng(0), int(share * PRODUCTS), int(share * PHOTOS)
    config = transformers.Dinov2Config(hidden_size=768, num_hidden_layers=1, num_attention_heads=1, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained(root / "tiny")
    Image.fromarray(rng.integers(256, size=(64, 640, 3), dtype=np.uint8)).save(root / "a.png")
    words = ["".join(rng.choice(list("aeioubdfgklmnprstv"), 6)) for _ in range(2000)] + ["mjölk"] * 100
    with write_table(root / "catalog.csv", ["product_id", "image", "name"]) as write:
        for i in range(products):
            write([f"{i:013}", "a.png", " ".join(rng.choice(words, 4))])
    with (
        redirect_stdout(sys.stderr),
        patch("cat2real.model.embedding.Embedder.embed", generated_vectors),
        patch("cat2real.recognition.listing.file_digest", lambda _: rng.integers(2**62)),
        patch("cat2real.recognition.listing.decode", lambda *_: Image.new("RGB", (1, 1), "red")),
    ):
        model = ["--backbone", f"{root}/tiny", "--size", "8", "--arithmetic", "fp32"]
        recognize.main(["index", *model, "--data", str(root), "--index", f"{root}/index"])
    with open_labels(root, write=True) as db:
        shutil.copy(root / "a.png", review_folder(root))
        query = "INSERT INTO photos (digest, file, name, width, height, added) VALUES (?, 'a.png', ?, 640, 64, 1.8e9)"
        db.executemany(query, [(i, f"IMG_{i}.jpg") for i in range(photos)])
        query = "INSERT INTO crops (photo, box, verdict, product, status, suggested, certainty) VALUES (?,?,?,?,'',?,?)"
        for photo, place in np.ndindex(photos, BOXES):
            product, box = f"{rng.integers(products):013}", f"[{10 * place}, 0, {10 * place + 9}, 60]"
            db.execute(
                query, [photo + 1, box, *(("", "") if place % 10 else ("product", product)), product, rng.random()]
            )
    return root / "index"


def page_rows(folder: Path) -> Rows:
    """The two services take turns. A decision includes what the page then asks for, to show the next crop."""
    with ExitStack() as stack:
        clients = []
        for share in (1, 0.1):
            _, port = stack.enter_context(listening(make_store(folder / str(share), share), "--arithmetic", "fp32"))
            clients.append(stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/review", timeout=600)))

        def decide(client: httpx.Client, turn: int) -> None:
            crop = client.get("photos/1").json()["crops"][turn % BOXES]
            client.post(f"crops/{crop['id']}/look", json={"reviewer": "me"}).raise_for_status()
            decision = dict(versions={crop["id"]: crop["version"]}, verdict="product", product=f"{turn:013}")
            client.post("decisions", json={"reviewer": "me", **decision}).raise_for_status()

        searches = ["mjölk", "mjölk ka", "0000000000412", "nothing like it"]
        asks: dict[str, Callable[[httpx.Client, int], object]] = {
            "Opening the list of photos": lambda client, _: client.get("photos").raise_for_status(),
            "A search for a photo": lambda client, i: client.get("photos", params={"q": f"_{i}."}).raise_for_status(),
            "A search for a product": lambda c, i: c.get("products", params={"q": searches[i % 4]}).raise_for_status(),
            "A decision": decide,
        }
        for name, ask in asks.items():
            seconds: list[list[float]] = [[], []]
            for turn, side in np.ndindex(REPEATS, 2):
                start = time.perf_counter()
                ask(clients[side], turn)
                seconds[side].append(time.perf_counter() - start)
            large, small = (1000 * statistics.median(own) for own in seconds)
            measure = f"{name}, with {PHOTOS:,} photos and {PRODUCTS:,} products"
            yield [measure, f"{large:.1f} ms", f"{small:.1f} ms (a tenth of each)", f"{large / small:.2f}x the time"]

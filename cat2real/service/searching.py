"""The page's lists and searches: of photos, of labels and of products."""

import re
import shlex
import sqlite3
import threading
import unicodedata
from functools import lru_cache
from pathlib import Path

from fastapi import APIRouter, Response

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels
from cat2real.data.images import load_image
from cat2real.data.tables.ids import barcode_key
from cat2real.recognition.gallery import conflicting
from cat2real.recognition.recognizer import Recognizer
from cat2real.recognition.rule import PRECISION, fewest_crops
from cat2real.service.labels import CROPS, Missing
from cat2real.service.naming import Namer, vectors_of
from cat2real.service.shown import Id, Json, jpeg, shown_crop

PAGE, FOUND = 48, 20  # rows of a list at a time; and products
LABELLED = "verdict NOT IN ('', 'skipped', 'removed')"
NEWEST = 2**63 - 1


class Products:
    """A trigram index of the ids and names, the shortest name first. It can be shared between threads."""

    def __init__(self, recognizer: Recognizer) -> None:
        self.names, self.barcodes, self.asking = recognizer.gallery.names, recognizer.barcodes(), threading.Lock()
        self.ids = sorted(self.names, key=lambda product: len(self.names[product]))
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE VIRTUAL TABLE texts USING fts5(text, tokenize=trigram)")
        self.db.executemany("INSERT INTO texts VALUES (?)", ([folded(f"{p} {self.names[p]}")] for p in self.ids))

    def find(self, text: str, most: int) -> list[str]:
        """Those that have every word. An id or a barcode that is typed in full comes first."""
        whole = [product for product in (text.strip(), self.barcodes.get(barcode_key(text))) if product in self.names]
        words = folded(text).split()[:12]
        tests = " AND ".join("text LIKE '%' || ? || '%'" if len(word) > 2 else "instr(text, ?)" for word in words)
        with self.asking:
            rows = self.db.execute(f"SELECT rowid FROM texts WHERE {tests or 0} LIMIT {most}", words).fetchall()
        return list(dict.fromkeys([*map(str, whole), *(self.ids[row - 1] for (row,) in rows)]))[:most]


def folded(text: str) -> str:
    """Without case, accents, or what LIKE takes for a pattern."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    return letters.replace("%", " ").replace("_", " ")


def search_routes(namer: Namer) -> APIRouter:
    router, data, products = APIRouter(prefix="/review"), namer.data, lru_cache(maxsize=1)(Products)

    @router.get("/photos")
    def photos(q: str = "", before: Id = NEWEST) -> list[Json]:
        """The newest first. `q` is a part of the name, or of the date as in 2027-01-31."""
        test = "name LIKE :like ESCAPE '!'"
        if re.fullmatch(r"\d+-[\d-]*", text := q.strip()):
            test += " OR date(added, 'unixepoch', 'localtime') LIKE :like"
        query = (
            "SELECT id, name, added, (SELECT count(*) FROM crops WHERE photo = photos.id AND +verdict = '') AS open "
            f"FROM photos WHERE id < :before AND ({test}) AND NOT removed ORDER BY id DESC LIMIT {PAGE}"
        )
        values = {"like": "%" + re.sub("([%_!])", r"!\1", text[:200]) + "%", "before": before}
        with open_labels(data) as db:
            return [dict(row) for row in db.execute(query, values)]

    @router.get("/labels")
    def labelled(q: str = "", skip: Id = 0) -> list[Json]:
        """The newest first. `q` finds a product, a verdict or a photo's name."""
        recognizer, text = namer.current(), q.strip()
        found = products(recognizer).find(text, 500)
        tests = "instr(lower(name), lower(?)) OR (instr(verdict, ?) AND product = '')"
        tests += f" OR product IN ({','.join('?' * len(found))})"
        with open_labels(data) as db:
            query = f"{CROPS} WHERE {LABELLED} AND ({tests}) ORDER BY version DESC LIMIT {PAGE} OFFSET ?"
            rows = db.execute(query, [text, text, *found, skip]).fetchall()
        return [shown_crop(row, recognizer.gallery.names) for row in rows]

    @router.get("/conflicts")
    def conflicts() -> list[list[Json]]:
        """Copies of one crop with different labels."""
        recognizer = namer.current()
        with open_labels(data) as db:
            model = recognizer.metadata["model"]["fingerprint"]
            rows = db.execute(f"{CROPS} WHERE {LABELLED} AND model = ?", [model]).fetchall()
        labels = [row["product"] or row["verdict"] for row in rows]
        pairs = conflicting(recognizer.gallery.queries(vectors_of(rows)), labels) if rows else []
        return [[shown_crop(rows[i], recognizer.gallery.names) for i in pair] for pair in pairs[:PAGE]]

    @router.get("/products")
    def search(q: str) -> list[Json]:
        index = products(namer.current())
        return [{"product_id": product, "name": index.names[product]} for product in index.find(q, FOUND)]

    @router.get("/packshot")
    def packshot(product: str) -> Response:
        gallery = namer.current().gallery
        if product not in gallery.primaries:
            raise Missing("the catalog has no such product")
        return jpeg(load_image(gallery.primaries[product].picture(gallery.root), 320))

    @router.get("/progress")
    def progress() -> Json:
        return progress_of(data, namer.current())

    return router


def progress_of(data: Path, recognizer: Recognizer) -> Json:
    with open_labels(data) as db:
        counts = dict(db.execute("SELECT verdict, count(*) FROM crops GROUP BY verdict").fetchall())
        query = "SELECT count(DISTINCT product), total(product = suggested) FROM crops WHERE verdict = ?"
        products, confirmed = db.execute(query, [reviews.PRODUCT]).fetchone()
    folder, index = shlex.quote(str(data)), shlex.quote(str(recognizer.index))
    return {
        "waiting": counts.get(reviews.OPEN, 0) + counts.get(reviews.SKIPPED, 0),
        "labelled": counts.get(reviews.PRODUCT, 0),
        "products": products,
        "calibrated": not recognizer.warning,
        "calibration_needs": max(0, fewest_crops(PRECISION) - int(confirmed)),
        "commands": {
            "index": f"python recognize.py index --index {index} --data {folder}",
            "train": f"python stage1.py --data {folder} --out runs/reviewed --preset best",
            "detector": f"python recognize.py train-detector --data {folder} --out detector.pt",
        },
    }

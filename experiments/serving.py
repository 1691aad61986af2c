"""The benchmark's rows on finding products, and on the HTTP service."""

import http.client
import json
import math
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from pathlib import Path

from PIL import Image

from cat2real.commands import predict, recognize
from cat2real.data.loading import load_crops
from cat2real.model.checkpoints import read_record
from cat2real.shelves.detector import load_detector
from experiments.tables import rows_of, write_rows
from experiments.timing import Rows, race, row

CLIENTS, TIMED, REQUESTS, ROUNDS = 16, 1024, 10_000, 2


def megabytes(process: int | str) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 / 1e6


def detector_rows(file: Path, shelf: Path, folder: Path) -> Rows:
    with Image.open(shelf) as image:
        scale = math.sqrt(12e6 / (image.width * image.height))
        image.resize((round(image.width * scale), round(image.height * scale))).save(folder / "shelf.jpg", quality=92)
    detector = load_detector(file)
    seconds = race(detect=lambda _: detector.detect(folder / "shelf.jpg"))["detect"]
    before, found = megabytes("self"), [len(detector.detect(folder / "shelf.jpg")) for _ in range(30)]
    yield [f"Finding {found[0]} products in a 12-megapixel JPEG", f"{seconds:.2f} s", "", ""]
    yield ["Memory growth over 30 more such photos", f"{megabytes('self') - before:.0f} MB", "", ""]


def send(port: int, photos: list[bytes]) -> list[str]:
    """One request for each photo, from CLIENTS clients at once. Gives each product, or "" for a failed request."""
    start = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="crop.jpg"\r\n\r\n'
    headers, answers = {"Content-Type": "multipart/form-data; boundary=edge"}, [""] * len(photos)

    def client(first: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for i in range(first, len(photos), CLIENTS):
                connection.request("POST", "/predict", start + photos[i] + b"\r\n--edge--\r\n", headers)
                response = connection.getresponse()
                content = json.loads(response.read())
                answers[i] = content["predictions"][0]["product_id"] if response.status == 200 else ""

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return answers


def predict_seconds(index: Path, files: list[str], out: Path) -> float:
    """The real command, from the moment that it has loaded its model."""
    started, columns = [], predict.Columns
    predict.Columns = lambda *args: started.append(time.perf_counter()) or columns(*args)  # type: ignore
    recognize.main(["predict", "--index", str(index), *files, "--out", str(out)])
    predict.Columns = columns  # type: ignore
    return time.perf_counter() - started[0]


def service_rows(ckpt: Path, folder: Path) -> Rows:
    source, data, index = Path(read_record(ckpt)["data"]), folder / "served", folder / "served.sqlite"
    catalog, files = rows_of(source, "catalog.csv"), [crop.path for crop in load_crops(source, [])["train"][:TIMED]]
    photos, script = [Path(file).read_bytes() for file in files], [sys.executable, "recognize.py"]
    write_rows(data / "catalog.csv", catalog)
    with redirect_stdout(sys.stderr):
        recognize.main(["index", "--ckpt", str(ckpt), "--data", str(data), "--index", str(index)])
    with subprocess.Popen(
        [*script, "serve", "--index", index, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2]) if server.stdout else 0
            send(port, photos[:128])
            ours = theirs = 0.0
            for _ in range(ROUNDS):
                theirs += predict_seconds(index, files, folder / "out.csv") / ROUNDS
                start, answers = time.perf_counter(), send(port, photos)
                ours += (time.perf_counter() - start) / ROUNDS
            same = sum(a == b["product_id"] for a, b in zip(answers, rows_of(folder, "out.csv"), strict=True))
            yield row(f"The service with {CLIENTS} clients, images/s", len(files), ours, theirs, "predict")
            yield ["Its answers that equal predict's", f"{same} of {len(files)}", "", ""]

            before = megabytes(server.pid)
            write_rows(data / "catalog.csv", [*catalog, catalog[0] | {"product_id": "new", "image": files[0]}])
            with subprocess.Popen([*script, "index", "--index", index], stdout=subprocess.DEVNULL):
                answers = send(port, (photos * math.ceil(REQUESTS / len(photos)))[:REQUESTS])
            assert "new" in answers, "the sync was not picked up"
            yield [f"Failures in {REQUESTS:,} more requests, during a sync", str(answers.count("")), "", ""]
            yield ["Its memory before and after them", f"{before:.0f} MB; {megabytes(server.pid):.0f} MB", "", ""]
        finally:
            server.terminate()
    shutil.rmtree(data)

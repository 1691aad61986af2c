"""The benchmark's rows on finding products, and on the HTTP service."""

import http.client
import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cat2real.commands import predict, recognize
from cat2real.data.loading import load_crops
from cat2real.model.checkpoints import read_record
from cat2real.shelves.detector import load_detector
from experiments.timing import Rows, race, row
from experiments.variants import rows_of, write_rows

CLIENTS, REQUESTS, PACKSHOTS = 16, 10_000, 81
SCRIPT = sys.executable, "recognize.py"


def megabytes(process: int | str, field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 / 1e6


def detector_rows(file: Path, shelf: Path, folder: Path) -> Rows:
    with Image.open(shelf) as image:
        scale = math.sqrt(12e6 / (image.width * image.height))
        image.resize((round(image.width * scale), round(image.height * scale))).save(folder / "shelf.jpg", quality=92)
    detector = load_detector(file)
    seconds = race(detect=lambda _: detector.survey(folder / "shelf.jpg"))["detect"]
    before, found = megabytes("self"), [len(detector.survey(folder / "shelf.jpg").products) for _ in range(30)]
    yield [f"Finding {found[0]} products in a 12-megapixel JPEG", f"{seconds:.2f} s", "", ""]
    yield ["Memory growth over 30 more such photos", f"{megabytes('self') - before:.0f} MB", "", ""]


def send(port: int, photos: list[str]) -> list[str]:
    """One request for each photo, from CLIENTS clients at once. Gives each product, or "" for a failed request."""
    start = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="crop.jpg"\r\n\r\n'
    headers, answers = {"Content-Type": "multipart/form-data; boundary=edge"}, [""] * len(photos)

    def client(first: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for i in range(first, len(photos), CLIENTS):
                body = start + Path(photos[i]).read_bytes() + b"\r\n--edge--\r\n"
                connection.request("POST", "/predict", body, headers)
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


class Served(NamedTuple):
    process: int
    port: int
    index_file: Path
    files: list[str]  # crops of the checkpoint's data


@contextmanager
def serving(ckpt: Path, folder: Path, crops: int, *flags: str | Path) -> Iterator[Served]:
    """The real command, warmed up, on an index of the checkpoint's catalog."""
    source, index = Path(read_record(ckpt)["data"]), folder / "served.sqlite"
    files = [crop.path for crop in load_crops(source, [])["train"][:crops]]
    write_rows(folder / "catalog.csv", rows_of(source, "catalog.csv")[:PACKSHOTS])
    with redirect_stdout(sys.stderr):
        recognize.main(["index", "--ckpt", str(ckpt), "--data", str(folder), "--index", str(index)])
    with listening(index, *flags) as (process, port):
        send(port, files[: crops // 8])
        yield Served(process, port, index, files)


@contextmanager
def listening(index: Path, *flags: str | Path) -> Iterator[tuple[int, int]]:
    """The service's process and port."""
    with subprocess.Popen(
        [*SCRIPT, "serve", "--index", index, "--port", "0", *flags], stdout=subprocess.PIPE
    ) as server:
        try:
            yield server.pid, int(server.stdout.readline().rpartition(b":")[2]) if server.stdout else 0
        finally:
            server.terminate()


def throughput_rows(name: str, ckpt: Path, folder: Path, crops: int) -> Rows:
    with serving(ckpt, folder, crops) as (_, port, index, files):
        theirs = predict_seconds(index, files, folder / "out.csv")
        start, answers = time.perf_counter(), send(port, files)
        ours = time.perf_counter() - start
    same = sum(a == b["product_id"] for a, b in zip(answers, rows_of(folder, "out.csv"), strict=True))
    yield row(f"Serving {CLIENTS} clients with {name}, images/s", len(files), ours, theirs, "predict")
    yield ["Its answers that equal predict's", f"{same} of {len(files)}", "", ""]


def endurance_rows(ckpt: Path, folder: Path) -> Rows:
    with serving(ckpt, folder, 1024) as (process, port, index, files):
        before, catalog = megabytes(process), rows_of(folder, "catalog.csv")
        write_rows(folder / "catalog.csv", [*catalog, catalog[0] | {"product_id": "new", "image": files[0]}])
        with subprocess.Popen([*SCRIPT, "index", "--index", index], stdout=subprocess.DEVNULL):
            answers = send(port, list(islice(cycle(files), REQUESTS)))
        assert "new" in answers, "the sync was not picked up"
        yield [f"Failures in {REQUESTS:,} requests, with a sync among them", str(answers.count("")), "", ""]
        yield ["The service's memory before and after them", f"{before:.0f} MB; {megabytes(process):.0f} MB", "", ""]

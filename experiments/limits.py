"""The benchmark's rows on the service's memory, under the largest requests that are within its limits."""

import io
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image

from experiments.serving import megabytes, serving
from experiments.timing import Rows


def encoded(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def transparent(shelf: Image.Image, side: int) -> bytes:
    image = Image.new("RGBA", (side, side))
    image.paste(shelf.resize((600, 600)), (side // 3, side // 3))
    return encoded(image, "PNG")


def memory_rows(ckpt: Path, detector: Path, shelf: Path, folder: Path) -> Rows:
    """One service goes through all the cases, so each row has the peak so far."""
    photo, exif = Image.open(shelf).convert("RGB"), Image.Exif()
    exif[274] = 6
    phone = encoded(photo.rotate(90, expand=True).resize((16320, 12240)), "JPEG", quality=60, exif=exif)
    small = encoded(photo.resize((200, 200)), "JPEG")
    cases = {  # how many at once, where to, the image, and the other fields
        "a transparent PNG of 15,800 pixels square": (1, "/predict", transparent(photo, 15_800), {}),
        "24 page uploads of a transparent PNG of 4,000": (24, "/review/photos", transparent(photo, 4000), {}),
        "6 of those, as shelves": (6, "/review/photos", transparent(photo, 4000), {"shelf": "true"}),
        "two rotated JPEGs of 200 megapixels, as shelves": (2, "/predict", phone, {"detect": "true"}),
        "two page uploads of those": (2, "/review/photos", phone, {"shelf": "true"}),
        "64 requests of 49 MB": (64, "/predict", small.ljust(49_000_000, b"\0"), {}),
    }
    with serving(ckpt, folder, 8, "--detector", detector) as served:
        yield ["The service's memory when idle", f"{megabytes(served.process):.0f} MB", "", ""]
        for name, (count, path, image, fields) in cases.items():
            body = httpx.Request("POST", "http://unused", files={"image": ("a", image)}, data=fields)
            url, content, start = f"http://127.0.0.1:{served.port}{path}", body.read(), time.perf_counter()
            with httpx.Client(timeout=600, trust_env=False) as client, ThreadPoolExecutor(count) as pool:
                kind = {"Content-Type": body.headers["Content-Type"]}
                sent = [pool.submit(client.post, url, content=content, headers=kind) for _ in range(count)]
                codes = Counter(future.result().status_code for future in sent)
            answers = ", ".join(f"{times} × {code}" for code, times in sorted(codes.items()))
            answers += f" in {time.perf_counter() - start:.1f} s"
            yield [f"Its peak after {name}", f"{megabytes(served.process, 'VmHWM'):.0f} MB", answers, ""]

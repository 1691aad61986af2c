"""Images given as URLs: fetched in parallel into a local folder, and asked about again on later nights."""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cat2real.data.images.decoding import decode
from cat2real.data.pictures import BadImage, Picture
from cat2real.feedback import note, progress
from cat2real.streams import in_threads

URL = re.compile(r"\w\w+://")
THREADS = 8
FRESH_FOR = 12 * 3600  # seconds for which training and evaluation take a copy without asking the server


def cache_folder() -> Path:
    return Path(os.environ.get("CAT2REAL_CACHE") or Path.home() / ".cache" / "cat2real").absolute()


def local_copy(url: str) -> Path:
    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
    return cache_folder() / "downloads" / name[:2] / name


def with_local_copies(pictures: list[Picture], allowed: Sequence[str] | None, refresh: bool = False) -> list[Picture]:
    """The pictures, with a local file in the place of each URL."""
    urls = list(dict.fromkeys(picture.path for picture in pictures if URL.match(picture.path)))
    if not urls:
        return pictures
    from cat2real.data.downloads.fetching import Fetcher  # slow to import

    with Fetcher(allowed or ()) as fetcher:
        outcomes = in_threads(lambda url: update_copy(fetcher, url, refresh), urls, THREADS)
        results = dict(zip(urls, progress(outcomes, "downloading", "image", total=len(urls)), strict=True))
    kinds = list(results.values())
    failed = {url: result for url, result in results.items() if result not in ("downloaded", "unchanged")}
    downloaded, unchanged = kinds.count("downloaded"), kinds.count("unchanged")
    note(f"image URLs: {downloaded} downloaded, {unchanged} unchanged, {len(failed)} failed")
    is_broken = refresh and len(failed) > max(2, len(urls) / 5)  # the index must not take that for a quiet night
    for url in [url for url in failed if local_copy(url).exists() and not is_broken]:
        note(f"{url}: {failed.pop(url)}; its earlier copy is used")
    return [
        picture._replace(
            path=str(local_copy(url)), problem=f"{url}: {failed[url]}" if url in failed else picture.problem
        )
        if (url := picture.path) in results
        else picture
        for picture in pictures
    ]


def update_copy(fetcher: Any, url: str, refresh: bool) -> str:
    """ "downloaded", "unchanged", or what went wrong. An error page never takes the place of an image."""
    path = local_copy(url)
    record, known = path.with_suffix(".json"), read_record(path)
    if not refresh and time.time() - known.get("checked", 0) < FRESH_FOR:
        return "unchanged"
    try:
        content, conditions = fetcher.fetch(url, known.get("conditions", {}))
        if content is not None:
            decode(content, 32)
    except BadImage as error:
        return str(error)
    if content is not None:
        replace(path, content)
    replace(
        record, json.dumps(dict(url=url, conditions=conditions, checked=time.time(), size=path.stat().st_size)).encode()
    )
    return "unchanged" if content is None else "downloaded"


def read_record(copy: Path) -> dict[str, Any]:
    """What is known of a copy. Nothing, if the copy or its record is damaged: it is then fetched anew."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        known = json.loads(copy.with_suffix(".json").read_bytes())
        if known["size"] == copy.stat().st_size and all(value.isascii() for value in known["conditions"].values()):
            return {"conditions": known["conditions"], "checked": float(known["checked"])}
    return {}


def forget_copies(paths: Iterable[str]) -> None:
    """Delete those of these files that are our downloads. Signed URLs would fill the folder with new ones."""
    for path in map(Path, paths):
        if path.parent.parent == cache_folder() / "downloads":
            path.unlink(missing_ok=True)
            path.with_suffix(".json").unlink(missing_ok=True)


def replace(path: Path, content: bytes) -> None:
    """Several processes may fetch one image at once, and any of their copies will do."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{threading.get_ident()}")
    scratch.write_bytes(content)
    scratch.replace(path)

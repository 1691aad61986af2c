"""The Grocery Store Dataset, as a data folder."""

import shutil
import zipfile
from pathlib import Path
from tempfile import TemporaryFile

import httpx

from cat2real.data.tables.reading import read_text
from cat2real.data.tables.sheets import split_rows
from cat2real.data.writing import write_table, write_text
from cat2real.errors import UserError
from cat2real.feedback import note

GROCERY = "https://github.com/marcusklasson/GroceryStoreDataset/archive/refs/heads/master.zip"


def download(url: str, folder: Path) -> None:
    note(f"downloading {url}")
    try:
        with httpx.stream("GET", url, timeout=60, follow_redirects=True) as response, TemporaryFile(dir=folder) as file:
            file.writelines(response.raise_for_status().iter_bytes())
            zipfile.ZipFile(file).extractall(folder)
    except (httpx.HTTPError, httpx.InvalidURL, zipfile.BadZipFile) as error:
        reason = str(error).partition("\n")[0]
        advice = "Try again, or clone the repository and pass --source"
        raise UserError(f"cannot download {url} ({reason}). {advice}") from None


def write_grocery(source: Path, out: Path) -> None:
    """By Marcus Klasson, Cheng Zhang and Hedvig Kjellström (WACV 2019), under the MIT licence."""
    found = next(source.rglob("classes.csv"), None)
    if not found:
        raise UserError(f"{source} has no classes.csv, so it is not the Grocery Store Dataset")
    tree = out / "dataset"
    for file in filter(Path.is_file, list(found.parent.rglob("*"))):
        target = tree / file.relative_to(found.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    classes = [row for row in split_rows(read_text(found), ",") if row][1:]
    ids = {number: product for product, number, *_ in classes}
    with write_table(out / "queries.csv", ["image", "product_id", "split"]) as write:
        for split in ("train", "val", "test"):
            for image, number, _ in filter(None, split_rows(read_text(tree / f"{split}.txt"), ",")):
                write([f"dataset/{image}", ids[number], split])
    with write_table(out / "descriptions.csv", ["product_id", "caption"]) as write:
        for product, *_, description in classes:
            write([product, " ".join(read_text(tree / description.lstrip("/")).split())])
    write_text(out / "unseen.txt", "".join(f"{product}\n" for product, *_ in classes[1::4]))
    with write_table(out / "catalog.csv", ["product_id", "image", "category", "name"]) as write:
        for product, _, category, _, image, _ in classes:
            write([product, f"dataset{image}", category, product.replace("-", " ")])

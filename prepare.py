"""Make a data folder: a small generated store, or the Grocery Store Dataset.

Writes images, catalog.csv, queries.csv, and unseen.txt with products to leave out of training.

    python prepare.py demo --out demo/store
    python prepare.py grocery --out data/grocery
"""

import shutil
import tempfile
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path

from cli import UserError, new_parser, note, run_command, write_text
from sheets import read_text, split_rows, write_table
from store import draw_store

GROCERY = "https://github.com/marcusklasson/GroceryStoreDataset/archive/refs/heads/master.zip"


def download(url: str, folder: Path) -> None:
    note(f"downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=60) as response, tempfile.TemporaryFile() as file:
            shutil.copyfileobj(response, file)
            zipfile.ZipFile(file).extractall(folder)
    except (OSError, ValueError, HTTPException, zipfile.BadZipFile) as error:
        raise UserError(
            f"cannot download {url} ({error}). Try again, or clone the repository and pass --source"
        ) from None


def grocery(source: Path, out: Path) -> None:
    """By Marcus Klasson, Cheng Zhang and Hedvig Kjellström (WACV 2019), under the MIT licence."""
    found = next(source.rglob("classes.csv"), None)
    if not found:
        raise UserError(f"{source} has no classes.csv, so it is not the Grocery Store Dataset")
    tree = out / "dataset"
    if found.parent.resolve() != tree.resolve():
        for file in filter(Path.is_file, found.parent.rglob("*")):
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
    with write_table(
        out / "catalog.csv", ["product_id", "image", "category", "name"]
    ) as write:  # last: it marks the end
        for product, _, category, _, image, _ in classes:
            write([product, f"dataset{image}", category, product.replace("-", " ")])


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("what", choices=["demo", "grocery"])
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: data/demo or data/grocery")
    parser.add_argument("--source", type=Path, metavar="DIR", help="grocery: a clone to read, with no download")
    parser.add_argument("--url", default=GROCERY, help="grocery: the zip file to download")
    parser.add_argument("--overwrite", action="store_true", help="replace tables that are already there")
    args = parser.parse_args(argv)
    out = args.out or Path("data", args.what)
    if (out / "catalog.csv").exists() and not args.overwrite:
        raise UserError(f"{out} already has a catalog.csv: choose another --out, or pass --overwrite")
    if args.what == "demo":
        draw_store(out)
    elif args.source:
        grocery(args.source, out)
    else:
        with tempfile.TemporaryDirectory() as folder:
            download(args.url, Path(folder))
            grocery(Path(folder), out)
    print(f"{out}: {'a generated store' if args.what == 'demo' else 'the Grocery Store Dataset'}")


if __name__ == "__main__":
    run_command(main)

"""A data set's tables, changed for an experiment. A name such as grocery+unlabelled+missing lists the changes.

distractors  their packshots join the catalog
half         half of the products, drawn at random; and quarter, half of those
catalog      no crop is trained on, nor chooses the weights
twenty       the same, but for twenty training crops
unlabelled   the same as catalog, and the training photos lie in the folder unlabelled/
missing      the products of unseen.txt are not in the catalog, nor among the test crops
bare         no labelled crops at all
withheld     no training or validation crop of the products of unseen.txt
indexed      only the crops of the catalog's products
"""

import shutil
from pathlib import Path

import numpy as np

from cat2real.data.tables import read_table
from cat2real.data.writing import write_table

Rows = list[dict[str, str]]


def rows_of(root: Path, name: str) -> Rows:
    return [row | {"image": str(root / row["image"])} for _, row, _ in read_table(root / name, ["image", "product_id"])]


def write_rows(path: Path, rows: Rows) -> None:
    with write_table(path, list(rows[0])) as write:
        for row in rows:
            write(row.get(column, "") for column in rows[0])


def data_folder(name: str, roots: dict[str, Path], work: Path) -> Path:
    base, *changes = name.split("+")
    if not changes:
        return roots[base]
    root, folder, rng = roots[base], work / name, np.random.default_rng(0)
    catalog, queries = rows_of(root, "catalog.csv"), rows_of(root, "boxes.csv" if base == "drinks" else "queries.csv")
    train, test = ([row for row in queries if row["split"] == split] for split in ("train", "test"))
    for change in changes:
        if change == "distractors":
            catalog += rows_of(roots[change], "catalog.csv")
        elif change in ("half", "quarter"):
            products = rng.permutation(sorted({row["product_id"] for row in catalog}))
            kept = set(products[: len(products) // (2 if change == "half" else 4)])
            catalog, queries = ([row for row in rows if row["product_id"] in kept] for rows in (catalog, queries))
        elif change in ("catalog", "twenty", "unlabelled"):
            queries = [train[i] for i in rng.permutation(len(train))[: 20 * (change == "twenty")]] + test
        elif change == "missing":
            absent = (root / "unseen.txt").read_text().split()
            catalog, queries = ([row for row in rows if row["product_id"] not in absent] for rows in (catalog, queries))
        elif change == "withheld":
            absent = (root / "unseen.txt").read_text().split()
            queries = [row for row in queries if row["split"] == "test" or row["product_id"] not in absent]
        elif change == "indexed":
            known = {row["product_id"] for row in catalog}
            queries = [row for row in queries if row["product_id"] in known]
    write_rows(folder / "catalog.csv", catalog)
    if "bare" not in changes:
        write_rows(folder / "queries.csv", queries)
    if "unlabelled" in changes:  # under names that say nothing
        (folder / "unlabelled").mkdir(exist_ok=True)
        for i, row in zip(rng.permutation(len(train)), train, strict=True):
            shutil.copyfile(row["image"], folder / f"unlabelled/{i}.jpg")
    if (root / "unseen.txt").exists():
        shutil.copyfile(root / "unseen.txt", folder / "unseen.txt")
    return folder

"""The catalog: products and their images, from a table, a shop's export or folders."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cat2real.data.catalogs.shops import shop_columns, shop_rows
from cat2real.data.downloads import URL, with_local_copies
from cat2real.data.images.folders import IMAGE_NAME, find_file, listing, locate, read_flat_folder, read_product_folders
from cat2real.data.pictures import Picture
from cat2real.data.tables import Row, Table, open_table
from cat2real.data.tables.columns import further_images, plain
from cat2real.data.tables.ids import barcode_key
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.data.tables.workbooks import WORKBOOKS
from cat2real.errors import UserError
from cat2real.feedback import note

TABLES = (".csv", ".tsv", *WORKBOOKS)
YES, NO = ("1", "1.0", "true", "yes", "y", "x"), ("", "0", "0.0", "false", "no", "n")


class Catalog:
    """Products numbered from 0. Their images lie side by side, the primary one first."""

    def __init__(self, pictures: Iterable[Picture], names: dict[str, str], categories: dict[str, str]) -> None:
        groups = defaultdict(list)
        for picture in pictures:
            groups[picture.product].append(picture)
        self.ids = list(groups)
        self.number = {product: i for i, product in enumerate(self.ids)}
        self.names, self.categories = names, categories  # by id; may lack some
        self.images = [picture for group in groups.values() for picture in group]
        self.counts = np.array([len(group) for group in groups.values()], dtype=np.int64)
        self.primary = self.counts.cumsum() - self.counts  # product -> image
        self.owner = np.repeat(np.arange(len(self.ids)), self.counts)  # image -> product

    def labels(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Product numbers; -1 for a product that is not here."""
        return np.array([self.number.get(picture.product, -1) for picture in pictures], dtype=np.int64)

    def keep(self, wanted: Callable[[Picture], bool]) -> "Catalog":
        return Catalog(filter(wanted, self.images), self.names, self.categories)

    def shared(self) -> list[list[Picture]]:
        """For each file that several products have, its picture under each of them."""
        first: dict[int, Picture] = {}
        groups: dict[int, dict[str, Picture]] = {}
        for picture in self.images:
            if picture.digest and (other := first.setdefault(picture.digest, picture)).product != picture.product:
                groups.setdefault(picture.digest, {other.product: other})[picture.product] = picture
        return [list(group.values()) for group in groups.values()]


def data_folder(data: Path) -> Path:
    """--data is a folder, or the catalog's table in one."""
    if not data.exists():
        raise UserError(f"{data} is not a folder or a table: give the data folder with --data")
    return data if data.is_dir() else data.parent


def find_catalog(data: Path) -> Path | None:
    """The table, or the folder of images."""
    root = data_folder(data)
    if data != root:
        return data
    if found := find_file(root, "catalog", (*TABLES, ".xml")) or find_file(root, "catalog", ("",)):
        return found
    return root if (files := listing(root)) and not any(path.is_dir() for path in files) else None


def read_catalog(data: Path, reading: Reading = PLAINLY, refresh: bool = False) -> Catalog:
    """With `refresh`, the server is asked about every image URL, however lately it was fetched."""
    listed = list_catalog(data, reading)
    return Catalog(with_local_copies(listed.images, reading.allow_host, refresh), listed.names, listed.categories)


def list_catalog(data: Path, reading: Reading) -> Catalog:
    """Nothing is fetched, so an image may be a URL."""
    if not (source := find_catalog(data)):
        raise UserError(
            f"{data} has neither catalog.csv nor a catalog/ folder: check --data, or name the table with it"
        )
    if source.is_dir():
        is_flat = not all(path.is_dir() for path in listing(source))
        return Catalog((read_flat_folder if is_flat else read_product_folders)(source), {}, {})
    images: dict[str, list[tuple[bool, Picture]]] = {}
    details: dict[str, dict[str, str]] = {"name": {}, "category": {}}
    blank, renamed = dict[str, Picture](), dict[str, int]()
    table, root = open_catalog(source, reading), str(source.parent)
    more, named_by = further_images(table.header, table.names), str(source)
    for i, (line, values, cells) in enumerate(catalog_rows(table)):
        product, is_primary = values["product_id"], values.get("primary", "").casefold() in YES
        for column, known in details.items():
            if values.get(column):
                known.setdefault(product, values[column])
        if values.get("name", "") not in ("", details["name"].get(product)):
            renamed.setdefault(product, line)
        named = [name for cell in (values["image"], *(cells[j] for j in more)) for name in split_images(cell, root)]
        pictures = images.setdefault(product, [])
        for name in dict.fromkeys(named):
            path = name if URL.match(name) else locate(root, name)
            pictures.append((is_primary, Picture(path, None, product, i, line, named_by)))
        if not named:
            blank.setdefault(product, Picture("", None, product, i, line, named_by, problem="no image is named"))
    if renamed:
        some = ", ".join(f"{product} in row {line}" for product, line in list(renamed.items())[:10])
        note(
            f"{source}: {len(renamed)} ids have a second name, and each is taken as one product with its first: {some}"
        )
    listed = [
        picture
        for product, pictures in images.items()
        for _, picture in sorted(pictures, key=lambda pair: not pair[0]) or [(True, blank[product])]
    ]
    return Catalog(listed, details["name"], details["category"])


def open_catalog(path: Path, reading: Reading) -> Table:
    return open_table(path, ["product_id", "image"], reading, ["name", "category"], shop_columns)


def catalog_rows(table: Table) -> Iterator[Row]:
    for row in shop_rows(table):
        if not row.values["product_id"]:
            raise UserError(f"{table.path}, row {row.line}: product_id is empty")
        if (primary := row.values.get("primary", "")).casefold() not in YES + NO:
            raise UserError(f"{table.path}, row {row.line}: primary is {primary!r}; write yes or no")
        yield row


def split_images(cell: str, root: str) -> list[str]:
    """The images in one cell. A comma can also be part of a file's name, or of a URL."""
    if not re.search(r"[|,;\n]", cell) or os.path.isfile(locate(root, cell)):
        return [cell] if cell else []
    names = [""]
    for piece in re.split(r"([|,;\n])", cell):
        is_complete = IMAGE_NAME.search(names[-1].strip())
        if piece in ("|", "\n") or (piece in (",", ";") and is_complete):
            names.append("")
        elif URL.match(piece.strip()) and names[-1].endswith((",", ";")):
            names[-1:] = [names[-1][:-1], piece]
        else:
            names[-1] += piece
    return [name.strip() for name in names if name.strip()]


def read_details(data: Path, reading: Reading, wanted: Sequence[str]) -> dict[str, list[str]]:
    """For each product, its first value in each of the wanted columns, such as a brand."""
    source = find_catalog(data)
    if not source or source.is_dir():
        raise UserError(f"{data} has no catalog table to take the column {wanted[0]} from")
    table = open_catalog(source, reading)
    places = {name: i for i, name in enumerate(table.names)} | {plain(cell): i for i, cell in enumerate(table.header)}
    if missing := [name for name in wanted if not plain(name) or plain(name) not in places]:
        raise UserError(f"{source} has no column {missing[0]}. Columns found: {', '.join(table.header)}")
    details: dict[str, list[str]] = {}
    for _, values, cells in catalog_rows(table):
        known = details.get(values["product_id"], [""] * len(wanted))
        details[values["product_id"]] = [old or cells[places[plain(n)]] for old, n in zip(known, wanted, strict=True)]
    return details


def read_barcodes(data: Path, reading: Reading, ids: Iterable[str]) -> dict[str, str]:
    """From `barcode_key` to the product: for the ids themselves, and for the table's barcode columns if it is there."""
    pairs = []
    try:
        if (source := find_catalog(data)) and source.is_file():
            table = open_catalog(source, reading)
            places = [
                i for i, cell in enumerate(table.header) if re.search(r"barcode|gtin|(\b|_)(ean|upc)", cell.casefold())
            ]
            for _, values, cells in catalog_rows(table) if places else ():
                pairs += [(code, values["product_id"]) for i in places for code in re.split(r"[;,|:]", cells[i])]
    except UserError as error:
        note(f"the catalog's barcodes cannot be read, so only its ids count: {error}")
    products = defaultdict(set)
    for code, product in [*pairs, *((product, product) for product in ids)]:
        products[barcode_key(code)].add(product)
    return {key: own.pop() for key, own in products.items() if key and len(own) == 1}

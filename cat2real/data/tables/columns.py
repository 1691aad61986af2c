"""Which of a table's columns is which of ours."""

import re
from collections.abc import Sequence

from cat2real.errors import UserError

BOX = ("x1", "y1", "x2", "y2")
COLUMNS = ("product_id", "image", "category", "name", "primary", "split", "group", *BOX, "x", "y", "w", "h", "caption")
OF_PLANS = ("bay", "shelf", "position", "facings", "high")
USUAL = {  # other names, as `plain` spells them. One is taken if the table lacks ours, and no second one fits
    "product_id": r"(product|item|article|variant)?(gtin|ean|upc|sku|barcode)(8|12|13|14|code)?"
    r"|id|(item|article)(id|no|number)",
    "image": r"(main|product)?(image|img|photo|picture)s?(url|link|src|path|file|filename|name)?s?|file(name|path)?",
    "name": r"(product|item|article)(name|title)|title",
    "category": r"(product)?categor(y|ies)|producttype",
}
NUMBERED_IMAGE = re.compile(r"(?:product)?(?:image|img|photo|picture)(?:url|link)?(\d+)(?:url|link)?")
FURTHER_IMAGE = re.compile(r"additionalimage(link|url)?s?\d*")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def mapping(columns: Sequence[str] | None) -> dict[str, str]:
    """--columns, from the user's plain name to ours."""
    ours, mapped = {plain(name): name for name in COLUMNS + OF_PLANS}, {}
    for pair in ",".join(columns).split(",") if columns else ():
        name, _, yours = pair.partition("=")
        if plain(name) not in ours or not plain(yours):
            raise UserError(f"--columns {pair}: write OURS=YOURS, where OURS is one of {', '.join(ours.values())}")
        mapped[plain(yours)] = ours[plain(name)]
    return mapped


def our_names(header: Sequence[str], columns: Sequence[str] | None) -> list[str]:
    """Our name for each column, or "" for the others. A mapped column wins over one of our name."""
    ours, mapped, keys = {plain(name): name for name in COLUMNS}, mapping(columns), [plain(cell) for cell in header]
    taken = {mapped[key] for key in keys if key in mapped}
    return [mapped.get(key) or ("" if ours.get(key) in taken else ours.get(key, "")) for key in keys]


def candidates(name: str, header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns with a usual name for ours, among those that `names` leaves free."""
    free = {i: plain(cell) for i, cell in enumerate(header) if not names[i]}
    fits = [i for i, key in free.items() if name in USUAL and re.fullmatch(USUAL[name], key)]
    return fits or (further_images(header, names)[:1] if name == "image" else [])


def further_images(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """Image 1, Image 2, ... in the order of their numbers, and then a feed's additional images."""
    free = {i: plain(cell) for i, cell in enumerate(header) if not names[i]}
    numbered = sorted((int(match[1]), i) for i, key in free.items() if (match := NUMBERED_IMAGE.fullmatch(key)))
    return [i for _, i in numbered] + [i for i, key in free.items() if FURTHER_IMAGE.fullmatch(key)]

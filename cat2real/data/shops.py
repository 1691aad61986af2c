"""The product exports of Shopify and WooCommerce, and Google Merchant feeds, as plain catalog rows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cat2real.data.columns import our_names, plain
from cat2real.data.tables import Row, Table, clean_id
from cat2real.feedback import note

# For each shop: the columns that give it away, and which of its columns are ours. The first that it has is taken.
SIGNS = {
    "a Shopify export": [{"handle", "imagesrc"}, {"urlhandle", "productimageurl"}],
    "a WooCommerce export": [{"type", "sku", "images"}],
    "a Google Merchant feed": [{"id", "imagelink"}],
}
COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    "a Shopify export": {
        "product_id": ("variantsku", "sku", "variantbarcode", "barcode", "handle", "urlhandle"),
        "image": ("imagesrc", "productimageurl"),
        "name": ("title",),
        "category": ("type", "productcategory"),
    },
    "a WooCommerce export": {"product_id": ("sku",), "image": ("images",), "category": ("categories",)},
    "a Google Merchant feed": {
        "product_id": ("id",),
        "image": ("imagelink",),
        "name": ("title",),
        "category": ("producttype", "googleproductcategory"),
    },
}


def shop_of(header: Sequence[str]) -> str | None:
    keys = set(map(plain, header))
    return next((shop for shop, signs in SIGNS.items() if any(sign <= keys for sign in signs)), None)


def shop_columns(header: Sequence[str]) -> list[str] | None:
    """What --columns would have to say for this header, if it is a shop's."""
    if not (shop := shop_of(header)):
        return None
    keys = set(map(plain, header))
    present = {name: [key for key in theirs if key in keys] for name, theirs in COLUMNS[shop].items()}
    return [f"{name}={found[0]}" for name, found in present.items() if found]


def shop_rows(table: Table) -> Iterator[Row]:
    """One row for each thing that stands on a shelf: each variant is a product."""
    if not (shop := shop_of(table.header)):
        return table.rows()
    note(f"{table.path} is {shop}; its ids are in the column {table.header[table.names.index('product_id')]}")
    is_own_choice = table.names.index("product_id") != our_names(table.header, shop_columns(table.header)).index(
        "product_id"
    )
    export = Export(table, is_own_choice)
    return {"a Shopify export": export.shopify, "a WooCommerce export": export.woocommerce}.get(shop, table.rows)()


class Export:
    def __init__(self, table: Table, ids_were_chosen: bool) -> None:
        self.table, self.ids_were_chosen = table, ids_were_chosen
        self.place = {plain(cell): i for i, cell in enumerate(table.header)}

    def cell(self, row: Row, *columns: str) -> str:
        """The first of these cells that is there, and not empty."""
        return next(filter(None, (row.cells[self.place[name]] for name in columns if name in self.place)), "")

    def variant(self, row: Row, parent: Row, spare_id: str, **values: str) -> Row:
        """What the variant leaves empty is as its parent has it. Shops put an apostrophe before some ids."""
        product = row.values["product_id"].removeprefix("'") or ("" if self.ids_were_chosen else spare_id)
        merged = {name: value or parent.values[name] for name, value in row.values.items()} | values
        cells = [own or inherited for own, inherited in zip(row.cells, parent.cells, strict=True)]
        return Row(row.line, merged | {"product_id": clean_id(product, self.table.path, row.line)}, cells)

    def shopify(self) -> Iterator[Row]:
        """The rows of one handle are its variants, and then rows with nothing but a further image."""
        handles = defaultdict(list)
        for row in self.table.rows():
            handles[self.cell(row, "handle", "urlhandle")].append(row)
        for handle, rows in handles.items():
            by_id = "handle" not in plain(self.table.header[self.table.names.index("product_id")])
            variants = [r for r in rows if self.cell(r, "option1value") or (by_id and r.values["product_id"])] or rows[
                :1
            ]
            own = {row.line: self.cell(row, "variantimage", "variantimageurl") for row in variants}
            rows_by_position = sorted(
                rows, key=lambda r: int(re.sub(r"\D.*", "", self.cell(r, "imageposition")) or 10**6)
            )
            gallery = [row.values["image"] for row in rows_by_position if row.values["image"]]
            shared = [image for image in gallery if image not in own.values()]
            for row in variants:
                options = [self.cell(row, f"option{i}value") for i in (1, 2, 3)]
                options = [option for option in options if option not in ("", "Default Title")]
                # Among several variants, the gallery shows any of them: one that has its own image keeps to that.
                images = [own[row.line], *(shared if len(variants) == 1 or not own[row.line] else [])]
                name = " ".join([rows[0].values.get("name", ""), *options]).strip()
                spare = self.cell(row, "variantbarcode", "barcode").removeprefix("'")
                spare = spare or "/".join([handle, *(options if len(variants) > 1 else [])])
                image = "|".join(filter(None, images)) or "|".join(gallery)
                category = rows[0].values.get("category") or self.cell(rows[0], "productcategory")
                yield self.variant(row, rows[0], spare, image=image, name=name, category=category)

    def woocommerce(self) -> Iterator[Row]:
        """A variation names its parent by SKU, or as id:12. A parent, like a group, is not itself on a shelf."""
        rows = list(self.table.rows())
        by_key = {key: row for row in rows for key in (self.cell(row, "sku"), f"id:{self.cell(row, 'id')}") if key}
        parents = {row.line: by_key.get(self.cell(row, "parent")) for row in rows}
        has_variations = {parent.line for parent in parents.values() if parent}
        for row in rows:
            if row.line not in has_variations and "grouped" not in self.cell(row, "type"):
                yield self.variant(row, parents[row.line] or row, self.cell(row, "gtinupceanorisbn", "id"))

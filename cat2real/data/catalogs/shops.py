"""The product exports of Shopify and WooCommerce, and Google Merchant feeds, as plain catalog rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cat2real.data.tables import Row, Table, clean_id
from cat2real.data.tables.columns import our_names, plain
from cat2real.errors import UserError
from cat2real.feedback import note

SHOPIFY, WOOCOMMERCE, GOOGLE = "a Shopify export", "a WooCommerce export", "a Google Merchant feed"
# For each shop: the columns that give it away, and which of its columns are ours. The first that it has is taken.
SIGNS = {
    SHOPIFY: [{"handle", "imagesrc"}, {"urlhandle", "productimageurl"}],
    WOOCOMMERCE: [{"type", "sku", "images"}],
    GOOGLE: [{"id", "imagelink"}],
}
BARCODES = "variantbarcodes", "variantbarcode", "barcodes", "barcode"
COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    SHOPIFY: {
        "product_id": ("variantsku", "sku", *BARCODES, "handle", "urlhandle"),
        "image": ("imagesrc", "productimageurl"),
        "name": ("title",),
        "category": ("type", "productcategory"),
    },
    WOOCOMMERCE: {"product_id": ("sku",), "image": ("images",), "category": ("categories",)},
    GOOGLE: {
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
    id_column = table.names.index("product_id")
    note(f"{table.path} is {shop}; its ids are in the column {table.header[id_column]}")
    export = ShopRows(
        table, ids_were_chosen=our_names(table.header, shop_columns(table.header))[id_column] != "product_id"
    )
    return {SHOPIFY: export.shopify, WOOCOMMERCE: export.woocommerce, GOOGLE: table.rows}[shop]()


def first_barcode(cell: str) -> str:
    """Of a cell such as `'7310865004703`, or `ean:4006381333931; upc:036000291452`."""
    return cell.partition(";")[0].rpartition(":")[2].strip().removeprefix("'")


class ShopRows:
    def __init__(self, table: Table, ids_were_chosen: bool) -> None:
        self.table, self.ids_were_chosen = table, ids_were_chosen
        self.place = {plain(cell): i for i, cell in enumerate(table.header)}
        self.first_with: dict[str, Row] = {}  # each id

    def cell(self, row: Row, *columns: str) -> str:
        """The first of these cells that is there, and not empty."""
        return next(filter(None, (row.cells[self.place[name]] for name in columns if name in self.place)), "")

    def variant(self, row: Row, parent: Row, spare_id: str, **values: str) -> Row:
        """What the variant leaves empty is as its parent has it. Shops put an apostrophe before some ids."""
        is_barcode = plain(self.table.header[self.table.names.index("product_id")]) in BARCODES
        written = first_barcode(row.values["product_id"]) if is_barcode else row.values["product_id"].removeprefix("'")
        product = written or ("" if self.ids_were_chosen else spare_id)
        merged = {name: value or parent.values[name] for name, value in row.values.items()} | values
        cells = [own or inherited for own, inherited in zip(row.cells, parent.cells, strict=True)]
        first = self.first_with.setdefault(product, Row(row.line, merged, cells))
        if product and all(first.values.get(name) != merged.get(name) for name in ("name", "image")):
            place = f"{self.table.path}, rows {first.line} and {row.line}: two products have the id {product}"
            if not spare_id or spare_id in self.first_with:
                raise UserError(f"{place}. Give one of them another")
            note(f"{place}, so the second is called {spare_id}")
            product, self.first_with[spare_id] = spare_id, Row(row.line, merged, cells)
        return Row(row.line, merged | {"product_id": clean_id(product, self.table.path, row.line)}, cells)

    def shopify(self) -> Iterator[Row]:
        """The rows of one handle are its variants, and then rows with nothing but a further image."""
        handles = defaultdict(list)
        for row in self.table.rows():
            handles[self.cell(row, "handle", "urlhandle")].append(row)
        for handle, rows in handles.items():
            yield from self.shopify_variants(handle, rows)

    def shopify_variants(self, handle: str, rows: list[Row]) -> Iterator[Row]:
        first = rows[0]
        variants = [row for row in rows if row is first or self.cell(row, "option1value", "variantsku", "sku")]
        own_image = {row.line: self.cell(row, "variantimage", "variantimageurl") for row in variants}
        gallery = [row.values["image"] for row in sorted(rows, key=self.image_position) if row.values["image"]]
        unclaimed = [image for image in gallery if image not in own_image.values()]
        category = first.values.get("category") or self.cell(first, "productcategory")
        for row in variants:
            options = [self.cell(row, f"option{i}value") for i in (1, 2, 3)]
            options = [option for option in options if option not in ("", "Default Title")]
            name = " ".join([first.values.get("name", ""), *options]).strip()
            barcode = first_barcode(self.cell(row, *BARCODES))
            spare_id = barcode or ("/".join([handle, *options]) if len(variants) > 1 else handle)
            # The gallery may show any of several variants, so one that has its own image keeps to that.
            own = [own_image[row.line]] if own_image[row.line] else []
            images = own if own and len(variants) > 1 else own + unclaimed
            yield self.variant(row, first, spare_id, image="|".join(images or gallery), name=name, category=category)

    def image_position(self, row: Row) -> float:
        digits = re.match(r"\d+", self.cell(row, "imageposition"))
        return int(digits[0]) if digits else math.inf

    def woocommerce(self) -> Iterator[Row]:
        """A variation names its parent by SKU, or as id:12. A parent, like a group, is not itself on a shelf."""
        rows = list(self.table.rows())
        by_key = {key: row for row in rows for key in (self.cell(row, "sku"), f"id:{self.cell(row, 'id')}") if key}
        parents = {row.line: by_key.get(self.cell(row, "parent")) for row in rows}
        has_variations = {parent.line for parent in parents.values() if parent}
        for row in rows:
            if row.line not in has_variations and "grouped" not in self.cell(row, "type"):
                yield self.variant(row, parents[row.line] or row, self.cell(row, "gtinupceanorisbn", "id"))

"""A retailer's catalog, as its systems write it."""

import zipfile
from pathlib import Path

import openpyxl
import pytest
from kit import call, pattern, read_csv, stage1_flags, write_csv, write_workbook

from cat2real import Recognizer, UserError
from cat2real.data.catalogs import read_catalog, split_images
from cat2real.data.tables.reading import Reading


def listed(path, reading=None):
    """For each product: its name, its category, and its images."""
    catalog = read_catalog(path, reading or Reading())
    return {
        p: (
            catalog.names.get(p),
            catalog.categories.get(p),
            [Path(i.path).name for i in catalog.images if i.product == p],
        )
        for p in catalog.ids
    }


def test_a_workbook_keeps_its_barcodes_whole(tmp_path, notes):
    rows = [
        ["Week 5"],
        [],
        ["EAN", "Image 10", "Image 1", "Image 2", "Title"],
        [7310865004703, "c.jpg", "a.jpg", "b.jpg", "Milk"],
    ]
    path = write_workbook(tmp_path / "export.xlsx", [*rows, ["0012", None, None, "d.jpg", 7]])
    assert listed(path) == {
        "7310865004703": ("Milk", None, ["a.jpg", "b.jpg", "c.jpg"]),
        "0012": ("7", None, ["d.jpg"]),
    }
    assert "EAN as product_id, Image 1 as image" in notes.text
    with pytest.raises(UserError, match="row 4: .*has lost its digits"):
        listed(write_workbook(path, [*rows[:3], [1.2345678901234568e17, "a.jpg"]]))


@pytest.mark.parametrize(
    "cell, names",
    [
        ("a.jpg|b.jpg", ["a.jpg", "b.jpg"]),
        ("a.jpg, b.PNG;c.jpg", ["a.jpg", "b.PNG", "c.jpg"]),
        ("milk 1,5 l.jpg, b.jpg", ["milk 1,5 l.jpg", "b.jpg"]),
        ("https://a.test/w_3,h_3/x?v=1,https://a.test/y", ["https://a.test/w_3,h_3/x?v=1", "https://a.test/y"]),
    ],
)
def test_several_images_in_a_cell(tmp_path, cell, names):
    assert split_images(cell, str(tmp_path)) == names


@pytest.mark.parametrize(
    "header",
    [
        "Handle,Title,Type,Option1 Value,Variant SKU,Variant Barcode,Image Src,Image Position,Variant Image",
        "URL handle,Title,Type,Option1 value,SKU,Barcode,Product image URL,Image position,Variant image URL",
    ],
)
def test_shopify(tmp_path, header):
    (tmp_path / "products_export.csv").write_text(
        f"""{header}
milk,Milk,Dairy,Default Title,M-1,'0731,back.jpg,2,
milk,,,,,,front.jpg,1,
cola,Cola,Soda,Can,C-1,,can.jpg,1,can.jpg
cola,,,Bottle,,'0732,bottle.jpg,2,bottle.jpg
cola,,,Crate,C-3,,advert.jpg,3,
tea,Tea,,Default Title,,,tea.jpg,1,
"""
    )
    assert listed(tmp_path / "products_export.csv") == {
        "M-1": ("Milk", "Dairy", ["front.jpg", "back.jpg"]),
        "C-1": ("Cola Can", "Soda", ["can.jpg"]),
        "0732": ("Cola Bottle", "Soda", ["bottle.jpg"]),
        "C-3": ("Cola Crate", "Soda", ["advert.jpg"]),
        "tea": ("Tea", None, ["tea.jpg"]),
    }


def test_woocommerce(tmp_path):
    (path := tmp_path / "wc.csv").write_text(
        """ID,Type,SKU,"GTIN, UPC, EAN, or ISBN",Name,Description,Categories,Images,Parent
10,simple,M-1,0731,Milk,"Fresh,
and cold",Dairy,"front.jpg, back.jpg",
11,variable,,,Cola,,Soda,cola.jpg,
12,variation,C-1,0732,Cola - Can,,,can.jpg,id:11
13,variation,,0733,Cola - Bottle,,,,id:11
14,grouped,G,,Picnic,,,picnic.jpg,
"""
    )
    assert listed(path) == {
        "M-1": ("Milk", "Dairy", ["front.jpg", "back.jpg"]),
        "C-1": ("Cola - Can", "Soda", ["can.jpg"]),
        "0733": ("Cola - Bottle", "Soda", ["cola.jpg"]),
    }
    assert list(listed(path, Reading(["product_id=ID"]))) == ["10", "12", "13"]


def test_google_merchant_as_text_and_as_xml(tmp_path):
    (tmp_path / "feed.tsv").write_text(
        "id\ttitle\tgtin\timage link\tadditional_image_link\tproduct_type\nM-1\tMilk\t0731\ta.jpg\tb.jpg,c.jpg\tDairy\n"
    )
    (tmp_path / "feed.xml").write_text(
        """<rss xmlns:g="http://base.google.com/ns/1.0" version="2.0"><channel><title>Shop</title><item>
        <g:id>M-1</g:id><title>Milk</title><g:gtin>0731</g:gtin><g:image_link>a.jpg</g:image_link>
        <g:additional_image_link>b.jpg</g:additional_image_link><g:additional_image_link>c.jpg</g:additional_image_link>
        <g:product_type>Dairy</g:product_type></item></channel></rss>"""
    )
    assert (
        listed(tmp_path / "feed.tsv")
        == listed(tmp_path / "feed.xml")
        == {"M-1": ("Milk", "Dairy", ["a.jpg", "b.jpg", "c.jpg"])}
    )


def test_every_command_takes_a_table_as_data(models, data, tmp_path):
    rows = [[row["product_id"], row["image"]] for row in read_csv(data / "catalog.csv")]
    (data / "catalog.csv").unlink()
    table = write_workbook(data / "export.xlsx", [["SKU", "image_url"], *rows])
    call("stage1", *stage1_flags(models["dinov2"], table, tmp_path), "--epochs", 1)
    call("evaluate", "--ckpt", tmp_path / "enc1.pt")
    for flags in (["--ckpt", tmp_path / "enc1.pt", "--data", table], []):
        call("recognize", "index", "--index", tmp_path / "index", *flags)
    assert Recognizer(tmp_path / "index").predict([pattern(4)])[0].matches[0].product_id == "p2"


@pytest.mark.parametrize(
    "fault, message",
    [
        ("cut", "damaged"),
        ("password", "password"),
        ("bomb", "would unpack to 50 MB"),
        ("far", "million cells"),
        ("two", "several worksheets"),
    ],
)
def test_bad_workbooks_are_refused(tmp_path, fault, message):
    path = write_workbook(tmp_path / "catalog.xlsx", [["product_id", "image"], [1, "a.jpg"]])
    book = openpyxl.load_workbook(path)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-300])
    elif fault == "password":  # such a file is no zip archive, but a compound document
        path.write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(2000))
    elif fault == "bomb":
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings2.xml", bytes(50_000_000))
    else:
        book.copy_worksheet(book.active) if fault == "two" else book.active.cell(1_000_000, 16_000, "note")
        book.save(path)
    with pytest.raises(UserError, match=message):
        read_catalog(tmp_path)


@pytest.mark.parametrize("sku", [[], ["Variant SKU"]])
def test_shopifys_list_of_barcodes_gives_its_first(tmp_path, sku):
    rows = [["milk", "a.jpg", "'7310865004703"], ["pen", "b.jpg", "ean:4006381333931; upc:036000291452"]]
    write_csv(tmp_path / "catalog.csv", [["Handle", "Image Src", "Variant Barcodes", *sku], *rows])
    assert read_catalog(tmp_path).ids == ["7310865004703", "4006381333931"]


def test_googles_id_wins_over_an_atom_entrys_own(tmp_path):
    spaces = 'xmlns="http://www.w3.org/2005/Atom" xmlns:g="http://base.google.com/ns/1.0"'
    entry = "<entry><id>tag:shop,1</id><g:id>A1</g:id><title>Milk</title><g:image_link>a.jpg</g:image_link></entry>"
    (tmp_path / "catalog.xml").write_text(f"<feed {spaces}>{entry}</feed>")
    assert read_catalog(tmp_path).names == {"A1": "Milk"}


def test_a_hidden_worksheet_is_not_read(tmp_path):
    book = openpyxl.load_workbook(
        write_workbook(tmp_path / "catalog.xlsx", [["product_id", "image"], ["new", "a.jpg"]])
    )
    hidden = book.copy_worksheet(book.active)
    hidden["A2"], hidden.sheet_state = "old", "hidden"
    book.save(tmp_path / "catalog.xlsx")
    assert read_catalog(tmp_path).ids == ["new"]

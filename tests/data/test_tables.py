"""Tables and folders as people save them."""

import csv
import io
import os
import random
import shutil

import openpyxl
import pytest
from kit import call, edit_csv, make_data, read_csv, stage1_flags, write_csv, write_workbook

from cat2real import UserError
from cat2real.data.annotations.crops import read_crops
from cat2real.data.catalogs import read_catalog
from cat2real.data.loading import load_data
from cat2real.data.tables import read_table
from cat2real.data.tables.ids import read_ids
from cat2real.data.tables.reading import Reading


def table(tmp_path, text, name="catalog.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize("seed", range(200))
def test_any_way_of_saving_reads_the_same(tmp_path, seed):
    rng = random.Random(seed)
    ids = ["0012345678905", "NA", "null", "None", "12E4", "007", "a b", "Å-1"]
    names = [
        "Mjölk",
        "Crème brûlée",
        'Pizza 12"',
        "1,5 l; eko",
        "two\nlines",
        "€ 5",
        "",
        "Jalapeño",
        "Müsli\tfin",
        "Øl",
    ]
    rows = [
        dict(product_id=rng.choice(ids), image=f"i/{i}.jpg", name=rng.choice(names)) for i in range(rng.randint(1, 30))
    ]
    spellings = dict(
        product_id=["product_id", "Product ID", "PRODUCT-ID"],
        image=["image", " IMAGE "],
        name=["Name"],
        extra=["Price"],
    )
    columns, text = rng.sample(list(spellings), 4), io.StringIO()
    writer = csv.writer(
        text, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]), quoting=rng.choice([0, 1])
    )
    writer.writerows(rng.choice([[], [["Export, week 5; all"], []], [["Catalog", "", "", ""]]]))
    writer.writerow(rng.choice(spellings[column]) for column in columns)
    for row in rows:
        writer.writerow(row.get(column, "9,90") for column in columns)
        writer.writerows(rng.choice([[], [], [[]], [[""] * 4]]))
    (tmp_path / "t.csv").write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    found = read_table(tmp_path / "t.csv", ["product_id", "image"], Reading(encoding="cp1252"))
    assert [row.values for row in found] == rows


def test_values_as_typed(tmp_path):
    table(
        tmp_path,
        "product_id;image;primary\na;x\\1.jpg;FALSE\na;x\\2.jpg;TRUE\nb;3.jpg;\nb;4.jpg;yes\nc;5.jpg;0\nc;6.jpg;1\n",
    )
    table(
        tmp_path,
        "image;product_id;split;x1;y1;x2;y2\ns.jpg;a;Train;12.0;12,5;30;40\nt.jpg;b;validation;;;;\n",
        "queries.csv",
    )
    catalog = read_catalog(tmp_path)
    assert [catalog.images[i].path for i in catalog.primary] == [f"{tmp_path}/{n}.jpg" for n in ("x/2", 4, 6)]
    crops = read_crops(tmp_path, catalog.ids)
    assert [(crop.picture.box, crop.split) for crop in crops] == [((12, 12.5, 30, 40), "train"), (None, "val")]


def test_a_group_is_one_group_however_it_is_typed(tmp_path):
    table(tmp_path, "image,product_id,group\na,1,Store 1\nb,1,store\xa01\nc,1,STORE  1", "queries.csv")
    assert [crop.group for crop in read_crops(tmp_path, ["1"])] == ["store 1"] * 3


def test_other_column_names_are_listed_and_can_be_mapped(tmp_path):
    table(tmp_path, "Export\nGTIN;Bild;Name;Namn\n01;a.jpg;milk;mjölk\n")
    with pytest.raises(UserError, match="Columns found: GTIN, Bild, Name, Namn.*--columns image="):
        read_catalog(tmp_path)
    assert read_catalog(tmp_path, Reading(["product_id=gtin,image=Bild", "name=Namn"])).names == {"01": "mjölk"}


@pytest.mark.parametrize("name, text, message", [
    ("catalog", "product_id,image\n\n7.31087E+12,a.jpg", "row 3: .*spreadsheet"),
    ("catalog", 'product_id;image\n7,31087E+12;a.jpg', "row 2: .*spreadsheet"),
    ("catalog", "product_id,name,image\n1,Milk 1,5 l,a.jpg", "row 2: more cells"),
    ("catalog", 'product_id,image\n1,"a.jpg\n2,b.jpg', "row 2: a quote"),
    ("catalog", "product_id,image,Image\n1,a,b", "two columns"),
    ("catalog", "product_id,image,primary\n1,a,maybe", "row 2: primary"),
    ("catalog", "product_id,image\n,a", "row 2: product_id is empty"),
    ("catalog", 'product_id\tname\timage\n1\t"Bio juice\ta.jpg\n2\tb\tb.jpg\n3\tPizza 12"\tc.jpg', "row 2: a quote"),
    ("catalog", 'product_id,image,name\n1,a,"Bio juice\n2,b,Pizza 12"\n3,c,Tea', "row 2: a quote"),
    ("catalog", 'product_id,image,name,note\n1,a.jpg,"Bio\n2,b.jpg,Tea\n3,c.jpg,12",new', "row 2: a quote"),
    ("catalog", "EAN,SKU,image\n1,2,a.jpg", "could be the column EAN or SKU. Choose with --columns"),
    ("catalog", "", "Columns found: none"),
    ("catalog", "PK\3\4\0\0", "not a text table"),
    ("queries", "image,product_id\na.jpg,123", "row 2: the id 123 is 00123 .*spreadsheet"),
    ("queries", "image,product_id,split\na.jpg,00123,holdout", "row 2: split"),
    ("queries", "image,product_id,l,t,r,b\na.jpg,00123,10,20,300,400", "seems to hold boxes, in l, t, r, b"),
    ("queries", 'image,product_id,rect\na.jpg,00123,"[10, 20, 30, 40]"', "seems to hold boxes, in rect"),
    ("queries", "image,product_id,xmin,ymin,xmax\na.jpg,00123,1,2,3", "seems to hold boxes"),
    ("queries", "image,product_id,x1,y1\na.jpg,00123,1,2", "no column x2, y2"),
])  # fmt: skip
def test_what_is_ambiguous_is_refused_with_its_place(tmp_path, name, text, message):
    table(tmp_path, "product_id,image\n00123,a.jpg\n")
    table(tmp_path, text, f"{name}.csv")
    with pytest.raises(UserError, match=f"{name}.csv.*{message}"):
        read_crops(tmp_path, read_catalog(tmp_path).ids)


@pytest.mark.parametrize(
    "text", ["007\nNA\n", "\ufeff007\r\n\r\n NA \r\n", "007, NA", '"007";\n"NA";', "Mine\nName;Product ID\nx;007\ny;NA"]
)
def test_id_lists(tmp_path, text):
    assert read_ids(table(tmp_path, text), ["007", "NA", "b"]) == {"007", "NA"}


@pytest.mark.parametrize(
    "text, message",
    [
        ("7\n", "spreadsheet"),
        ("shop,what,many\n7,007,10\n", "several columns.*--columns"),
        ("zzz\n", "names no product"),
        ("", "names no product"),
    ],
)
def test_bad_id_lists(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_ids(table(tmp_path, text), ["007"])


def test_every_problem_is_listed(data, notes):
    photo, header = "images/p0-0.png", ["image", "product_id", "split", "x1", "y1", "x2", "y2"]
    rows = {
        "": [photo, "p0", "train", -2, 0, 34, 32],
        "is empty": [photo, "p0", "train", 9, 9, 9, 20],
        "outside the 32x32 photo": [photo, "p0", "train", 40, 0, 60, 20],
        "corners reversed, or ends with a width and height": [photo, "p0", "train", 200, 350, 50, 50],
        "not four numbers": [photo, "p0", "train", 1, "", 9, 9],
        "thousands or decimals": [photo, "p0", "train", 1, 1, "1,200", 9],
        "'.' in 1.200 may mark thousands": [photo, "p0", "train", "1.200", 1, 9, 9],
        "'p9' is not in the catalog": [photo, "p9", "test"],
        "No such file": ["gone.png", "p0", "test"],
        "only http and https": ["file:///a.png", "p0", "test"],
    }
    write_csv(data / "queries.csv", [header, *rows.values()])
    load_data(data)
    lines = notes.messages
    lines = [line for line in lines if ", row " in line]
    for row, (line, cause) in enumerate(zip(lines, list(rows)[1:], strict=True), 3):
        assert f"queries.csv, row {row}: " in line and cause in line


def test_training_skips_up_to_five_percent(models, data, tmp_path):
    (data / "images/p0-0.png").write_bytes(b"")
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path))
    assert [row["reason"] for row in read_csv(tmp_path / "dropped1.csv")] == ["the file is empty"]
    (data / "images/p0-1.png").unlink()
    with pytest.raises(UserError, match="2 of 36 training crops"):
        call("stage1", *stage1_flags(models["dinov2"], data, tmp_path / "again"))


@pytest.mark.parametrize("seed", range(3))
def test_drawn_split_keeps_photos_and_groups_together(tmp_path, notes, seed):
    data, rng = make_data(tmp_path), random.Random(seed)
    shutil.copy(data / "images/p0-0.png", data / "copy.png")
    names = [row["image"] for row in read_csv(data / "queries.csv")] * 2 + ["copy.png"]
    rows = [[name, "p0", rng.choice(["", "", "", f"store {rng.randrange(20)}"])] for name in names]
    results = []
    for _ in range(2):
        rng.shuffle(rows)
        write_csv(data / "queries.csv", [["image", "product_id", "group"], *rows])
        results.append({(crop.path, split) for split, crops in load_data(data).crops.items() for crop in crops})
    split_of = dict(results[0])
    assert results[0] == results[1] and len(split_of) == len(results[0])
    assert set(split_of.values()) == {"train", "val", "test"} and "no split column" in notes.text
    assert split_of[f"{data}/copy.png"] == split_of[f"{data}/images/p0-0.png"]
    pairs = {(group, split_of[f"{data}/{name}"]) for name, _, group in rows if group}
    assert len(pairs) == len(dict(pairs))


def test_mapped_columns_carry_through_the_stages(models, data, tmp_path):
    for name in ("catalog.csv", "queries.csv"):
        edit_csv(
            data / name, lambda rows: [{k.replace("product_id", "GTIN"): v for k, v in row.items()} for row in rows]
        )
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), "--columns", "product_id=GTIN")
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("evaluate", "--ckpt", tmp_path / "enc2.pt", "--json", tmp_path / "result.json")
    assert '"queries": 12' in (tmp_path / "result.json").read_text()


@pytest.mark.parametrize(
    "name, encoding",
    [
        *(("Fizz™ Cola", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        ("Молоко пастеризованное", "cp1251"),
        ("Śmietana łaciata", "cp1250"),
        ("Mléko čerstvé", "cp1250"),
        ("Crème brûlée", "cp1252"),
    ],
)
def test_encodings_are_read_and_an_older_one_is_named(tmp_path, notes, name, encoding):
    (tmp_path / "catalog.csv").write_bytes(f"product_id,image,name\n1,a.jpg,{name}\n2,b.jpg,Milk\n".encode(encoding))
    assert read_catalog(tmp_path).names["1"] == name
    assert ("is read as Windows-125" in notes.text) == encoding.startswith("cp")


@pytest.mark.parametrize("encoding", ["cp1253", "utf-8", "utf-16"])
def test_a_given_code_page_never_spoils_unicode(tmp_path, encoding):
    (tmp_path / "catalog.csv").write_bytes("product_id,image,name\n1,a.jpg,Γάλα\n".encode(encoding))
    assert read_catalog(tmp_path, Reading(encoding="cp1253")).names == {"1": "Γάλα"}


def test_an_assortment_table_gives_only_its_ids(tmp_path):
    path = table(tmp_path, "store_code, id, quantity\n7,1,10\n7,2,5\n")
    assert read_ids(path, map(str, range(11))) == {"1", "2"}


@pytest.mark.parametrize("name", ["Queries.csv", "QUERIES.TSV", "queries.xlsx"])
def test_labels_under_a_like_name_are_read(data, name):
    rows = list(csv.reader((data / "queries.csv").read_text().splitlines()))
    (data / "queries.csv").unlink()
    (write_workbook if name.endswith("xlsx") else write_csv)(data / name, rows)
    assert len(load_data(data).crops["train"]) == 36


@pytest.mark.parametrize("name", ["queries.csv.txt", "queries (1).csv", "query.csv", "queries.parquet"])
def test_labels_that_would_not_be_read_stop_us(data, name):
    (data / "queries.csv").rename(data / name)
    with pytest.raises(UserError, match="would not be read"):
        load_data(data)


def test_a_long_cell_is_read_and_a_file_past_the_limits_refused(tmp_path):
    path = table(tmp_path, f'product_id,text,image\n1,"{"word, " * 40_000}",a.jpg\n')
    assert read_catalog(tmp_path).images[0].path.endswith("a.jpg")
    path.write_text("x" * 10_000_001)
    with pytest.raises(UserError, match="a line of over 10 million"):
        read_catalog(tmp_path)
    os.truncate(path, 10**9)
    with pytest.raises(UserError, match="over the limit of 500 MB"):
        read_catalog(tmp_path)


def test_a_variant_row_with_no_image_is_ignored(data):
    edit_csv(
        data / "catalog.csv", lambda rows: [rows[0] | {"image": ""}, *rows, rows[0] | {"image": "", "product_id": "x"}]
    )
    loaded = load_data(data)
    assert len(loaded.catalog.images) == 12 and [(p.product, p.problem) for p in loaded.lost] == [
        ("x", "no image is named")
    ]


def test_a_chinese_table_in_gbk(tmp_path):
    (tmp_path / "catalog.csv").write_bytes(
        "product_id,image,name\n牛奶一,a.jpg,蒙牛纯牛奶\n可乐二,b.jpg,可口可乐\n".encode("gbk")
    )
    assert read_catalog(tmp_path).names == {"牛奶一": "蒙牛纯牛奶", "可乐二": "可口可乐"}


def test_a_workbooks_number_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for line, row in enumerate([["product_id", "image"], [731001, "a.jpg"], [12, "b.jpg"], [5, "c.jpg"]], 3):
        for column, value in enumerate(row, 2):
            book.active.cell(line, column, value)
    book.active["B4"].number_format, book.active["B5"].number_format = "0000000", "0000000000000"
    book.save(tmp_path / "catalog.xlsx")
    assert read_catalog(tmp_path).ids == ["0731001", "0000000000012", "5"]


def test_a_barcode_is_the_same_in_any_of_its_lengths(tmp_path, data):
    known = ["04006381333931", "036000291452"]
    assert read_ids(table(tmp_path, "4006381333931\n0036000291452\n"), known) == set(known)
    with pytest.raises(UserError, match="spreadsheet"):
        read_ids(table(tmp_path, "36000291452\n"), known)
    for name, barcode in (("catalog.csv", known[0]), ("queries.csv", "4006381333931")):
        edit_csv(
            data / name, lambda rows, b=barcode: [r | {"product_id": b} if r["product_id"] == "p0" else r for r in rows]
        )
    assert [crop.problem for crop in load_data(data).crops["train"] if crop.product == known[0]] == [""] * 6


def test_two_products_with_one_id_are_never_merged_in_silence(tmp_path, notes):
    rows = [
        ["Handle", "Title", "Variant SKU", "Image Src"],
        ["milk", "Milk", "7", "a.jpg"],
        ["jam", "Jam", "7", "b.jpg"],
    ]
    write_csv(tmp_path / "catalog.csv", rows)
    assert read_catalog(tmp_path).names == {"7": "Milk", "jam": "Jam"} and "two products have the id 7" in notes.text
    write_csv(tmp_path / "catalog.csv", [["product_id", "name", "image"], [7, "Milk", "a.jpg"], [7, "Jam", "b.jpg"]])
    assert read_catalog(tmp_path).ids == ["7"] and "a second name" in notes.text

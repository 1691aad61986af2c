"""Tables and folders as people save them."""

import csv
import io
import random
import shutil

import pytest
from kit import call, edit_csv, make_data, pattern, read_csv, stage1_flags, write_csv

from checks import load_data
from cli import UserError
from inputs import read_catalog, read_crops
from sheets import read_ids, read_table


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
    assert [row for _, row in read_table(tmp_path / "t.csv", ["product_id", "image"])] == rows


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
    assert [p.box for p in crops.pictures] == [(12, 12.5, 30, 40), None] and crops.splits == ["train", "val"]


def test_a_group_is_one_group_however_it_is_typed(tmp_path):
    table(tmp_path, "image,product_id,group\na,1,Store 1\nb,1,store\xa01\nc,1,STORE  1", "queries.csv")
    assert read_crops(tmp_path, ["1"]).groups == ["store 1"] * 3


def test_other_column_names_are_listed_and_can_be_mapped(tmp_path):
    table(tmp_path, "Export\nGTIN;Bild;Name;Namn\n01;a.jpg;milk;mjölk\n")
    with pytest.raises(UserError, match="Columns found: GTIN, Bild, Name, Namn.*--columns product_id="):
        read_catalog(tmp_path)
    assert read_catalog(tmp_path, ["product_id=gtin,image=Bild", "name=Namn"]).names == {"01": "mjölk"}


@pytest.mark.parametrize("name, text, message", [
    ("catalog", "product_id,image\n\n7.31087E+12,a.jpg", "row 3: .*spreadsheet"),
    ("catalog", 'product_id;image\n7,31087E+12;a.jpg', "row 2: .*spreadsheet"),
    ("catalog", "product_id,name,image\n1,Milk 1,5 l,a.jpg", "row 2: more cells"),
    ("catalog", 'product_id,image\n1,"a.jpg\n2,b.jpg', "row 2: a quote"),
    ("catalog", "product_id,image,Image\n1,a,b", "two columns"),
    ("catalog", "product_id,image,primary\n1,a,maybe", "row 2: primary"),
    ("catalog", "product_id,image\n,a", "row 2: product_id is empty"),
    ("catalog", "", "Columns found: none"),
    ("catalog", "PK\3\4\0\0", "not a text table"),
    ("queries", "image,product_id\na.jpg,123", "row 2: the id 123 is 00123 .*spreadsheet"),
    ("queries", "image,product_id,split\na.jpg,00123,holdout", "row 2: split"),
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
    "text, message", [("7\n", "spreadsheet"), ("zzz\n", "names no product"), ("", "names no product")]
)
def test_bad_id_lists(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_ids(table(tmp_path, text), ["007"])


def test_every_problem_is_listed(data, capsys):
    photo, header = "images/p0-0.png", ["image", "product_id", "split", "x1", "y1", "x2", "y2"]
    rows = {
        "": [photo, "p0", "train", -2, 0, 34, 32],
        "is empty": [photo, "p0", "train", 9, 9, 9, 20],
        "outside the 32x32 photo": [photo, "p0", "train", 40, 0, 60, 20],
        "not four numbers": [photo, "p0", "train", 1, "", 9, 9],
        "thousands or decimals": [photo, "p0", "train", 1, 1, "1,200", 9],
        "'p9' is not in the catalog": [photo, "p9", "test"],
        "No such file": ["gone.png", "p0", "test"],
        "download the images first": ["https://example.com/a.png", "p0", "test"],
    }
    write_csv(data / "queries.csv", [header, *rows.values()])
    load_data(data)
    lines = capsys.readouterr().err.splitlines()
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
def test_drawn_split_keeps_photos_and_groups_together(tmp_path, capsys, seed):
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
    assert set(split_of.values()) == {"train", "val", "test"} and "no split column" in capsys.readouterr().err
    assert split_of[f"{data}/copy.png"] == split_of[f"{data}/images/p0-0.png"]
    pairs = {(group, split_of[f"{data}/{name}"]) for name, _, group in rows if group}
    assert len(pairs) == len(dict(pairs))


def test_folders_in_natural_order_without_litter(tmp_path):
    for i, name in enumerate(
        ["catalog/007/10.png", "catalog/007/2.PNG", "catalog/b/x.png", "Train/007/a.png", "test/b/a.png"]
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pattern(i).save(tmp_path / name)
    for name in ("catalog/.DS_Store", "catalog/007/Thumbs.db", "catalog/007/._2.PNG", "test/b/notes.txt"):
        (tmp_path / name).write_text("litter")
    data = load_data(tmp_path)
    assert [image.path.rsplit("/", 1)[1] for image in data.catalog.images] == ["2.PNG", "10.png", "x.png"]
    assert {split: [c.product for c in crops] for split, crops in data.crops.items()} == {
        "train": ["007"],
        "val": [],
        "test": ["b"],
    }
    assert not data.lost


def test_mapped_columns_carry_through_the_stages(models, data, tmp_path):
    for name in ("catalog.csv", "queries.csv"):
        edit_csv(
            data / name, lambda rows: [{k.replace("product_id", "GTIN"): v for k, v in row.items()} for row in rows]
        )
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), "--columns", "product_id=GTIN")
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("evaluate", "--ckpt", tmp_path / "enc2.pt", "--json", tmp_path / "result.json")
    assert '"queries": 12' in (tmp_path / "result.json").read_text()

"""Plans as retailers' spreadsheets have them."""

import openpyxl
import pytest

from cat2real import UserError
from cat2real.audit.plans import read_plan, slots_for

IDS, BARCODES = ["a", "b", "007"], {"4006381333931": "b"}
EXPECTED = [("a", 1, 2), ("b", 1, 1), ("a", 2, 3)]


def read(tmp_path, text):
    (tmp_path / "plan.csv").write_text(text, encoding="utf-8")
    return read_plan(tmp_path / "plan.csv", IDS, BARCODES)


def brief(slots):
    return [(slot.product, slot.shelf, slot.wide) for slot in slots]


@pytest.mark.parametrize(
    "text",
    [
        "shelf,product_id,facings\n1,a,2\n1,b,1\n2,a,3\n",
        "Cereals, week 5\n\nShelf No.;Pos;Barcode;SKU;Facings wide;Facings deep\n"
        "2;1;;a;3,0;4\n1;2;04006381333931;;1;4\n1;1;;a;2;4\n",
        "Shelf,Item no,Facings,Width\nShelf 1,a,2,190\n,b,1,190\nSubtotal,,3,\n"
        "Shelf 2,a,3,190\n,Total,6,\nEnd of plan\n",
        "id,name,faces\nShelf 1,,\na,Total Cereal,2\nb,B,1\nShelf 2,,\nid,name,faces\na,Total Cereal,3\n007,Gone,0\n",
        "Level,Position,EAN,Facings,,\n,,,Wide,High,Deep\nA,1,a,2,1,5\nA,2,'4006381333931,1,1,5\nB,1,a,3,1,5\nB,1,a,3,1,5\n",
    ],
)
def test_any_way_of_writing_gives_the_same_plan(tmp_path, text):
    assert brief(slots_for(read(tmp_path, text), "any bay")) == EXPECTED


def test_a_sheet_or_a_column_for_each_bay(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes: reset in May"])
    for name, rows in (("Bay 1", [[1, "a", 2], [None, 4006381333931, 1], [2, "a", 3]]), ("Bay 2", [[1, "007", 1]])):
        sheet = book.create_sheet(name)
        for row in [["Store 12"], ["Shelf", "Barcode", "Facings"], *rows]:
            sheet.append(row)
    book["Bay 1"].merge_cells("A3:A4")
    book.save(tmp_path / "plan.xlsx")
    by_column = read(tmp_path, "bay,shelf,id,facings\n1,1,a,2\n,,b,1\n,2,a,3\n2,1,007,1\n")
    for plan in (read_plan(tmp_path / "plan.xlsx", IDS, BARCODES), by_column):
        assert brief(slots_for(plan, "bay-01")) == EXPECTED and brief(slots_for(plan, "2.jpg")) == [("007", 1, 1)]
        assert slots_for(plan, "bay-3") is None


@pytest.mark.parametrize(
    "text, cause",
    [
        ("shelf,id,facings\n1,a,two\n", "row 2: facings is 'two'"),
        ("shelf,id\ntop,a\n", "row 2: the shelf is 'top'"),
        ("shelf,id\n1,4.00638E+12\n", "lost its digits"),
        ("shelf,id\n#DIV/0!,a\n", "the shelf is '#DIV/0!'"),
        ("shelf,id\n1,a\n1,7\n", "row 3: the id 7 is 007 in the catalog"),
        ("shelf,id\n1,zzz\n", "names no product"),
        ("shelf,thing,facings\n1,a,2\n", "several columns"),
    ],
)
def test_a_plan_that_cannot_be_read_says_why(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text)

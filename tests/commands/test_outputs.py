"""No output flag replaces anything but an earlier output of its own kind."""

import shutil
import tempfile

import openpyxl
import pytest
from kit import call, encoder_of, shelf_of, write_csv

from cat2real import UserError
from cat2real.data.writing import whole_file, write_text
from cat2real.model.checkpoints import save_checkpoint

FLAGS = [
    "evaluate --ckpt CKPT --json",
    "evaluate --ckpt CKPT --report",
    "recognize predict --index INDEX PHOTO --out",
    "recognize predict --index INDEX PHOTO --report",
    "recognize predict --index INDEX PHOTO --detector DETECTOR --counts",
    "recognize detect --detector DETECTOR PHOTO --out",
    "recognize train-detector --data DATA --backbone CLIP --steps 1 --out",
    "zeroshot text --data DATA --backbone CLIP --json",
    "zeroshot text --data DATA --backbone CLIP --out",
    "zeroshot text --data DATA --backbone CLIP --umap",
]
FOLDERS = [
    "recognize index --ckpt CKPT --data DATA --index",
    "recognize export --index INDEX --out",
    "stage2 --ckpt CKPT --out",
]


@pytest.fixture
def run(shop, models, detector):
    names = dict(CKPT=shop.folder / "enc.pt", INDEX=shop.file, DATA=shop.data, DETECTOR=detector, CLIP=models["clip"])
    names["PHOTO"] = shop.data / "images/p0-8.png"
    return lambda line, out: call(*(names.get(word, word) for word in line.split()), out)


@pytest.mark.parametrize("line", FLAGS + FOLDERS)
def test_the_users_files_are_never_replaced(run, shop, tmp_path, line):
    victims = [
        shop.folder / "enc.pt",
        shop.data / "catalog.csv",
        shop.data / "queries.csv",
        shop.data / "images/p1-0.png",
    ]
    victims += [write_csv(tmp_path / "boxes.csv", [["image", "x1", "y1", "x2", "y2"]])]
    victims += [] if line.endswith("--index") else [shutil.copy(shop.file, tmp_path / "copy.sqlite")]
    for victim in victims:
        before = victim.read_bytes()
        with pytest.raises(UserError, match="write to another file|not a cat2real index|names a folder"):
            run(line, victim)
        assert victim.read_bytes() == before


@pytest.mark.parametrize("line", FLAGS)
def test_an_earlier_output_of_the_same_kind_is_replaced(run, tmp_path, line):
    run(line, out := tmp_path / "out")
    first = out.stat().st_ino
    run(line, out)
    assert out.stat().st_ino != first


def test_one_file_cannot_be_two_outputs(run, tmp_path):
    with pytest.raises(UserError, match="named for two outputs"):
        run(f"evaluate --ckpt CKPT --json {tmp_path / 'a'} --report", tmp_path / "a")


def test_a_second_writer_is_refused(tmp_path):
    with whole_file(tmp_path / "a") as scratch:
        scratch.write_text("first")
        with pytest.raises(UserError, match="another command is writing"):
            write_text(tmp_path / "a", "second")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "first")]


def test_a_checkpoint_needs_no_temporary_folder_and_maps_no_file(models, tmp_path, monkeypatch):
    encoder = encoder_of(models["dinov2"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "full"))
    monkeypatch.setattr("safetensors.torch.safe_open", None)  # Windows cannot delete what this has mapped
    save_checkpoint(tmp_path / "enc.pt", encoder, {})
    assert [path.name for path in tmp_path.iterdir()] == ["enc.pt"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
@pytest.mark.parametrize("line", FLAGS[2:6:2] + FLAGS[5:6])
def test_an_output_to_which_the_user_has_added_is_kept(run, tmp_path, line, name):
    line += " --confidence 0.01 " + line.split()[-1] if "detect " in line else ""
    for _ in range(2):
        run(line.replace("--out --conf", "--conf"), out := tmp_path / name)
    if name.endswith("xlsx"):
        book = openpyxl.load_workbook(out)
        book.active.cell(1, 40, "checked")
        book.save(out)
    else:
        first, *rest = out.read_text().splitlines()
        first = first[:-1] + ', "checked": "yes"}' if name.endswith("jsonl") else first + ",checked"
        out.write_text("\n".join([first, *rest, ""]))
    before = out.read_bytes()
    with pytest.raises(UserError, match="write to another file"):
        run(line.replace("--out --conf", "--conf"), out)
    assert out.read_bytes() == before


def test_an_output_is_what_its_name_says(run, tmp_path):
    run(FLAGS[2], tmp_path / "out.tsv")
    run(FLAGS[2], tmp_path / "out.xlsx")
    header = ["image", "status", "product_id"]
    assert (tmp_path / "out.tsv").read_text().split("\t")[:3] == header
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active[1]][:3] == header
    for line, name in ((FLAGS[2], "out.html"), (FLAGS[2], "out.xls"), (FLAGS[3], "out.pdf"), (FLAGS[0], "out.csv")):
        with pytest.raises(UserError, match="cannot be written as"):
            run(line, tmp_path / name)


def test_our_pictures_are_no_photos_and_none_is_stale(shop, detector, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name in ("a", "b"):
        shelf_of([0, 2])[0].save(photos / f"{name}.png")
    for flags in (["--pictures", photos / "labelled"], ["--pictures", photos / "labelled"], []):
        rows = shop.predict("--detector", detector, photos, "--confidence", 0.05, *flags)
        assert {row["image"] for row in rows} == {str(photos / "a.png"), str(photos / "b.png")}
    (photos / "b.png").write_text("torn")
    shop.predict("--detector", detector, photos, "--pictures", photos / "labelled")
    assert [path.name for path in (photos / "labelled").iterdir()] == ["a.png.labelled.jpg"]

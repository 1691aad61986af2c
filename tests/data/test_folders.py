"""Folders as people keep them."""

import os
import sys

import pytest
from kit import pattern, write_csv

from cat2real import UserError
from cat2real.data.catalogs import read_catalog
from cat2real.data.images.folders import image_files
from cat2real.data.loading import load_data


def save(root, *names):
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pattern(i).save(root / name, "PNG")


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


@pytest.mark.skipif(sys.platform == "win32", reason="there, such a file is a stream of the image")
def test_sidecars_are_no_crops_and_an_image_needs_no_extension(tmp_path):
    save(tmp_path, "1.jpg", "scan", "2.download")
    for name in ("1.jpg:Zone.Identifier", "1.jpg\uf03aZone.Identifier", "1.xmp", "1.AAE", "1.MOV", "README"):
        (tmp_path / name).write_text("[ZoneTransfer]")
    assert [path.name for path in image_files(tmp_path)] == ["1.jpg", "2.download", "scan"]


def test_links_that_loop_are_not_followed(tmp_path):
    save(tmp_path, "catalog/a/1.png", "catalog/b/1.png")
    for link, target in (("catalog/a/up", ".."), ("catalog/b/self", "self"), ("catalog/again", ".")):
        (tmp_path / link).symlink_to(target)
    assert len(list(image_files(tmp_path))) == 2 and read_catalog(tmp_path).ids == ["a", "b"]


def test_an_empty_product_folder_is_reported(tmp_path, notes):
    save(tmp_path, "catalog/a/1.png", "test/a/1.png")
    for folder in ("catalog/b", "test/c"):
        (tmp_path / folder).mkdir()
    data = load_data(tmp_path)
    assert (
        [p.product for p in data.lost] == ["b"]
        and len(data.crops["test"]) == 1
        and notes.text.count("has no image") == 2
    )


def test_decomposed_accents_in_file_names_are_found(tmp_path):
    save(tmp_path, "ka\u0308se/mjo\u0308lk.png", "cr\u00e8me.png")
    write_csv(
        tmp_path / "catalog.csv", [["product_id", "image"], [1, "k\u00e4se/mj\u00f6lk.png"], [2, "cre\u0300me.png"]]
    )
    assert load_data(tmp_path).catalog.ids == ["1", "2"]


@pytest.mark.parametrize("folder", ["", "catalog/"])
def test_a_flat_folder(tmp_path, folder):
    save(tmp_path / folder, "007_10.jpg", "007_2.jpg", "007.jpg", "milk_3.png")
    found = [(image.product, os.path.basename(image.path)) for image in read_catalog(tmp_path).images]
    assert found == [("007", "007.jpg"), ("007", "007_2.jpg"), ("007", "007_10.jpg"), ("milk_3", "milk_3.png")]


@pytest.mark.parametrize(
    "names, message",
    [
        (["catalog/dairy/milk/1.png", "catalog/dairy/cream/1.png"], "does not fit the layout"),
        (["catalog/a/1.png", "train/images/1.png"], "does not fit the layout"),
        (["catalog/a/1.png", "train/1.png"], "belongs to no product"),
        (["catalog/a/1.png", "catalog/b.png"], "both images and folders"),
        (["catalog/a_1.png", "catalog/a_2.png"], "two products, or two views"),
        *([(["catalog/mj\udcf6lk/1.png"], "not valid UTF-8")] if sys.platform == "linux" else []),
    ],
)
def test_another_layout_is_not_read_as_ours(tmp_path, names, message):
    save(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        load_data(tmp_path)

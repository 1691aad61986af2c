"""No output flag replaces anything but an earlier output of its own kind."""

import shutil
import tempfile

import pytest
from kit import call, encoder_of, write_csv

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

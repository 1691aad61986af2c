"""Every command on a GPU gives what it gives on the processor. With no NVIDIA card, the GPU is a pretend one."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pretend_gpu
import pytest
import torch
from kit import call, make_data, pattern, read_csv, shelf_of, stage1_flags, weights

from cat2real.model.devices import has_nvidia_gpu

NAME, INSTALL = ("cuda", pretend_gpu.use_real) if has_nvidia_gpu() else (pretend_gpu.NAME, pretend_gpu.install)


@pytest.fixture(scope="module")
def gpu():
    with ProcessPoolExecutor(1, get_context("spawn"), INSTALL) as process:
        yield lambda work, *args: process.submit(work, *args).result()


@pytest.fixture
def on_both(gpu, tmp_path):
    """Runs a command on each device, with a folder for each in the place of OUT, and gives those folders."""

    def on_both(script, *args):
        for device in ("cpu", NAME):
            (tmp_path / device).mkdir(exist_ok=True)
            gpu(call, script, *(str(arg).replace("OUT", str(tmp_path / device)) for arg in args), "--device", device)
        return tmp_path / "cpu", tmp_path / NAME

    return on_both


def assert_same_answers(folders, name="out.csv", columns=("product_id", "status"), number="score"):
    host, device = (read_csv(folder / name) for folder in folders)
    assert host and [[row[c] for c in columns] for row in device] == [[row[c] for c in columns] for row in host]
    assert [float(row[number]) for row in device] == pytest.approx([float(row[number]) for row in host], abs=0.01)


@pytest.mark.parametrize("family", ["dinov2", "dinov3", "clip"])
def test_the_papers_recipe(on_both, models, data, family):
    on_both("stage1", *stage1_flags(models[family], data, "OUT"), "--epochs", 1, "--base-rate", 1e-3, "--save-every", 0)
    host, device = on_both("stage3", "--ckpt", "OUT/enc1.pt")
    torch.testing.assert_close(weights(device / "enc3.pt"), weights(host / "enc3.pt"), atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["--preset best", "--preset fast --patches 13"])
def test_from_a_preset_to_predictions(on_both, models, tmp_path, recipe):
    data = make_data(tmp_path / "data", 12, ["train"] * 10 + ["val"] * 3 + ["test"])
    (tmp_path / "crops").mkdir()
    for i in range(24):
        pattern(i, 12, 10**6 + i).save(tmp_path / f"crops/{i}.png")
    flags = [*recipe.split(), "--epochs", 1, "--least-queries", 0, "--base-rate", 1e-3, "--batch", 32]
    on_both("stage1", *stage1_flags(models["siglip"], data, "OUT"), *flags, "--unlabelled", tmp_path / "crops")
    on_both("stage2", "--ckpt", "OUT/enc1.pt")
    on_both("stage3", "--ckpt", "OUT/enc2.pt")
    host, device = on_both("evaluate", "--ckpt", "OUT/enc3.pt", "--json", "OUT/e.json", "--report", "OUT/e.html")
    assert json.loads((device / "e.json").read_text())["top1"] == json.loads((host / "e.json").read_text())["top1"]
    on_both("recognize", "index", "--index", "OUT/index", "--ckpt", "OUT/enc3.pt", "--data", data, "--photos", 2)
    assert_same_answers(
        on_both("recognize", "predict", "--index", "OUT/index", tmp_path / "crops", "--out", "OUT/out.csv")
    )


def test_shelves(on_both, models, data, tmp_path):
    backbone = ["--backbone", models["dinov2"], "--data", data]
    shelf_of(range(6))[0].save(tmp_path / "shelf.png")
    on_both("recognize", "train-detector", *backbone, "--steps", 2, "--out", "OUT/detector.pt")
    on_both("recognize", "index", *backbone, "--size", 32, "--index", "OUT/index", "--photos", 2)
    found = ["--detector", "OUT/detector.pt", "--confidence", 0.01, tmp_path / "shelf.png", "--out", "OUT/out.csv"]
    assert_same_answers(on_both("recognize", "predict", "--index", "OUT/index", *found))


@pytest.mark.parametrize("method", ["text", "knn", "prototypes"])
def test_the_second_paper(on_both, models, data, method):
    flags = ["--data", data, "--backbone", models["siglip"], "--size", 32, "--json", "OUT/z.json"]
    host, device = (json.loads((folder / "z.json").read_text()) for folder in on_both("zeroshot", method, *flags))
    assert device["per_category"] == host["per_category"]

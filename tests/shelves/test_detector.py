"""Composed shelves, the detector's geometry, and its commands."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kit import call, read_csv, shelf_of, write_csv
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from cat2real import Recognizer, UserError
from cat2real.data.tables.reading import Reading
from cat2real.evaluation.detection import DetectionScores, match_boxes
from cat2real.model import files
from cat2real.shelves import compose
from cat2real.shelves import detector as detector_module
from cat2real.shelves.detector import Detector, load_detector, one_for_each
from cat2real.shelves.examples import window
from cat2real.shelves.layout import places
from cat2real.shelves.network import Boxes, Head, Seen, detection_loss
from cat2real.shelves.photos import Photo, boxed_photos


def redness(image, box):
    red, green, _ = np.moveaxis(np.array(image.crop(tuple(box)), int), 2, 0)
    return np.mean(red > 1.2 * green + 8)


def test_composed_boxes_lie_on_their_products():
    packs, shares = [Image.new("RGBA", (40, 70), "red")], []
    for seed in range(12):
        image, boxes, *_ = compose.compose_shelf(packs, np.random.default_rng(seed))
        assert image.size == (compose.SIDE,) * 2 and (boxes >= 0).all() and (boxes <= compose.SIDE).all()
        shares += [redness(image, box) for box in boxes]
    assert len(shares) > 100 and np.median(shares) > 0.8


@pytest.mark.parametrize("seed", range(6))
def test_a_window_of_a_real_photo_keeps_its_box(tmp_path, seed):
    photo, box = Image.new("RGB", (900, 600), "green"), np.array([[100.0, 300, 180, 450]])
    photo.paste("red", (100, 300, 180, 450))
    photo.save(tmp_path / "a.png")
    image, (moved,), (known,), *_ = window(Photo(str(tmp_path / "a.png"), box, box), np.random.default_rng(seed))
    assert redness(image, moved) > 0.85 and known.clip(0, compose.SIDE).tolist() == moved.tolist()


def test_where_only_some_products_are_boxed_the_rest_is_not_background():
    centres, truth = Head(3, 8).centres(torch.empty(1, 3, 8, 8)), torch.tensor([[8.0, 8, 24, 24]])
    outside = (centres > 24).any(dim=1)
    for known, is_pushed_down in ((None, True), (truth, False)):
        logits = torch.zeros(1, len(centres), requires_grad=True)
        detection_loss(Boxes(logits, truth.expand(1, len(centres), 4)), centres, [truth], [known]).backward()
        assert bool(logits.grad[0, outside].any()) == is_pushed_down and logits.grad[0, 3 * 16 + 3] < 0


def test_one_box_is_kept_for_each_product():
    boxes = torch.tensor([[0.0, 0, 10, 20], [2, 0, 12, 20], [12, 0, 22, 20], [14, 2, 18, 6]])
    kept, scores = one_for_each(boxes, torch.tensor([0.8, 0.4, 0.7, 0.6]))
    torch.testing.assert_close(kept, torch.tensor([[0.4, 0, 10.4, 20], [12, 0, 22, 20]]))  # by weights of 4 to 1
    assert scores.tolist() == pytest.approx([0.8, 0.7])


class SeesRed(Head):
    """In the place of a trained head: it boxes each red rectangle, if that is between 10 and 300 pixels high."""

    def forward(self, pixels):
        centres = self.centres(pixels)
        logits, boxes = torch.full((len(centres),), -9.0), torch.zeros(len(centres), 4)
        for rows, columns in ndimage.find_objects(ndimage.label(self.pixels[..., 0] > 128)[0]):
            box = torch.tensor([columns.start, rows.start, columns.stop, rows.stop]).float()
            near = ((centres - (box[:2] + box[2:]) / 2).abs() <= ((box[2:] - box[:2]) / 4).clamp(min=3.5)).all(dim=1)
            logits[near], boxes[near] = 3 if 10 < box[3] - box[1] < 300 else -9, box
        nothing = torch.full_like(logits[None], -9)
        return Seen(Boxes(logits[None], boxes[None]), Boxes(nothing, boxes[None]), nothing)


@pytest.mark.parametrize(
    "size, pack, orientation",
    [((3000, 4000), 300, 6), ((4000, 3000), 110, 1), ((9000, 1200), 240, 3), ((2000, 1500), 480, 8)],
)
def test_any_size_and_rotation_gives_boxes_of_the_upright_photo(tmp_path, monkeypatch, size, pack, orientation):
    def features(_, pixels):
        head.pixels = pixels[0].numpy()
        assert max(pixels.shape) <= detector_module.TILE + 2 * detector_module.OVERLAP
        return torch.empty(1, 3, pixels.shape[1] // 14, pixels.shape[2] // 14)

    monkeypatch.setattr(detector_module, "patch_features", features)
    backbone, head = (
        SimpleNamespace(mean=torch.zeros(1), model=SimpleNamespace(config=SimpleNamespace(patch_size=14))),
        SeesRed(3, 14),
    )
    photo, exif = Image.new("RGB", size), Image.Exif()
    truth = [
        (x, y, x + pack * 2 // 3, y + pack)
        for x in range(50, size[0] - pack, pack)
        for y in range(70, size[1] - pack, pack * 2)
    ]
    for box in truth:
        photo.paste("red", box)
    exif[274] = orientation
    (photo if orientation == 1 else photo.transpose({3: 3, 6: 2, 8: 4}[orientation])).save(
        tmp_path / "a.jpg", exif=exif
    )
    found = Detector(backbone, head).survey(tmp_path / "a.jpg").products
    assert sorted(match_boxes([item.box for item in found], truth, 0.85)) == list(range(len(truth)))
    assert Detector(backbone, head).survey(Image.new("RGB", size)).products == []


@pytest.mark.parametrize("seed", range(10))
def test_rows_and_positions_on_a_photo_that_is_askew(seed):
    rng, boxes, expected = np.random.default_rng(seed), [], []
    slope = rng.uniform(-0.15, 0.15)
    for row in range(4):
        for position, slot in enumerate(np.flatnonzero(rng.random(25) < 0.8), 1):
            foot = 260 * row + slope * (1 + 0.1 * row) * 70 * slot + rng.normal(0, 5)
            boxes.append((70 * slot, foot - rng.uniform(110, 200), 70 * slot + 65, foot))
            expected.append((row + 1, position))
    order = rng.permutation(len(boxes))
    assert places([boxes[i] for i in order]) == [expected[i] for i in order]


def test_a_stack_belongs_to_its_shelf():
    assert [
        place.row for place in places([(0, 100, 50, 200), (60, 100, 110, 200), (120, 100, 170, 200), (60, 2, 110, 101)])
    ] == [1] * 4


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_pycocotools(seed):
    rng, scores, truths, results = np.random.default_rng(seed), DetectionScores(), [], []
    for photo in range(4):
        true = np.hstack([rng.uniform(0, 300, (15, 2)), rng.uniform(40, 80, (15, 2))])
        found = [(box + rng.normal(0, 6, 4), rng.random()) for box in true[rng.integers(15, size=20)]]
        scores.add(
            [((*b[:2], *(b[:2] + b[2:])), score) for b, score in found], [(*b[:2], *(b[:2] + b[2:])) for b in true]
        )
        truths += [dict(image_id=photo, category_id=1, bbox=list(b), area=b[2] * b[3], iscrowd=0) for b in true]
        results += [dict(image_id=photo, category_id=1, bbox=list(b), score=score) for b, score in found]
    coco = COCO()
    annotations = [truth | {"id": i} for i, truth in enumerate(truths, 1)]
    coco.dataset = dict(info={}, images=[{"id": i} for i in range(4)], categories=[{"id": 1}], annotations=annotations)
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes(results), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert [scores.figures(0.5)[name] for name in ("AP", "AP50")] == pytest.approx(100 * judge.stats[:2])


def test_precision_recall_and_f1_by_hand():
    scores, (a, b, c) = DetectionScores(), [(x, 0, x + 10, 10) for x in (0, 20, 40)]
    scores.add([(a, 0.9), (a, 0.8), (b, 0.3)], [a, b, c])
    assert [scores.figures(0.5)[name] for name in ("precision", "recall", "F1")] == pytest.approx([50, 100 / 3, 40])


def test_only_training_photos_teach_the_detector(data, tmp_path):
    header, box = ["image", "product_id", "split", "x1", "y1", "x2", "y2"], [0, 0, 16, 16]
    for name, p in (("queries.csv", 0), ("boxes.csv", 1)):
        write_csv(
            data / name,
            [header, *([f"images/p{p}-{i}.png", "p0", s, *box] for i, s in enumerate(["train", "val", "test"]))],
        )
    photos = boxed_photos(data, ["p0"], data / "boxes.csv", Reading())
    assert [(photo.path[-8:], photo.known is None) for photo in photos] == [("p1-0.png", True), ("p0-0.png", False)]


def test_a_killed_training_resumes_to_the_same_detector(models, data, detector, tmp_path, monkeypatch, capsys):
    def killed(*args, save=files.save_file):
        save(*args)
        if args[-1]["step"] == 2:
            raise KeyboardInterrupt

    model = shutil.copytree(models["dinov2"], tmp_path / "model")
    flags = [
        "train-detector",
        "--data",
        data,
        "--backbone",
        model,
        "--steps",
        3,
        "--save-every",
        0,
        "--out",
        tmp_path / "d.pt",
    ]
    monkeypatch.setattr(files, "save_file", killed)
    with pytest.raises(KeyboardInterrupt):
        call("recognize", *flags)
    call("recognize", *flags)
    shutil.rmtree(model)  # the file needs it no more
    assert "resuming at step 2" in capsys.readouterr().err and not list(tmp_path.glob(".*"))
    torch.testing.assert_close(
        *(load_detector(path).head.state_dict() for path in (tmp_path / "d.pt", detector)), atol=0, rtol=0
    )


def test_a_detector_of_a_later_release_and_a_checkpoint_are_refused(detector, trained, tmp_path):
    torch.save(torch.load(detector, weights_only=True) | {"version": 3}, tmp_path / "newer.pt")
    for path, cause in ((tmp_path / "newer.pt", "upgrade"), (trained / "enc1.pt", "not a cat2real detector")):
        with pytest.raises(UserError, match=cause):
            load_detector(path)


def test_detect_then_predict_equals_predict_with_a_detector(shop, detector, tmp_path, monkeypatch):
    monkeypatch.setattr(detector_module, "FIRST_LOOK", 224 * 100)
    monkeypatch.setattr(detector_module, "SHORTER_SIDE", 100)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    shelf_of([0, 2, 4, 6])[0].save("photos/shelf.png")
    (tmp_path / "photos/torn.jpg").write_text("torn")
    found = ["--detector", detector, "photos", "--confidence", 0.05]
    call("recognize", "detect", *found, "--out", "tables/boxes.csv")
    in_two = {
        tuple(row[c] for c in ("x1", "y1", "x2", "y2", "product_id"))
        for row in shop.predict("--boxes", "tables/boxes.csv")
    }
    *rows, error = shop.predict(
        *found[:2], tmp_path / "photos", *found[3:], "--counts", "counts.csv", "--report", "r.html"
    )
    assert {tuple(row[c] for c in ("x1", "y1", "x2", "y2", "product_id")) for row in rows} == in_two and len(rows) > 3
    assert (rows[0]["shelf_row"], rows[0]["position"], error["status"]) == ("1", "1", "error")
    counted = sum(int(row["facings"]) for row in read_csv("counts.csv") if row["product_id"])
    assert 0 < counted == sum(row["status"] == "guess" for row in rows)

    recognizer = Recognizer(shop.file, detector=detector)
    recognizer.detector.confidence = 0.05
    assert [f.prediction.matches[0].product_id for f in recognizer.predict_shelf("photos/shelf.png").facings] == [
        r["product_id"] for r in rows
    ]
    call("recognize", "detect", *found, "--truth", "tables/boxes.csv", "--json", "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["F1"] == 100

"""Rails and rows, photos on their side, and detectors that know no rails."""

import numpy as np
import pytest
import torch
from kit import call, read_csv, shelf_of
from PIL import Image, ImageDraw

from cat2real import Recognizer
from cat2real.data.pictures import turned
from cat2real.shelves import compose
from cat2real.shelves.detector import Detector, Found, Survey, load_detector, upright_turn
from cat2real.shelves.layout import places
from cat2real.shelves.rails import find_rails


@pytest.mark.parametrize("seed", range(10))
def test_rows_lie_between_the_rails_whatever_else_is_there(seed):
    rng, chances, boxes, rows = np.random.default_rng(seed), Image.new("L", (1000, 1000)), [], []
    slope, pen = rng.uniform(-0.12, 0.12), ImageDraw.Draw(chances)
    for row in range(1, 5):
        own = slope * (1 + 0.2 * row)
        pen.line((0, 220 * row - 500 * own, 880, 220 * row + 380 * own), 240, 20)
        pen.line((900, 220 * row - 100, 1000, 220 * row - 100), 240, 20)  # the next bay's
        for x in range(0, 800, 80) if row != 3 else ():  # one shelf is empty
            for level in range(rng.integers(1, 3)):
                foot = 220 * row + (x - 460) * own - 12 - 85 * level
                boxes.append((x, foot - 80, x + 75, foot))
                rows.append(row)
    rails = find_rails(np.asarray(chances.reduce(10)) / 255, boxes, chances.size)
    assert len(rails) == 4 and [place.row for place in places(boxes, rails)] == rows


def test_composed_gaps_are_empty_and_rails_lie_below_the_packs():
    in_gaps, below = [], []
    for seed in range(20):
        shelf = compose.compose_shelf([Image.new("RGBA", (40, 70), "red")], np.random.default_rng(seed))
        centres, rails = (shelf.boxes[:, :2] + shelf.boxes[:, 2:]) / 2, np.asarray(shelf.rails)
        in_gaps += [((gap[:2] < centres) & (centres < gap[2:])).all(axis=1).any() for gap in shelf.gaps]
        below += [
            rails[int(y2) - 3 : int(y2) + 9, int(x1 + x2) // 2].any() for x1, _, x2, y2 in shelf.boxes if 9 < y2 < 380
        ]
    assert len(in_gaps) > 20 and np.mean(in_gaps) < 0.1 and np.mean(below) > 0.7


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_box_turns_with_its_photo(turn):
    photo, box = Image.new("L", (50, 30)), (5, 8, 20, 12)
    photo.paste(255, box)
    upright = photo.rotate(turn, expand=True)
    seen = Survey(turn, upright.size, [], [], np.empty((0, 2)))
    assert turned(box, turn, photo.size) == seen.upright(box) == upright.getbbox()
    assert seen.in_file(upright.getbbox()) == box


def test_a_photo_is_turned_only_for_more_rails_and_surer_products():
    def glances(**others):
        usual = {0: (0.3, 0.03), 90: (0.3, 0.03), 180: (0.3, 0.03), 270: (0.3, 0.03)}
        each = usual | {int(name[1:]): values for name, values in others.items()}
        return {turn: torch.tensor([p] + [0] * 9 + [r]).view(11, 1, 1) for turn, (p, r) in each.items()}

    assert upright_turn(glances(t90=(0.35, 0.15), t270=(0.36, 0.25))) == 270
    assert upright_turn(glances(t90=(0.28, 0.3))) == 0  # a fridge's door frames
    assert upright_turn(glances(t90=(0.4, 0.03))) == 0  # a close-up


def test_a_photo_on_its_side_is_named_as_if_upright(shop, detector, tmp_path, monkeypatch):
    shelf, boxes = shelf_of([0, 2, 4, 6])
    shelf.rotate(-90, expand=True).save(photo := tmp_path / "side.png")
    seen = Survey(90, shelf.size, [Found(box, 0.9) for box in boxes], [], np.empty((0, 2)))
    monkeypatch.setattr(Detector, "survey", lambda *_: seen)
    call("recognize", "detect", "--detector", detector, photo, "--out", tmp_path / "boxes.csv")
    assert [read_csv(tmp_path / "boxes.csv")[0][name] for name in ("x1", "y1", "turn")] == ["60", "8", "90"]
    expected = [("p0", 1, 1), ("p1", 1, 2), ("p2", 1, 3), ("p3", 2, 1)]
    for flags in (
        ["--detector", detector, photo, "--pictures", tmp_path / "pictures"],
        ["--boxes", tmp_path / "boxes.csv"],
    ):
        rows = shop.predict(*flags)
        assert [(r["product_id"], int(r["shelf_row"]), int(r["position"])) for r in rows] == expected
        assert [float(row["score"]) for row in rows] == pytest.approx(
            [float(r["score"]) for r in shop.predict(*(f"p{i}-front" for i in range(4)))]
        )
    facings = Recognizer(shop.file, detector=detector).predict_shelf(photo).facings
    assert [(f.prediction.matches[0].product_id, f.shelf_row, f.position) for f in facings] == expected


def test_a_detector_of_format_1_finds_the_same_products_and_no_gaps(detector, tmp_path):
    content = torch.load(detector)
    head = {name: value[:5] if name.startswith("answer") else value for name, value in content["head"].items()}
    torch.save(content | {"version": 1, "head": head}, tmp_path / "old.pt")
    old, new = (load_detector(path).survey(shelf_of(range(6))[0], 0.05) for path in (tmp_path / "old.pt", detector))
    assert old.products == new.products != [] and not old.gaps and not len(old.rails)


def test_a_fridge_on_its_side_is_told_by_its_lying_bottles():
    def glance(width, height, rails):
        cells = torch.zeros(11, 20, 20)
        cells[10] = rails
        for x, y in np.ndindex(4, 4):
            cells[:5, 5 * y, 5 * x] = 0.8 * torch.tensor([1, x / 4, y / 4, x / 4 + width, y / 4 + height])
        return cells

    standing, lying = glance(0.1, 0.2, 0.19), glance(0.2, 0.1, 0.24)
    assert upright_turn({0: lying, 90: standing, 180: lying, 270: glance(0.1, 0.2, 0.15)}) == 90
    assert upright_turn({0: standing, 90: lying, 180: standing, 270: lying}) == 0

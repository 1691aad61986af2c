"""How well shelves, gaps and bad photos are found, and how well a bay is held against its plan.

The photos of `rows` and `gaps` are taken in turn for validation and for the test. Of `cereals`, which the index is
of, visit-c is for validation and visit-b for the test.

    python -m experiments.audit --index cereals.sqlite --detector detector.pt --rows DIR --gaps DIR --cereals DIR
"""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from cat2real import Auditor, Recognizer
from cat2real.audit.photos import OK, inspected, with_gaps
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.annotations import read_boxes
from cat2real.data.images import whole_photo
from cat2real.data.pictures import Box
from cat2real.evaluation.detection import match_boxes
from cat2real.shelves.locating import locate_found

Rows = Iterator[list[str]]
VISITS = {"val": "visit-c", "test": "visit-b"}


def boxes_by_photo(path: Path, split: str | None = None) -> dict[str, list[Box]]:
    photos: dict[str, list[Box]] = defaultdict(list)
    for item in read_boxes(path):
        photos[item.picture.path] += [item.picture.box] if item.picture.box else []
    return dict(sorted(photos.items())[slice(None) if split is None else slice(split == "test", None, 2)])


def shelf_rows(recognizer: Recognizer, folder: Path, split: str) -> Rows:
    """A found box's true shelf is the one whose box holds its centre."""
    right, total, upright, turned = 0, 0, 0, 0
    photos = boxes_by_photo(folder / "boxes.csv", split)
    for i, (path, truth) in enumerate(photos.items()):
        seen, shelves, offsets = recognizer.survey(path), np.array(truth), Counter[int]()
        for (x1, y1, x2, y2), _, row, *_ in locate_found(seen):
            centre = np.array([x1 + x2, y1 + y2]) / 2
            inside = np.flatnonzero(((shelves[:, :2] < centre) & (centre < shelves[:, 2:])).all(axis=1))
            if len(inside):
                offsets[row - inside[np.abs(shelves[inside, 1::2].mean(axis=1) - centre[1]).argmin()]] += 1
        right, total = right + max(offsets.values(), default=0), total + offsets.total()
        upright += inspected(path, whole_photo(path), seen).status == OK and not seen.turn
        turn = (90, 270)[i % 2]
        turned += recognizer.survey(whole_photo(path).rotate(-turn, expand=True)).turn == turn
    yield ["Found boxes with the right shelf", f"{right / total:.1%} of {total}"]
    yield ["Their photos that are taken as they are", f"{upright} of {len(photos)}"]
    yield ["Laid on their side, those that are set upright", f"{turned} of {len(photos)}"]


def gap_rows(recognizer: Recognizer, folder: Path, split: str) -> Rows:
    right, found, usable = 0, 0, 0
    photos = boxes_by_photo(folder / "boxes.csv", split)
    for path, truth in photos.items():
        photo = with_gaps(inspected(path, whole_photo(path), recognizer.survey(path)))
        right += int((match_boxes([gap.box for gap in photo.gaps], truth, 0.3) >= 0).sum())
        found, usable = found + len(photo.gaps), usable + (photo.status == OK and not photo.survey.turn)
    true = sum(map(len, photos.values()))
    yield ["Gaps, F1 at an IoU of 0.3", f"{200 * right / (found + true):.1f} ({right} of {found} found, {true} true)"]
    yield ["Their photos that are taken as they are", f"{usable} of {len(photos)}"]


def painted_out(cereals: Path, visit: str) -> Iterator[tuple[str, str, Image.Image]]:
    """Each planned product that is in full view, covered in two ways: by the photo's real gap, and by flat grey."""
    with (cereals / "plan.csv").open(encoding="utf-8") as file:
        planned = [row["product_id"] for row in csv.DictReader(file)]
    boxes = [item for item in read_boxes(cereals / "boxes.csv") if visit in item.name]
    photo = whole_photo(path := boxes[0].picture.path)
    gap = photo.crop(boxes_by_photo(cereals / "gaps.csv")[path][0])
    for product in planned:
        own = [item for item in boxes if item.picture.product == product]
        if own and all(item.extras["hard"] != "1" for item in own):
            for way, cover in (("its gap", gap), ("grey", Image.new("RGB", (1, 1), (60, 60, 60)))):
                painted = photo.copy()
                for x1, y1, x2, y2 in (map(round, item.picture.box or ()) for item in own):
                    painted.paste(cover.resize((x2 - x1, y2 - y1)), (x1, y1))
                yield way, product, painted


def plan_rows(recognizer: Recognizer, cereals: Path, split: str, others: list[str]) -> Rows:
    def statuses(photo: Image.Image | str) -> tuple[str, dict[str, str]]:
        audit = Auditor(recognizer, cereals / "plan.csv").audit("bay", {"photo": photo})
        return audit.photos[0]["status"], {row["product_id"]: row["status"] for row in audit.products}

    auditor = Auditor(recognizer, cereals / "plan.csv")
    planned = [row for row in auditor.audit(cereals / "visit-a").products if row["planned"]]
    facings, wanted = (sum(row[column] for row in planned) for column in ("facings", "planned"))
    counts = ", ".join(f"{n} {status}" for status, n in Counter(row["status"] for row in planned).items())
    yield ["visit-a: the planned products' facings, and their statuses", f"{facings} of {wanted}; {counts}"]
    for path, truth in boxes_by_photo(cereals / "gaps.csv").items():
        gaps = auditor.audit(path).gaps
        taken = match_boxes([(gap["x1"], gap["y1"], gap["x2"], gap["y2"]) for gap in gaps], truth, 0.3)
        owners = [gap["product_id"] or "no product" for gap, place in zip(gaps, taken, strict=True) if place >= 0]
        yield [f"The real gap of {Path(path).parent.name}", f"found, for {owners[0]}" if owners else "not found"]

    called, false = defaultdict[str, Counter[str]](Counter), 0
    for way, product, painted in painted_out(cereals, VISITS[split]):
        found = statuses(painted)[1]
        called[way][found.pop(product)] += 1
        false += list(found.values()).count("missing")
    for way, own in called.items():
        yield [f"Products painted out with {way}", ", ".join(f"{n} {status}" for status, n in own.most_common())]
    yield ["Other products that are called missing there", str(false)]

    photo = whole_photo(next((cereals / VISITS[split]).glob("*.jpg")))
    bad: list[Image.Image | str] = [photo.filter(ImageFilter.GaussianBlur(radius)) for radius in (2, 4, 8)]
    bad += [ImageEnhance.Brightness(photo).enhance(factor) for factor in (0.3, 0.1, 0)]
    refused = sum(statuses(source)[0] == "retake" for source in bad + others)
    yield ["Blurred, dark and wrong-bay photos that are `retake`", f"{refused} of {len(bad + others)}"]


def main() -> None:
    parser = Parser(__doc__)
    for name in ("index", "detector", "rows", "gaps"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--cereals", type=Path)
    parser.add_argument("--split", choices=VISITS, default="test")
    args = parser.parse_args()
    recognizer = Recognizer(args.index, cache_gb=2, detector=args.detector)
    rows = [*shelf_rows(recognizer, args.rows, args.split), *gap_rows(recognizer, args.gaps, args.split)]
    others = [
        path for data in (args.rows, args.gaps) for path in list(boxes_by_photo(data / "boxes.csv", args.split))[:2]
    ]
    rows += plan_rows(recognizer, args.cereals, args.split, others) if args.cereals else ()
    print(table(["measure", "result"], rows))


if __name__ == "__main__":
    run_command(main)

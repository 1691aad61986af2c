"""From shelf photos to named products: with a detector's boxes, or with the true ones. And a peer's boxes.

The boxes' table has `product_id` and `split`, and its photos have every product boxed. The peer, an
off-the-shelf detector, gets the confidence that suits the train and val photos best.

    python -m experiments.shelves --boxes drinks/boxes.csv --index drinks.sqlite [--detector detector.pt]
    python -m experiments.shelves --boxes drinks/boxes.csv --peer facebook/detr-resnet-50
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import transformers
from torchvision.ops import nms

from cat2real import Recognizer
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.annotations import read_boxes
from cat2real.data.images.decoding import decode
from cat2real.data.pictures import Box
from cat2real.evaluation.detection import DetectionScores, match_boxes

Photos = dict[str, list[tuple[Box, str]]]


def read_photos(path: Path, splits: Iterable[str]) -> Photos:
    """A table with no split column is all test."""
    photos: Photos = defaultdict(list)
    for picture, _, values, _ in read_boxes(path):
        if picture.box and values.get("split", "test") in splits:
            photos[picture.path].append((picture.box, picture.product))
    return photos


def naming_figures(recognizer: Recognizer, photos: Photos) -> list[object]:
    """With the recognizer's detector; or, if it has none, with the true boxes."""
    right, total, facing_errors, box_errors = 0, 0, [], []
    for path, truth in photos.items():
        boxes = [box for box, _ in truth]
        facings = recognizer.predict_shelf(path, boxes=None if recognizer.detector else boxes).facings
        facings.sort(key=lambda facing: -(facing.confidence or 0))
        for facing, taken in zip(facings, match_boxes([facing.box for facing in facings], boxes), strict=True):
            right += taken >= 0 and facing.prediction.matches[0].product_id == truth[taken][1]
        true_counts = Counter(product for _, product in truth if product in recognizer.gallery.names)
        counts = Counter(f.prediction.matches[0].product_id for f in facings if f.prediction.is_named)
        facing_errors += [abs(counts[product] - count) for product, count in true_counts.items()]
        total += true_counts.total()
        box_errors.append(abs(len(facings) - len(truth)) / len(truth))
    return [100 * right / total, f"{np.mean(facing_errors):.2f}", 100 * float(np.mean(box_errors))]


@torch.no_grad()
def peer_scores(name: str, photos: Photos) -> DetectionScores:
    """Any of its classes counts as a product."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model, scores = transformers.AutoModelForObjectDetection.from_pretrained(name).eval(), DetectionScores()
    for path, truth in photos.items():
        image = decode(path)
        output = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, 0.01, [image.size[::-1]])
        kept = nms(found["boxes"], found["scores"], 0.5)
        scores.add(
            list(zip(found["boxes"][kept].tolist(), found["scores"][kept].tolist(), strict=True)), [b for b, _ in truth]
        )
    return scores


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "--boxes", type=Path, nargs="+", required=True, help="the peer's confidence comes from the first"
    )
    parser.add_argument("--split", default="test")
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--index", type=Path)
    parser.add_argument("--peer", metavar="NAME")
    args = parser.parse_args()
    if args.index:
        figures = naming_figures(
            Recognizer(args.index, detector=args.detector), read_photos(args.boxes[0], [args.split])
        )
        print(
            table(["catalog boxes found and named", "error in a product's facings", "in a photo's boxes, %"], [figures])
        )
    if args.peer:
        choice = peer_scores(args.peer, read_photos(args.boxes[0], ["train", "val"]))
        confidence = max(np.linspace(0.05, 0.95, 19).tolist(), key=lambda value: choice.figures(value)["F1"])
        each = {
            str(path): peer_scores(args.peer, read_photos(path, [args.split])).figures(confidence)
            for path in args.boxes
        }
        header = [f"{args.peer}, at confidence {confidence:.2f}", "AP50", "AP", "precision", "recall", "F1"]
        print(table(header, [[name, *own.values()] for name, own in each.items()]))


if __name__ == "__main__":
    run_command(main)

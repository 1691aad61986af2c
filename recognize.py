"""Recognise products day to day: index a catalog, calibrate "unknown", and predict.

Reads a model and a catalog into one SQLite file; from then on, that file is all it needs to be told.

    python recognize.py index --ckpt enc3.pt --data data/grocery --index catalog.sqlite
    python recognize.py calibrate --index catalog.sqlite --data data/grocery
    python recognize.py predict --index catalog.sqlite photos/ --out predictions.csv
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from cache import Embedder
from calibration import Case, fit_rule
from checkpoints import add_model_flags, load_model
from checks import inspect, list_problems, load_crops
from cli import UserError, new_parser, note, positive, progress, run_command
from images import Picture
from index_file import connect, describe_model, read_facts, transaction, write_facts
from inputs import image_files, read_boxes
from prediction_report import PredictionReport
from recognizer import Prediction, Recognizer
from settings import add_speed_flags, number
from sheets import BOX, add_columns_flag, read_ids, write_table
from streams import batches
from sync import sync

ANSWER = ("status", "product_id", "name", "score", "gap", "matched_image", "note")


def index(args: argparse.Namespace) -> None:
    encoder, record = load_model(args.ckpt or args.backbone, args.size)
    model = describe_model(args.ckpt or args.backbone, encoder, args.index)
    embedder, columns = Embedder(encoder, args.cache_gb, args.workers), args.columns or record.get("columns")
    counts = sync(args.index, embedder, model, args.data, columns, args.photos, args.rebuild, args.allow_removal)
    print("\n".join(f"{name}: {count}" for name, count in counts.items()))


def calibrate(args: argparse.Namespace) -> None:
    recognizer = Recognizer(args.index, args.model, args.cache_gb, args.workers)
    crops = load_crops(args.data, list(recognizer.number), args.columns or recognizer.facts["columns"], "val")
    crops = inspect(crops, set(crops))
    list_problems((crop for crop in crops if crop.problem), args.data / "queries.csv")
    familiar = {int(entry.content.split()[0]) for entry in recognizer.entries + recognizer.photos}
    familiar.update(recognizer.record["photos"].tolist() if recognizer.record else [])
    if leaked := sum(crop.digest in familiar for crop in crops):
        note(f"leaving out {leaked} crops whose photos were trained on or are in the index")
    if not (crops := [crop for crop in crops if not crop.problem and crop.digest not in familiar]):
        raise UserError(f"{args.data} has no usable validation crops: label some with the split val")

    present: list[Case] = []
    missing: list[Case] = []
    for crop, matches in zip(crops, recognizer.search(recognizer.embedder.embed(crops, "val"), 8), strict=True):
        hidden = [match for match in matches if match.product_id != crop.product]
        for cases, found in ((present, matches if crop.product in recognizer.number else []), (missing, hidden)):
            if found:
                same, lead = recognizer.tied(found)
                cases.append((found[0].score, lead, any(match.product_id == crop.product for match in same)))
    rule, precision, coverage = fit_rule(present, missing, args.precision, args.missing_share)

    with connect(args.index) as db, transaction(db):
        if read_facts(db)["model"]["fingerprint"] != recognizer.facts["model"]["fingerprint"]:
            raise UserError(f"{args.index} was rebuilt meanwhile: calibrate again")
        write_facts(
            db,
            calibration=dict(
                rule=rule,
                precision=args.precision,
                missing_share=args.missing_share,
                products=list(recognizer.number),
                prototypes=len({entry.product for entry in recognizer.photos}),
            ),
        )
    print(
        f"on {len(crops)} validation crops, if {args.missing_share:.0%} show a product that the catalog lacks:\n"
        f"precision {precision:.1%} (target {args.precision:.1%})\n"
        f"coverage {coverage:.1%} of the crops of indexed products"
    )


def predict(args: argparse.Namespace) -> None:
    if not (args.paths or args.boxes):
        raise UserError("give image files, folders, or --boxes")
    read = {path.resolve() for path in (args.index, args.boxes, args.only, *args.paths) if path}
    if clash := [path for path in (args.out, args.report) if path and path.resolve() in read]:
        raise UserError(f"{clash[0]} is one of the inputs: write to another file")
    recognizer, report = Recognizer(args.index, args.model, args.cache_gb, args.workers), PredictionReport()
    args.columns = args.columns or recognizer.facts["columns"]
    if not (total := sum(1 for _ in inputs(args))):  # also finds a broken table before the long work
        raise UserError("there are no images in the inputs")
    if args.only:
        recognizer.restrict(read_ids(args.only, recognizer.number, args.columns))
    if recognizer.warning:
        note(recognizer.warning)
    further = [f"{column}_{rank}" for rank in range(2, args.top + 1) for column in ("product_id", "name", "score")]
    header = ["image", *(BOX if args.boxes else ()), *ANSWER, *further]
    with write_table(args.out, header) as write:
        for batch in batches(progress(inputs(args), "predicting", total=total, unit="image"), 256):
            predictions = recognizer.predict_files([picture for _, picture in batch], args.top)
            for (name, picture), prediction in zip(batch, predictions, strict=True):
                box = [int(x) if x.is_integer() else x for x in picture.box] if picture.box else [""] * 4
                row = [name, *(box if args.boxes else ()), *cells(prediction)]
                write(row + [""] * (len(header) - len(row)))
                report.add(picture, prediction)
    note(", ".join(f"{count} {status}" for status, count in report.counts.items()))
    if args.report:
        report.write(args.report, recognizer.warning)
        note(f"report: {args.report}")


def inputs(args: argparse.Namespace) -> Iterator[tuple[str, Picture]]:
    """Each input, with its name for the output."""
    if not args.boxes:
        yield from ((str(file), Picture(str(file))) for path in args.paths for file in image_files(path))
        return
    folder = args.paths[0] if len(args.paths) == 1 and args.paths[0].is_dir() else None
    photos, named = set() if folder else {path.resolve() for path in args.paths}, set()
    for picture, row in read_boxes(args.boxes, folder or args.boxes.parent, ["image"], args.columns):
        if photos:
            if (photo := Path(picture.path).resolve()) not in photos:
                continue
            named.add(photo)
        yield row["image"], picture
    if photos - named:
        raise UserError(f"{args.boxes} has no row for {min(photos - named)}; its paths are relative to it")


def cells(prediction: Prediction) -> list[object]:
    if not prediction.matches:
        return [prediction.status, "", "", "", "", "", prediction.note]
    best, *others = prediction.matches
    return [
        prediction.status,
        best.product_id,
        best.name,
        round(best.score, 4),
        round(prediction.gap, 4),
        best.image.path,
        prediction.note,
        *(cell for m in others for cell in (m.product_id, m.name, round(m.score, 4))),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    commands = parser.add_subparsers(required=True, metavar="index|calibrate|predict")
    helps = {
        index: "make the index agree with the catalog",
        calibrate: "set the rule for answering unknown",
        predict: "name the product in each image or box",
    }
    for function, text in helps.items():
        command = commands.add_parser(function.__name__, help=text, description=text)
        command.set_defaults(function=function)
        flag = command.add_argument
        flag("--index", type=Path, required=True, metavar="FILE")
        if function is not predict:
            flag("--data", type=Path, required=True, metavar="DIR")
        if function is index:
            add_model_flags(command)
            flag(
                "--photos",
                type=number(int, 0),
                metavar="N",
                help="add a prototype from up to N training crops of each product (default: as last time, at first 0)",
            )
            flag(
                "--allow-removal",
                action="store_true",
                help="confirm an export that removes over a fifth of the products",
            )
            flag("--rebuild", action="store_true", help="change the index's model")
        else:
            flag("--model", help="where the index's checkpoint or backbone is, if it has moved")
        if function is calibrate:
            flag(
                "--precision",
                type=number(float, 0, 1),
                default=0.95,
                help="share of accepted answers that are right (default: 0.95)",
            )
            flag(
                "--missing-share",
                type=number(float, 0, 0.99),
                default=0.2,
                help="expected share of crops whose product the catalog lacks (default: 0.2)",
            )
        if function is predict:
            flag(
                "paths",
                nargs="*",
                type=Path,
                metavar="PATH",
                help="images or folders; with --boxes, the photos' folder, or some of the table's photos",
            )
            flag(
                "--boxes", type=Path, metavar="CSV", help="a table with image, x1, y1, x2, y2; paths are relative to it"
            )
            flag("--only", type=Path, metavar="FILE", help="search only these product ids")
            flag("--top", type=positive, default=5, help="products to list (default: 5)")
            flag("--out", type=Path, metavar="CSV", help="default: standard output")
            flag("--report", type=Path, metavar="FILE.html")
        add_columns_flag(command)
        add_speed_flags(command, cache_gb=0)
    args = parser.parse_args(argv)
    args.function(args)


if __name__ == "__main__":
    run_command(main)

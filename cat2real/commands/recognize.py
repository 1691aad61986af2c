"""Recognise products day to day: index a catalog, find the products on shelves, and name them.

python recognize.py setup --data packshots shelves/ --out store
python recognize.py index --ckpt enc3.pt --data data/grocery --index catalog.sqlite
python recognize.py predict --index catalog.sqlite crops/ --out predictions.csv
python recognize.py train-detector --data data/grocery --out detector.pt
python recognize.py predict --index catalog.sqlite --detector detector.pt shelves/ --counts counts.csv
python recognize.py audit --index catalog.sqlite --detector detector.pt monday/bay-1 --plan plan.xlsx --out audit
"""

import importlib
from argparse import ArgumentParser
from pathlib import Path

from cat2real.commands.console import SCRIPTS_FOLDER, Parser
from cat2real.commands.early import check_data, quietly
from cat2real.commands.flags import (
    COUNT,
    SHARE,
    Flags,
    add_model_flags,
    add_reading_flags,
    add_saving_flag,
    add_speed_flags,
    check_files,
    check_out_folder,
    check_paths,
    named_boxes,
    number,
    reading_of,
)
from cat2real.data.overwriting import COUNTS, DETECTIONS, DETECTOR, FIGURES, PREDICTIONS, REPORT, check_outputs
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError
from cat2real.recognition.index_file import metadata_of
from cat2real.recognition.rule import PRECISION

BOXES = "a table with image, x1, y1, x2, y2; or COCO, YOLO, Pascal VOC or Label Studio"
FORMATS = ".csv, .tsv, .xlsx, .jsonl, or COCO .json (default: CSV on standard output)"
DETECTOR_BACKBONE, DETECTOR_STEPS = "facebook/dinov2-small", 1000


def setup_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--data", type=Path, required=True, metavar="DIR", help="the packshots, with or without labelled crops")
    flag("paths", nargs="*", type=Path, metavar="PHOTO", help="shelf photos or folders to learn from; no labels needed")
    flag("--boxes", type=Path, metavar="FILE", help=f"where the products are in them, if you know: {BOXES}")
    flag("--detector", type=Path, metavar="FILE", help="a detector that you have already")
    flag("--out", type=Path, required=True, metavar="DIR", help="for catalog.sqlite, detector.pt and the checkpoints")
    flag("--preset", choices=["best", "fast"], help="the recipe, if there is anything to train on (at first: best)")
    flag("--backbone", help="a hub name or a local folder (at first: SigLIP 2 base)")
    flag("--size", type=COUNT, metavar="PX", help="input side (at first: the backbone's own)")
    flag("--detector-backbone", default=DETECTOR_BACKBONE, metavar="NAME", help="default: %(default)s")
    flag("--detector-steps", type=COUNT, default=DETECTOR_STEPS, metavar="N", help="default: %(default)s")
    add_allowing_flags(parser)
    add_reading_flags(parser)
    add_speed_flags(parser)


def index_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--index", type=Path, required=True, metavar="FILE")
    flag("--data", type=Path, metavar="DIR", help="the data folder, or the catalog's table (default: as last time)")
    add_model_flags(parser, required=False)
    flag(
        "--photos",
        type=number(int, 0),
        metavar="N",
        help="add the training crops, and a prototype of each product's first N (default: as last time, at first 0)",
    )
    add_allowing_flags(parser)
    flag("--rebuild", action="store_true", help="change the index's model")
    add_reading_flags(parser)
    add_speed_flags(parser, cache_gb=0)


def add_allowing_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--allow-removal", action="store_true", help="confirm an export that loses over a fifth of the catalog")
    flag("--allow-changes", action="store_true", help="confirm an export that looks as if it had gone wrong")


def add_index_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--index", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", help="where the index's checkpoint or backbone is, if it has moved")


def calibrate_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    add_index_flags(parser)
    flag("--data", type=Path, metavar="DIR", help="with labelled validation crops (default: the index's)")
    flag(
        "--precision",
        type=SHARE,
        default=PRECISION,
        help="share of accepted answers that are right (default: %(default)s)",
    )
    flag(
        "--missing-share",
        type=number(float, 0, 0.99),
        help="expected share of crops whose product the catalog lacks (default: as in your photos, at least 0.2)",
    )
    add_reading_flags(parser)
    add_speed_flags(parser, cache_gb=0)


def predict_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    add_index_flags(parser)
    paths = "images or folders; with --boxes, the photos' folder, or some of its photos"
    flag("paths", nargs="*", type=Path, metavar="PATH", help=paths)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--boxes", type=Path, metavar="FILE", help=f"{BOXES}. Its paths are relative to it")
    where.add_argument("--detector", type=Path, metavar="FILE", help="find the products in whole shelf photos")
    flag("--confidence", type=SHARE, help="the least that a found box needs (default: the detector's own)")
    flag("--only", type=Path, metavar="FILE", help="search only these product ids")
    flag("--top", type=COUNT, default=5, help="products to list (default: 5)")
    flag("--catalog-columns", metavar="NAME,...", help="columns of the catalog's table to add, such as brand,size")
    flag("--out", type=Path, metavar="FILE", help=FORMATS)
    flag("--counts", type=Path, metavar="FILE", help="facings for each photo and product, as .csv, .xlsx or .jsonl")
    flag("--report", type=Path, metavar="FILE.html")
    flag("--pictures", type=Path, metavar="DIR", help="save each shelf photo with its labelled boxes")
    add_reading_flags(parser)
    add_speed_flags(parser, cache_gb=0)


def audit_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    add_index_flags(parser)
    flag("--detector", type=Path, required=True, metavar="FILE")
    flag("bays", nargs="+", metavar="BAY", help="a folder with the photos of one bay on one visit, or one photo")
    flag(
        "--plan", type=Path, metavar="FILE", help="a table of ids or barcodes, with any of shelf, position and facings"
    )
    flag("--shelves-from", choices=["top", "floor"], help="where the plan's shelf 1 is (default: as the photos show)")
    flag("--since", type=Path, metavar="DIR", help="an earlier audit, to say what has changed")
    flag(
        "--share-by", metavar="COLUMN", help="give the share of the shelf by this column of the catalog, such as brand"
    )
    flag("--out", type=Path, required=True, metavar="DIR", help="for the tables, audit.html and audit.xlsx")
    add_reading_flags(parser)
    add_speed_flags(parser, cache_gb=None)


def train_detector_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--data", type=Path, required=True, metavar="DIR", help="its packshots are composed into shelves")
    flag("--boxes", type=Path, metavar="FILE", help=f"photos in which every product is boxed: {BOXES}")
    flag("--out", type=Path, default=Path("detector.pt"), metavar="FILE", help="default: detector.pt")
    flag("--backbone", default=DETECTOR_BACKBONE, help="it stays frozen (default: %(default)s)")
    flag("--steps", type=COUNT, default=DETECTOR_STEPS, help="each draws one new shelf (default: %(default)s)")
    flag("--seed", type=number(int, 0), default=0)
    add_reading_flags(parser)
    add_saving_flag(add_speed_flags(parser, cache_gb=None, arithmetic=False))


def detect_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--detector", type=Path, required=True, metavar="FILE")
    flag("paths", nargs="*", type=Path, metavar="PATH", help="photos or folders (default: the photos of --truth)")
    flag("--confidence", type=SHARE, help="the least that a box needs (default: the detector's own)")
    flag("--out", type=Path, metavar="FILE", help=FORMATS)
    flag("--truth", type=Path, metavar="FILE", help=f"score against these boxes: {BOXES}")
    flag("--split", choices=["train", "val", "test"], help="only the photos of this split of --truth")
    flag("--json", type=Path, metavar="FILE", help="the figures of --truth")
    add_reading_flags(parser)
    add_speed_flags(parser, cache_gb=None)


def serve_flags(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    add_index_flags(parser)
    flag("--detector", type=Path, metavar="FILE", help="to find the products in whole shelf photos")
    flag(
        "--data",
        type=Path,
        metavar="DIR",
        help="the data folder, in which the page keeps its labels (default: the index's)",
    )
    flag("--queue", type=Path, metavar="FILE", help="add the crops of this output of predict to the review queue")
    flag("--port", type=number(int, 0, 65535), default=8000, help="default: 8000")
    flag("--host", default="127.0.0.1", help="any address but loopback needs a token (default: 127.0.0.1)")
    flag("--token", help="what clients must send (default: $CAT2REAL_TOKEN, which other users cannot see)")
    add_speed_flags(parser, cache_gb=None)


def export_flags(parser: ArgumentParser) -> None:
    add_index_flags(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


COMMANDS = {  # each is the function of its name, in the module given here
    "setup": ("setup", setup_flags, "from packshots, and any photos or labels, to an index and a detector"),
    "index": ("indexing", index_flags, "make the index agree with the catalog"),
    "calibrate": ("indexing", calibrate_flags, "set the rule for which answers are ok"),
    "predict": ("predict", predict_flags, "name the product in each image or box, or all those on a shelf"),
    "audit": ("auditing", audit_flags, "say what is missing, low or misplaced in a bay, and where its gaps are"),
    "train-detector": ("detecting", train_detector_flags, "learn to find products, from packshots alone"),
    "detect": ("detecting", detect_flags, "find the products in shelf photos"),
    "serve": ("serve", serve_flags, "answer over HTTP, with a page for checking answers"),
    "export": ("indexing", export_flags, "write the model as ONNX, and the catalog's vectors"),
}


def main(argv: list[str] | None = None, scripts: Path = SCRIPTS_FOLDER) -> None:
    """`scripts` is the folder of the stage scripts."""
    parser = Parser(__doc__)
    parser.set_defaults(scripts=scripts)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, add_flags, text) in COMMANDS.items():
        add_flags(commands.add_parser(name, help=text, description=text))
    flags = parser.parse_args(argv)
    check(flags)
    module = importlib.import_module(f"cat2real.commands.{COMMANDS[flags.command][0]}")  # only now comes torch
    getattr(module, flags.command.replace("-", "_"))(flags)


# ---- The mistakes in a command line, and in its tables, that can be found without torch ----


def check(flags: Flags) -> None:
    given = vars(flags)
    index = None if flags.command == "index" else given.get("index")
    check_files(index=index, checkpoint=given.get("ckpt"), detector=given.get("detector"))
    if own := CHECKS.get(flags.command):
        own(flags)


def check_setup(flags: Flags) -> None:
    check_out_folder(flags.out)
    check_data(flags)
    if not flags.boxes:
        check_paths(flags.paths)


def check_index(flags: Flags) -> None:
    if not (metadata_of(flags.index).get("model") or ((flags.ckpt or flags.backbone) and flags.data)):
        raise UserError(f"{flags.index} is new, so give it --data, and --ckpt or --backbone")
    check_data(flags, crops=bool(flags.photos))


def check_predict(flags: Flags) -> None:
    if not (flags.paths or flags.boxes):
        raise UserError("give image files, folders, or --boxes")
    if (flags.counts or flags.pictures) and not (flags.detector or flags.boxes):
        raise UserError("--counts and --pictures are for shelf photos: give --detector or --boxes")
    outputs = [(flags.out, PREDICTIONS), (flags.counts, COUNTS), (flags.report, REPORT)]
    check_outputs(outputs, [flags.index, flags.boxes, flags.only, flags.detector, *flags.paths])
    if not flags.boxes:
        check_paths(flags.paths)
    elif not flags.boxes.is_dir():
        with quietly():
            named_boxes(flags.boxes, flags.paths, reading_of_inputs(flags))


def reading_of_inputs(flags: Flags) -> Reading:
    """As the index remembers it, but for the units: these are not the data's boxes."""
    return reading_of(flags).over(metadata_of(flags.index) | {"box_units": None})


def check_audit(flags: Flags) -> None:
    check_out_folder(flags.out)
    check_files(plan=flags.plan)
    for bay in flags.bays:
        check_paths([Path(bay)])


def check_train_detector(flags: Flags) -> None:
    check_outputs([(flags.out, DETECTOR)], [flags.boxes])
    check_data(flags)


def check_detect(flags: Flags) -> None:
    if (flags.split or flags.json) and not flags.truth:
        raise UserError("--split and --json go with --truth")
    if not (flags.paths or flags.truth):
        raise UserError("give photos or folders")
    check_outputs([(flags.out, DETECTIONS), (flags.json, FIGURES)], [flags.detector, flags.truth, *flags.paths])


CHECKS = {
    "setup": check_setup,
    "index": check_index,
    "predict": check_predict,
    "audit": check_audit,
    "train-detector": check_train_detector,
    "detect": check_detect,
}

"""The mistakes in a command line of recognize.py, and in its tables, that can be found without torch."""

from cat2real.commands.early import check_data, quietly
from cat2real.commands.flags import Flags, check_files
from cat2real.commands.inputs import check_paths, named_boxes, reading_of_inputs
from cat2real.data.overwriting import COUNTS, DETECTIONS, DETECTOR, FIGURES, PREDICTIONS, REPORT, check_outputs
from cat2real.errors import UserError
from cat2real.recognition.index_file import facts_of


def check(flags: Flags) -> None:
    given = vars(flags)
    index = None if flags.command == "index" else given.get("index")
    check_files(index=index, checkpoint=given.get("ckpt"), detector=given.get("detector"))
    if own := CHECKS.get(flags.command):
        own(flags)


def check_index(flags: Flags) -> None:
    if not (facts_of(flags.index).get("model") or ((flags.ckpt or flags.backbone) and flags.data)):
        raise UserError(f"{flags.index} is new, so give it --data, and --ckpt or --backbone")
    check_data(flags, crops=bool(flags.photos))


def check_predict(flags: Flags) -> None:
    if not (flags.paths or flags.boxes):
        raise UserError("give image files, folders, or --boxes")
    if (flags.counts or flags.pictures) and not (flags.detector or flags.boxes):
        raise UserError("--counts and --pictures are for shelf photos: give --detector or --boxes")
    if flags.counts and flags.counts.suffix.casefold() == ".json":
        raise UserError("--counts writes .csv or .jsonl")
    outputs = [(flags.out, PREDICTIONS), (flags.counts, COUNTS), (flags.report, REPORT)]
    check_outputs(outputs, [flags.index, flags.boxes, flags.only, flags.detector, *flags.paths])
    if not flags.boxes:
        check_paths(flags.paths)
    elif not flags.boxes.is_dir():
        with quietly():
            named_boxes(flags.boxes, flags.paths, reading_of_inputs(flags))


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
    "index": check_index,
    "predict": check_predict,
    "train-detector": check_train_detector,
    "detect": check_detect,
}

"""recognize.py train-detector and detect."""

import os
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from cat2real.commands.flags import Flags, named_files, reading_of
from cat2real.commands.results import open_results
from cat2real.data.annotations import read_boxes
from cat2real.data.annotations.boxes import Named
from cat2real.data.annotations.crops import SPLITS
from cat2real.data.catalogs import read_catalog
from cat2real.data.pictures import BadImage, Box, box_cells
from cat2real.data.tables.columns import BOX
from cat2real.data.writing import exclusive, write_json
from cat2real.errors import UserError
from cat2real.evaluation.detection import DetectionScores
from cat2real.feedback import note, progress
from cat2real.model.arithmetic import describe_running
from cat2real.model.backbones import load_backbone
from cat2real.model.devices import choose_device, describe_device
from cat2real.model.files import ResumeFile
from cat2real.shelves.detector import LOWEST, load_detector, save_detector
from cat2real.shelves.examples import cut_outs, draw_shelf
from cat2real.shelves.learning import identify
from cat2real.shelves.learning import train_detector as train
from cat2real.shelves.photos import boxed_photos
from cat2real.streams import loader_threads


def train_detector(flags: Flags) -> None:
    unfinished = flags.out.with_name(f".resume-{flags.out.name}")
    with exclusive(flags.out, flags.out.with_name(f".lock-training-{flags.out.name}")):
        catalog = read_catalog(flags.data, reading := reading_of(flags))
        photos = boxed_photos(flags.data, catalog.ids, flags.boxes, reading)
        packs = cut_outs([catalog.images[i] for i in catalog.primary])
        backbone = load_backbone(flags.backbone).to(device := choose_device(flags.device))
        boxes = sum(len(photo.boxes) for photo in photos)
        note(f"{len(packs)} packshots, and {boxes} boxes in {len(photos)} photos, on {describe_device(device)}")
        identity = {"run": identify(backbone, packs, photos, flags.steps, flags.seed)}
        resuming = ResumeFile(unfinished, identity, flags.save_every)
        workers = loader_threads(flags.workers)
        detector = train(backbone, partial(draw_shelf, packs, photos), flags.steps, flags.seed, workers, resuming)
        save_detector(flags.out, detector, {"backbone": flags.backbone, "steps": flags.steps, "seed": flags.seed})
        unfinished.unlink(missing_ok=True)
    print(flags.out)


def detect(flags: Flags) -> None:
    truth = read_truth(flags) if flags.truth else {}
    photos = named_files(flags.paths or list(map(Path, truth)))
    if truth:
        photos = with_truth(photos, truth, flags)
    detector, scores, unreadable = load_detector(flags.detector, flags.device, flags.arithmetic), DetectionScores(), 0
    note(f"running on {describe_running(detector.backbone)}")
    confidence = detector.confidence if flags.confidence is None else flags.confidence
    wants_boxes = flags.out or not truth  # else standard output is for the figures
    header = ["image", *BOX, "confidence", "turn"]
    with open_results(flags.out, header, "detections") if wants_boxes else nullcontext() as write:
        for photo in progress(photos, "detecting", "photo"):
            try:
                seen = detector.survey(photo.picture, min(confidence, LOWEST) if truth else confidence)
                found = [(seen.in_file(box), sure) for box, sure in seen.products]
            except BadImage as error:
                note(f"{photo.name}: {error}")
                found, unreadable = [], unreadable + 1
            for box, sure in found:
                if write and sure >= confidence:
                    cells = seen_from(flags.out, photo.name), *box_cells(box), sure, seen.turn
                    write(dict(zip(header, cells, strict=True)), photo.picture.path)
            if (true_boxes := truth.get(os.path.realpath(photo.name))) is not None:
                scores.add(found, true_boxes)
        if unreadable == len(photos):
            raise UserError(f"none of the {unreadable} photos can be read")
    if truth:
        figures = scores.figures(confidence)
        print(f"{len(scores.hits)} photos with {scores.true_boxes} boxes, at confidence {confidence:g}")
        print("\n".join(f"{name} {value:.1f}" for name, value in figures.items()))
        if flags.json:
            write_json(flags.json, figures | {"confidence": confidence, "photos": len(scores.hits)})


def read_truth(flags: Flags) -> dict[str, list[Box]]:
    """By each photo's real path."""
    truth: dict[str, list[Box]] = defaultdict(list)
    for picture, _, values, _ in read_boxes(flags.truth, None, reading_of(flags), with_empty=True):
        if flags.split in (None, SPLITS.get(values.get("split", "").casefold())):
            if picture.problem:
                raise UserError(f"{flags.truth}, row {picture.line}: {picture.path}: {picture.problem}")
            truth[os.path.realpath(picture.path)] += [picture.box] if picture.box else []
    if not any(truth.values()):
        raise UserError(f"{flags.truth} has no boxes" + (f" in the split {flags.split}" if flags.split else ""))
    return dict(truth)


def with_truth(photos: list[Named], truth: dict[str, list[Box]], flags: Flags) -> list[Named]:
    """A photo that the truth does not name may be empty or may not have been labelled, so it is not scored."""
    scored = [photo for photo in photos if os.path.realpath(photo.name) in truth]
    if not scored:
        raise UserError(f"{flags.truth} has no boxes for these photos; its paths are relative to it")
    if len(scored) < len(photos) and not flags.split:
        note(f"{len(photos) - len(scored)} photos are not in {flags.truth}, and are not scored")
    return scored if flags.split or not flags.out else photos


def seen_from(table: Path | None, photo: str) -> str:
    """A path that `predict --boxes` will find: relative to the table if the photo lies below it, else absolute."""
    whole, folder = Path(os.path.abspath(photo)), Path(os.path.abspath(table or "")).parent
    return whole.relative_to(folder).as_posix() if table and whole.is_relative_to(folder) else str(whole)

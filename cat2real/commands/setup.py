"""recognize.py setup: from packshots, and any photos and labels, to a detector, a model and an index.

It runs the commands that a user would, and keeps in setup.json which of them are done, and for what.
"""

import json
import os
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from cat2real.commands import recognize
from cat2real.commands.console import run_script
from cat2real.commands.early import quietly, recipe_beside
from cat2real.commands.flags import Flags, named_files, reading_of, training_boxes
from cat2real.data.catalogs import Catalog, read_catalog
from cat2real.data.images.decoding import file_digest
from cat2real.data.loading import inspect, load_crops, with_reviewed
from cat2real.data.overwriting import DETECTOR, check_outputs
from cat2real.data.pictures import Picture, list_problems
from cat2real.data.writing import exclusive, whole_file, write_json
from cat2real.errors import UserError, refuse_newer
from cat2real.feedback import note, progress
from cat2real.model.checkpoints import load_model
from cat2real.model.encoder import fingerprint
from cat2real.recognition.gallery import Gallery
from cat2real.recognition.index_file import read_index
from cat2real.recognition.listing import MOST_EACH, SCENES
from cat2real.recognition.siblings import look_alikes
from cat2real.shelves.detector import load_detector
from cat2real.training.estimate import duration, measure_costs
from cat2real.training.pseudo_labels import FEWEST
from cat2real.training.selection import without_labelled

VERSION, NAMED = 1, 10  # of setup.json; and how many products or pairs the summary names
PROTOTYPE_PHOTOS = 5
# What things cost, in passes of one image through SigLIP base; and the boxes of a usual shelf photo.
DETECTOR_STEP, DETECTION, TRAINING_QUERY, BOXES_IN_A_PHOTO = 4.5, 5.0, 0.1, 70


def setup(flags: Flags) -> None:
    with exclusive(flags.out, flags.out / ".lock-setup"):
        job = Setup(flags)
        with redirect_stdout(sys.stderr):
            job.say_how_long()
            job.make_detector()
            job.find_products()
            job.train()
        job.make_index()
    summarise(job.catalog, job.index, job.detector)


class Setup:
    def __init__(self, flags: Flags) -> None:
        self.flags, self.out = flags, flags.out
        self.index, self.detector, self.file = (self.out / n for n in ("catalog.sqlite", "detector.pt", "setup.json"))
        self.state = self.read_state()
        chosen = {name: value for name in ("preset", "backbone", "size") if (value := getattr(flags, name))}
        self.recipe = self.state["recipe"] = self.state["recipe"] | chosen
        self.preset = recipe_beside(flags.scripts / "stage1.py")[1][self.recipe["preset"]]
        self.backbone = self.recipe.get("backbone") or self.preset["backbone"]

        reading = reading_of(flags)
        with quietly():  # the commands that follow say what there is to say
            self.catalog = read_catalog(flags.data, reading)
            crops = load_crops(flags.data, self.catalog.ids, reading)
        # Labelled photos in the index would take crops from the look-alikes that have none.
        self.adds_photos = {crop.product for crop in crops["train"]} >= set(self.catalog.ids)
        crops = with_reviewed(crops, flags.data, self.catalog.number)
        self.labelled = inspect([crop for crop in crops["train"] if crop.product in self.catalog.number], pixels=False)
        self.labels = {fingerprint([], [crop.digest, crop.box, crop.product]) for crop in self.labelled}
        self.new_photos = self.add_photos()

    def read_state(self) -> dict[str, Any]:
        if not self.file.exists():
            for path in (self.index, self.out / "unlabelled.json", *self.out.glob("enc[123].pt")):
                if path.exists():
                    raise UserError(f"{path} is not from an earlier setup, and would be replaced: choose another --out")
            return dict(version=VERSION, recipe={"preset": "best"}, photos={}, run="", stages=0, learnt=[], model=None)
        try:
            state = json.loads(self.file.read_bytes())
            refuse_newer(self.file, state["version"], VERSION)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.file} is damaged, or is not from cat2real: choose another --out") from None
        return state

    def save(self, **changes: object) -> None:
        self.state |= changes
        write_json(self.file, self.state)

    def add_photos(self) -> list[Picture]:
        """Earlier photos stay while their files do. Returns the photos in which the products have yet to be found."""
        flags, known = self.flags, self.state["photos"]
        if flags.boxes:
            given = training_boxes(flags.boxes, flags.paths, reading_of(flags))
        else:
            given = [item.picture for item in named_files(flags.paths)] if flags.paths else []
        list_problems(given := inspect([p._replace(path=os.path.realpath(p.path)) for p in given]))
        if given and all(picture.problem for picture in given):
            raise UserError("none of the photos can be read: see the problems listed above")
        earlier = inspect([Picture(photo["path"]) for photo in known.values()], pixels=False)
        present, given = {str(photo.digest) for photo in earlier + given}, [p for p in given if not p.problem]
        photos = {digest: photo for digest, photo in known.items() if digest in present}
        for picture in given:  # a photo may have moved, and boxes that are given replace any earlier ones
            boxes = [] if flags.boxes else photos.get(str(picture.digest), {}).get("boxes")
            photos[str(picture.digest)] = {"path": picture.path, "boxes": boxes}
        for picture in given if flags.boxes else ():
            photos[str(picture.digest)]["boxes"] += [list(picture.box)] if picture.box else []
        self.state["photos"] = photos
        return [Picture(p["path"], digest=int(digest)) for digest, p in photos.items() if p["boxes"] is None]

    def lessons(self) -> set[str]:
        """What there is to learn from: the labelled crops, the photos' boxes if they are enough, and the recipe."""
        boxed = {fingerprint([], [digest, photo["boxes"]]) for digest, photo in self.state["photos"].items()}
        lessons = self.labels | (boxed if self.box_count() >= FEWEST else set())
        return lessons and lessons | {fingerprint([], self.recipe)}

    def box_count(self) -> int:
        return sum(len(photo["boxes"] or []) for photo in self.state["photos"].values())

    def has_news(self) -> bool:
        """New products need no training. New photos or labels do."""
        return not self.lessons() <= set(self.state["learnt"])

    def say_how_long(self) -> None:
        """A few images are timed, and the passes are counted. About a third of the unlabelled boxes are trained on."""
        needs_detector = not (self.flags.detector or self.detector.exists())
        trains = self.has_news() or self.new_photos
        if self.index.exists() and not (needs_detector or trains):
            note("the detector and the model are up to date, so this will take only as long as the new packshots do")
            return
        with quietly():
            embedder = load_model(self.backbone, self.recipe.get("size"), self.flags.device).embedder(
                0, 0, self.flags.arithmetic
            )
        boxed = [
            Picture(photo["path"], tuple(box), digest=int(digest))
            for digest, photo in self.state["photos"].items()
            for box in photo["boxes"] or []
        ]
        unlabelled = len(without_labelled(boxed, self.labelled)) + BOXES_IN_A_PHOTO * len(self.new_photos)
        crops, queries = (min(10_000, len(self.labels) + unlabelled // part) for part in (1, 3))
        scenes, every = min(SCENES, MOST_EACH * len(self.catalog.ids)), embedder.encoder.backbone.side**2
        pruned = min(1, self.preset.get("patches", every) / every) if trains else 1
        passes = {
            "the detector": DETECTOR_STEP * self.flags.detector_steps * needs_detector
            + DETECTION * len(self.new_photos),
            "training": (pruned * (crops + 2 * scenes) + 6 * TRAINING_QUERY * max(1024, queries)) * bool(trains),
            "the index": pruned * len(self.catalog.images) + scenes * (not trains),
        }
        each = measure_costs(embedder, self.catalog.images[:1]).frozen
        parts = ", ".join(f"{duration(each * count)} for {name}" for name, count in passes.items() if count)
        note(f"setup will take roughly {duration(each * sum(passes.values()))}: {parts}")
        note("if it is stopped, the same command goes on from there")

    def make_detector(self) -> None:
        flags = self.flags
        check_outputs([(self.detector, DETECTOR)])
        self.save()
        if flags.detector:
            load_detector(flags.detector, "cpu")  # before it takes a good one's place
            copy(flags.detector, self.detector)
        elif not self.detector.exists():
            own = ["--backbone", flags.detector_backbone, "--steps", flags.detector_steps, "--out", self.detector]
            self.recognize("train-detector", *own, *self.handed_on("device", "workers"))

    def find_products(self) -> None:
        detector = load_detector(self.detector, self.flags.device) if self.new_photos else None
        for photo in progress(self.new_photos, "detecting", "photo"):
            assert detector
            self.state["photos"][str(photo.digest)]["boxes"] = list(map(list, detector.boxes_to_learn_from(photo)))
            self.save()
        if len(self.state["photos"]) > 0 and self.box_count() < FEWEST:
            note(f"the photos show {self.box_count()} packs, and learning from them needs {FEWEST}")

    def train(self) -> None:
        """The index keeps its model until the new one is whole, so the last checkpoint is copied under its own name."""
        if not self.has_news():
            return
        lessons = sorted(self.lessons())
        if self.state["run"] != (run := fingerprint([], lessons)):
            self.save(run=run, stages=0)
        first = ["--data", self.flags.data, *self.handed_on("columns", "encoding", "box_units", "allow_host")]
        first += [part for name, value in self.recipe.items() for part in (f"--{name}", value)]
        first += ["--boxes", self.write_boxes()] if self.box_count() >= FEWEST else []
        for stage in range(self.state["stages"] + 1, 4):
            start = first if stage == 1 else ["--ckpt", self.out / f"enc{stage - 1}.pt"]
            speed = self.handed_on("device", "workers", "arithmetic", "cache_gb")
            argv = [*start, "--out", self.out, "--overwrite", *speed]
            note(f"python stage{stage}.py {shlex.join(map(str, argv))}")
            run_script(self.flags.scripts / f"stage{stage}.py", argv)
            self.save(stages=stage)
        copy(self.out / "enc3.pt", self.out / (name := f"model-{run[:8]}.pt"))
        self.save(model=name, learnt=lessons)

    def write_boxes(self) -> Path:
        """As COCO, which no flag for the user's own tables can misread."""
        photos = list(self.state["photos"].values())
        images = [{"id": i, "file_name": photo["path"]} for i, photo in enumerate(photos)]
        boxes = [
            {"image_id": i, "category_id": 0, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, photo in enumerate(photos)
            for x1, y1, x2, y2 in photo["boxes"]
        ]
        path = self.out / "unlabelled.json"
        write_json(path, {"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "product"}]})
        return path

    def make_index(self) -> None:
        name, size = self.state["model"], ["--size", self.recipe["size"]] if "size" in self.recipe else []
        model = ["--ckpt", self.out / name] if name else ["--backbone", self.backbone, *size]
        speed = self.handed_on("device", "workers", "arithmetic", "cache_gb")
        allowed = [f"--allow-{what}" for what in ("removal", "changes") if getattr(self.flags, f"allow_{what}")]
        photos = ["--photos", PROTOTYPE_PHOTOS if self.adds_photos else 0]
        self.recognize("index", "--index", self.index, *model, "--rebuild", *photos, *allowed, *speed)
        for earlier in set(self.state.get("models", [])) - {name}:
            (self.out / earlier).unlink(missing_ok=True)
        self.save(models=[name] if name else [])

    def recognize(self, command: str, *argv: object) -> None:
        data = ["--data", self.flags.data, *self.handed_on("columns", "encoding", "box_units", "allow_host")]
        words = [command, *map(str, [*data, *argv])]
        note(f"python recognize.py {shlex.join(words)}")
        recognize.main(words)

    def handed_on(self, *names: str) -> list[object]:
        """Those of our own flags, as they were typed."""
        values = {name: value for name in names if (value := getattr(self.flags, name)) is not None}
        return [
            f"--{name.replace('_', '-')}={each}"
            for name, value in values.items()
            for each in (value if isinstance(value, list) else [value])
        ]


def copy(source: Path, target: Path) -> None:
    if not (target.exists() and file_digest(str(source)) == file_digest(str(target))):
        with whole_file(target) as scratch:
            shutil.copyfile(source, scratch)


def summarise(catalog: Catalog, index: Path, detector: Path) -> None:
    metadata, entries, vectors = read_index(index)
    gallery = Gallery(entries, vectors, metadata, torch.device("cpu"))

    def named(product: str) -> str:
        return f"{product} {catalog.names.get(product, '')}".strip()

    lost = [named(product) for product in catalog.ids if product not in gallery.names]
    pairs = [f"{named(first)}  and  {named(second)}" for first, second in look_alikes(gallery)]
    for title, lines in (("Products with no usable packshot", lost), ("Pairs that are likely to be confused", pairs)):
        shown = lines if lines is lost else lines[:NAMED]
        print(f"\n{title}: {len(lines) or 'none'}" + (f", of which the closest {NAMED} are" if shown != lines else ""))
        print("".join(f"  {line}\n" for line in shown), end="")
    predict = [
        "--index",
        index,
        "--detector",
        detector,
        "SHELF.jpg",
        "--counts",
        "counts.csv",
        "--pictures",
        "labelled",
    ]
    print(f"\nNext, count the products in a photo:\n  python recognize.py predict {shlex.join(map(str, predict))}")

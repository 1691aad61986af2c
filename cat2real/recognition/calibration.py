"""Fitting an index's rule on labelled crops that neither its model nor the index itself has seen."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cat2real.data.annotations.reviews import NOT_A_PRODUCT, reviewed_crops
from cat2real.data.loading import inspect, load_crops
from cat2real.data.pictures import Picture, list_problems
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.context import place_of
from cat2real.model.encoder import fingerprint
from cat2real.recognition.decisions import LOOK_AT, lead
from cat2real.recognition.index_file import (
    PROTOTYPE_PHOTO,
    REJECTED,
    REVIEWED,
    SCENE,
    Entry,
    Metadata,
    connect,
    read_metadata,
    transaction,
    write_metadata,
)
from cat2real.recognition.recognizer import Recognizer
from cat2real.recognition.rule import MISSING_SHARE, SHARES, Case, Rule, fewest_crops, fit_rule


class Calibrated(NamedTuple):
    crops: int
    precision: float
    coverage: float
    share: float  # of unlisted packs, for which these hold


def labelled_crops(data: Path, known: list[str], reading: Reading) -> list[Picture]:
    """The validation split, and what the review page has labelled."""
    reviewed = [item.picture for item in reviewed_crops(data) if item.verdict != NOT_A_PRODUCT]
    return load_crops(data, known, reading)["val"] + reviewed


def labels_of(entries: list[Entry]) -> str:
    """What tells one state of the review page's labels from another, with the catalog in which they were given."""
    has_labels = any(entry.kind in (REVIEWED, REJECTED) for entry in entries)
    return (
        fingerprint([], sorted((e.product or e.name, e.kind, e.content) for e in entries if e.kind != SCENE))
        if has_labels
        else ""
    )


def forget(index: Path, last: Metadata) -> None:
    """Drop the rule, and keep what the user has asked of it."""
    with connect(index) as db, transaction(db):
        write_metadata(
            db, calibration=None, target={name: last.get(name) for name in ("precision", "asked_share", "data")}
        )


def calibrate(
    recognizer: Recognizer, crops: list[Picture], data: Path, precision: float, asked_share: float | None
) -> Calibrated:
    """Store the rules in the recognizer's index. With no `asked_share` of unlisted packs, the user's photos give it."""
    if not (crops := unfamiliar(recognizer, crops)):
        raise UserError(f"{data} has no usable validation crops: label some with the split val")
    if len(crops) < fewest_crops(precision):
        raise UserError(
            f"these {len(crops)} crops cannot support a precision of {precision}, which needs at least "
            f"{fewest_crops(precision)}: label more crops, or lower --precision"
        )
    present, hidden, strangers = cases(recognizer, crops)
    labelled = len(strangers) / (len(present) + len(strangers))
    estimated = min(0.95, max(MISSING_SHARE, labelled, recognizer.model.record.get("unlisted_share", 0)))
    share = estimated if asked_share is None else asked_share
    rule, reached, coverage = fit_rule(present, hidden, strangers, precision, share)

    def stricter(share: float) -> Rule | None:
        with suppress(UserError):
            return fit_rule(present, hidden, strangers, precision, share)[0]
        return None

    right_scores = [case.score for case in present if case.is_right]
    calibration = dict(
        rule=rule[:3],
        floor=rule[3:],
        stricter=[(larger, stricter(larger)) for larger in SHARES if larger > share],
        lowest=min(right_scores) - float(np.std(right_scores)),
        precision=precision,
        missing_share=share,
        asked_share=asked_share,
        labels=labels_of(recognizer.gallery.stored + recognizer.gallery.rejected),
        **recognizer.standing,
        data=str(data.resolve()),
    )
    with connect(recognizer.index) as db, transaction(db):
        if read_metadata(db)["model"]["fingerprint"] != recognizer.metadata["model"]["fingerprint"]:
            raise UserError(f"{recognizer.index} was rebuilt meanwhile: calibrate again")
        write_metadata(db, calibration=calibration)
    return Calibrated(len(crops), reached, coverage, share)


def unfamiliar(recognizer: Recognizer, crops: list[Picture]) -> list[Picture]:
    """The usable crops whose photo was not trained on and is not searched, nor any copy of it."""
    crops = inspect(crops)
    list_problems(crops)
    crops = [crop for crop in crops if not crop.problem]
    leaked = set(recognizer.model.familiar(crops, indexed_pictures(recognizer, {crop.product for crop in crops})))
    if leaked:
        note(f"leaving out {len(leaked)} crops whose photos were trained on or are in the index")
    return [crop for crop in crops if crop not in leaked]


def indexed_pictures(recognizer: Recognizer, products: set[str], reviewed: bool = False) -> list[Picture]:
    """What the index holds, to look for copies of. Of the packshots, only those of `products` are read again."""
    gallery = recognizer.gallery
    entries = [entry for entry in gallery.stored if reviewed or entry.kind != REVIEWED]
    pictures = [entry.picture(gallery.root)._replace(digest=int(entry.content.split()[0])) for entry in entries]
    again = [p for p, e in zip(pictures, entries, strict=True) if e.kind >= PROTOTYPE_PHOTO or e.product in products]
    return pictures + inspect(again)


def cases(recognizer: Recognizer, crops: list[Picture]) -> tuple[list[Case], list[Case], list[Case]]:
    """The crops of indexed products; the same with their true product hidden; and the crops of other products."""
    gallery, groups = recognizer.gallery, dict[str, int]()
    present, hidden, strangers = list[Case](), list[Case](), list[Case]()
    vectors, errors = recognizer.embedder.embed(crops, "calibrating")
    found = recognizer.matches(gallery.queries(vectors), LOOK_AT, None, list(map(place_of, crops)), reviewed=False)
    for i, (crop, matches) in enumerate(zip(crops, found, strict=True)):
        group = groups.setdefault(crop.product or crop.path, len(groups))
        others = [match for match in matches if match.product_id != crop.product]
        for kind, own in (
            ((present, matches), (hidden, others)) if crop.product in gallery.names else [(strangers, matches)]
        ):
            if own and i not in errors:
                is_right = any(m.product_id == crop.product and gallery.are_twins(own[0], m) for m in own)
                kind.append(Case(own[0].score, lead(gallery, own[0], own), is_right, group))
    return present, hidden, strangers

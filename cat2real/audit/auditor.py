"""From a bay's photos to the tables of its audit. This is the Python interface, and what `audit` and `serve` use."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cat2real.audit import history
from cat2real.audit.findings import STATUSES, Finding, Findings
from cat2real.audit.joining import View, join
from cat2real.audit.photos import OK, REPEATED, RETAKE, Photo, read_photo
from cat2real.audit.plans import Slot, read_plan, slots_for
from cat2real.data.catalogs import read_details
from cat2real.data.images import Source
from cat2real.data.images.copies import as_rows, resemble
from cat2real.data.images.folders import image_files
from cat2real.data.pictures import Picture, box_cells
from cat2real.data.tables.columns import BOX
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.errors import UserError
from cat2real.recognition.decisions import label_of
from cat2real.recognition.recognizer import Recognizer

Row = dict[str, Any]
TABLES = {
    "products": "bay product_id name status facings sure planned shelf_row planned_row change packs planned_packs note",
    "gaps": "bay image x1 y1 x2 y2 shelf_row product_id",
    "photos": "bay image status note",
    "shares": "bay group facings facings_share width_share",
}
STEPS = {"top": 1, "floor": -1}
FEW_PACKS, FEW_PRODUCTS = 0.2, 0.4  # a view is of another bay if both shares are lower: see `is_another_bay`


class Audit(NamedTuple):
    """Of one bay. The first four tables have the columns of TABLES."""

    bay: str
    products: list[Row]
    gaps: list[Row]
    photos: list[Row]
    shares: list[Row]
    shelves_from: str  # top or floor
    notes: list[str]
    memory: history.Memory
    findings: Findings
    read: list[Photo]


class Auditor:
    def __init__(
        self,
        recognizer: Recognizer,
        plan: str | Path | None = None,
        since: str | Path | None = None,
        share_by: str | None = None,
        shelves_from: str | None = None,
        reading: Reading = PLAINLY,
    ) -> None:
        if shelves_from not in (None, *STEPS):
            raise UserError("shelves count from the top or from the floor")
        self.recognizer, self.names, self.step = recognizer, recognizer.gallery.names, STEPS.get(shelves_from or "")
        data, catalog = Path(recognizer.metadata["data"]), PLAINLY.over(recognizer.metadata)
        self.plan = read_plan(Path(plan), self.names, recognizer.barcodes(), reading) if plan else {}
        self.memories = history.read_memories(Path(since)) if since else []
        self.share_by, self.groups = share_by, read_details(data, catalog, [share_by]) if share_by else {}
        self.sent: dict[bytes, str] = {}  # the photos of this audit's other bays

    def audit(self, bay: str | Path, photos: Mapping[str, Source] | None = None) -> Audit:
        """`bay` is a folder of photos, or one photo; or else only the name of the bay that `photos` show."""
        if photos is None:
            if not os.path.exists(bay):
                raise UserError(f"{bay}: there is no such file or folder")
            photos = {str(file): Picture(str(file)) for file in image_files(Path(bay))}
        return self.audit_read(str(bay), [read_photo(self.recognizer, *item) for item in photos.items()])

    def audit_read(self, bay: str, photos: list[Photo]) -> Audit:
        earlier, planned = history.memory_of(bay, self.memories), slots_for(self.plan, history.bay_name(bay))
        slots = planned or [slot for slot in (earlier.layout if earlier else []) if slot.product in self.names]
        photos, views = self.sifted(bay, photos, slots)
        findings = Findings(views, slots, self.step if planned else 1)
        findings.judge(self.names, is_whole=all(photo.status != RETAKE for photo in photos))
        if slots and not planned:
            findings.drop_plan()

        notes = [] if photos else ["there are no photos of this bay"]
        notes += ["the plan does not name this bay"] if self.plan and not planned else []
        notes += ["the earlier audit has no bay of this name, or has several"] if self.memories and not earlier else []
        before = earlier.statuses if earlier else {}
        ordered = sorted(findings.products.values(), key=lambda finding: STATUSES.index(finding.status))
        gaps = [
            {"bay": bay, "image": photo.name, **dict(zip(BOX, box_cells(photo.survey.in_file(box)), strict=True))}
            | {"shelf_row": shelf, "product_id": product}
            for (photo, box), shelf, product in findings.gaps
        ]
        return Audit(
            bay,
            [self.product_row(bay, finding, before.get(finding.product)) for finding in ordered],
            gaps,
            [{"bay": bay, "image": photo.name, "status": photo.status, "note": photo.note} for photo in photos],
            list(self.shares(bay, findings)) if self.share_by else [],
            "top" if findings.step == 1 else "floor",
            notes,
            history.remember(bay, findings, {photo.name: photo.phash for photo in photos if photo.phash}, earlier),
            findings,
            photos,
        )

    def sifted(self, bay: str, photos: list[Photo], slots: Sequence[Slot]) -> tuple[list[Photo], list[View]]:
        """The photos with their final status, and the views of those that count."""
        known = {phash: f"{name} of the earlier audit" for m in self.memories for name, phash in m.photos.items()}
        judged, used = list[Photo](), list[Photo]()
        for photo in photos:
            if photo.status == OK and (original := copy_of(photo, known)):
                photo = photo._replace(status=REPEATED, note=f"it is {original} again, and is left out")
            elif photo.status == OK:
                if original := copy_of(photo, self.sent):
                    photo = photo._replace(status=REPEATED, note=f"it is also {original}")
                known[photo.phash] = photo.name
                used.append(photo)
            judged.append(photo)
        self.sent = {photo.phash: f"{photo.name}, a photo of {bay}" for photo in used} | self.sent
        views, products = join(used), {slot.product for slot in slots if slot.product in self.names}
        strangers = {id(photo) for view in views if is_another_bay(view, products) for photo, _ in view.photos}
        reason = "it shows another bay, or next to none of this one's products"
        judged = [photo._replace(status=RETAKE, note=reason) if id(photo) in strangers else photo for photo in judged]
        return judged, [view for view in views if id(view.photos[0][0]) not in strangers]

    def product_row(self, bay: str, finding: Finding, before: str | None) -> Row:
        shelves = Counter(shelf for shelf, _ in finding.seen).most_common(1)
        planned = [slot.shelf for slot in finding.slots]
        return dict(
            bay=bay,
            product_id=finding.product,
            name=self.names.get(finding.product, finding.slots[0].name if finding.slots else ""),
            status=finding.status,
            facings=len(finding.seen),
            sure=sum(c.named == finding.product and c.front.prediction.status == "ok" for _, c in finding.seen),
            planned=finding.planned,
            shelf_row=shelves[0][0] if shelves else None,
            planned_row=shelves[0][0] if shelves and shelves[0][0] in planned else next(iter(planned), None),
            change=history.change(before, finding.status),
            packs=len(finding.packs),
            planned_packs=finding.planned_packs,
            note=finding.note,
        )

    def shares(self, bay: str, findings: Findings) -> Iterator[Row]:
        """In percent of the bay's facings, and of their width."""
        widths: dict[str, list[float]] = defaultdict(list)
        for product, finding in findings.products.items():
            group = self.groups.get(product, [""])[0] or f"no {self.share_by}"
            widths[group] += [column.frame[2] - column.frame[0] for _, column in finding.seen]
        groups = sorted(((group, own) for group, own in widths.items() if own), key=lambda item: -len(item[1]))
        groups.append(("unidentified", [column.frame[2] - column.frame[0] for column in findings.unidentified]))
        facings, width = sum(len(own) for _, own in groups), sum(sum(own) for _, own in groups)
        for group, own in groups if facings else ():
            shares = round(100 * len(own) / facings, 1), round(float(100 * np.sum(own) / width), 1)
            yield dict(bay=bay, group=group, facings=len(own), facings_share=shares[0], width_share=shares[1])


def copy_of(photo: Photo, others: Mapping[bytes, str]) -> str | None:
    """The name of the one that it is, though it may have been resized or saved anew."""
    own = as_rows([photo.phash])
    if not resemble(own, as_rows(others))[0]:
        return None
    return next(name for phash, name in others.items() if resemble(own, as_rows([phash]))[0])


def is_another_bay(view: View, planned: Iterable[str]) -> bool:
    """Whether few of its packs are planned here, and it shows few of the products that are."""
    wanted = set(planned)
    named = [product for product, _ in (label_of(pack.prediction) for pack in view.packs) if product in wanted]
    return bool(wanted) and len(named) <= FEW_PACKS * len(view.packs) and len(set(named)) < FEW_PRODUCTS * len(wanted)

"""A run's folder: what a stage reads and leaves there, and when another run's files stop it."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cat2real.data.images.copies import as_rows
from cat2real.data.pictures import Picture, box_cells
from cat2real.data.tables.columns import BOX
from cat2real.data.writing import whole_file, write_table
from cat2real.errors import UserError
from cat2real.feedback import is_leader, note
from cat2real.model.checkpoints import read_record, save_checkpoint
from cat2real.model.encoder import Encoder, fingerprint
from cat2real.model.files import Record, ResumeFile, plain_values
from cat2real.model.processes import gather
from cat2real.sources import PIXELS_TO_VECTORS, Definitions, edited, package_fingerprint, reached_from
from cat2real.training.selection import Selection, describe
from cat2real.training.settings import as_flags

MATRICES_VERSION = 1
Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # the fields of common.py's Similarities


class Output(NamedTuple):
    """As the stage's flags have it."""

    folder: Path
    stage: int
    overwrite: bool
    save_every: float

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"enc{self.stage}.pt"

    @property
    def resume_file(self) -> Path:
        return self.folder / f"resume{self.stage}.pt"

    def attempts(self) -> dict[Path, Record]:
        """The plain values of the stage's result and of its unfinished state, whichever run they are from."""
        return {path: record for path in (self.checkpoint, self.resume_file) if (record := plain_values(path))}

    def check_settings(self, settings: Record, code: str) -> None:
        """What can be told before the pseudo-labels and the mining, which take long and may choose another head."""
        settled = {name: value for name, value in settings.items() if name != "head"}
        for path, other in self.attempts().items():
            if "settings" in other and (changes := differences(other, settled, code)):
                self.refuse(f"{path} is from a different run, with {changes}")

    def refuse(self, reason: str) -> None:
        """Another run's file stops us, unless it is to be replaced."""
        if not self.overwrite:
            raise UserError(f"{reason}. Choose another --out, or pass --overwrite")


def differences(other: Record, settings: Record, code: str) -> str:
    old = other.get("settings", {})
    changed = [name for name, value in settings.items() if old.get(name, value) != value]
    flags = [as_flags(old, [name]) for name in changed]
    return ", ".join(flags + (["other code for the method"] if other.get("code") != code else []))


class Start(NamedTuple):
    """What a stage starts from."""

    encoder: Encoder  # the one that it goes on to train
    parent: Record  # what its checkpoint says; empty for a pretrained backbone
    folder: Path | None  # of that checkpoint
    method: Definitions  # common.py


class RunFolder:
    """`record` is what the checkpoint will say about this run. `settings` and `code` tell it from others."""

    def __init__(self, output: Output, start: Start, selection: Selection, record: Record) -> None:
        self.output, self.start, self.selection = output, start, selection
        self.record: Record = record | {"run": self.identify(record)}
        self.resume_file = ResumeFile(output.resume_file, self.record, output.save_every)
        self.is_finished = not output.overwrite and self.own(output.checkpoint, read_record) is not None
        self.state = self.own(output.resume_file, lambda _: self.resume_file.read())
        self.dropped: list[tuple[Picture, float]] = []  # by the filter, the worst first

    def identify(self, record: Record) -> str:
        """A run is its settings, its code, its starting model, and its data's content."""
        (catalog, crops, _, val, gallery, unlisted), encoder = self.selection, self.start.encoder
        model = [encoder.fingerprint(), encoder.backbone.architecture(), sorted(encoder.trainable())]
        data = [describe(catalog.images, crops, gallery.images, val, unlisted), catalog.categories]
        return fingerprint([], [self.output.stage, record["settings"], record["code"], model, data])

    def own(self, path: Path, read: Callable[[Path], Record]) -> Record | None:
        """What this same run left at `path`."""
        if not path.exists():
            return None
        try:
            if (content := read(path)).get("run") == self.record["run"]:
                return content
            changes = differences(content, self.record["settings"], self.record["code"])
            reason = f"{path} is from a different run, with {changes or 'other data or starting weights'}"
        except UserError as error:
            reason = str(error)
        self.output.refuse(reason)
        return None

    def write_dropped(self, best: np.ndarray | None = None, kept: np.ndarray | None = None) -> None:
        """List the crops that are not trained on."""
        crops = self.selection.crops
        if best is not None and kept is not None:
            self.dropped = [(crops[i], round(float(best[i]), 4)) for i in best.argsort() if not kept[i]]
            note(f"the filter drops {len(self.dropped)} of {len(crops)} crops")
        if is_leader():
            header = ["image", *BOX, "product_id", "score", "reason"]
            with write_table(self.output.folder / f"dropped{self.output.stage}.csv", header) as write:
                for crop, score in [*self.dropped, *((crop, "") for crop in self.selection.skipped)]:
                    write([crop.path, *box_cells(crop.box), crop.product, score, crop.problem or "filter"])

    def write_checkpoint(self, encoder: Encoder, log: Sequence[Record]) -> None:
        """With all that this and the earlier stages have trained on, so that leakage can be found later."""
        (catalog, crops, *_), parent = self.selection, self.start.parent
        digests = [picture.digest for picture in crops + catalog.images] + (parent["photos"].tolist() if parent else [])
        phashes = [row.tobytes() for row in parent["sketches"].numpy()] if parent else []
        history = dict(
            products=sorted({*catalog.ids, *parent.get("products", [])}),
            photos=torch.tensor(sorted(set(digests))),
            sketches=torch.tensor(as_rows(phashes + [crop.phash for crop in crops])),
            log=[*parent.get("log", []), *log],
            dropped=[(crop.path, crop.box, crop.product, score) for crop, score in self.dropped[:100]],
        )
        save_checkpoint(self.output.checkpoint, encoder, self.record | history)
        self.output.resume_file.unlink(missing_ok=True)

    # ---- PS and IS ----

    def read_similarities(self, if_stale: Callable[[], Arrays]) -> Arrays:
        """Those of the checkpoint that the stage starts from."""
        stage, out = self.start.parent["stage"], self.output.folder
        found = self.read_matrices(self.start.folder or out, stage) or self.read_matrices(out, stage)
        if all(gather(bool(found))) and found:
            return found
        names = f"ps{stage}.npz and is{stage}.npz"
        note(f"{names} are missing or stale for this checkpoint, data or code: recomputing them")
        return self.write_matrices(stage, if_stale())

    def write_similarities(self, measure: Callable[[], Arrays]) -> None:
        """Those of the weights that the stage has ended with."""
        if not all(gather(bool(self.read_matrices(self.output.folder, self.output.stage)))):
            self.write_matrices(self.output.stage, measure())

    def read_matrices(self, folder: Path, stage: int) -> Arrays | None:
        """None if they are missing, damaged or stale."""
        code, settings = self.matrices_code(), self.record["settings"]
        # A file that names no code was made by the unedited method, under its checkpoint's settings.
        earlier: Record = self.start.parent["settings"] if self.start.parent else settings
        is_as_released = not edited(self.similarities_source()) and (settings["neighbors"] == earlier["neighbors"])
        with suppress(Exception), np.load(folder / f"ps{stage}.npz") as ps, np.load(folder / f"is{stage}.npz") as own:
            expected = [MATRICES_VERSION, self.matrices_fingerprint(ps["neighbors"].shape[1]), code]
            older = code if is_as_released else []
            if all([f["version"], f["fingerprint"], list(f.get("code", older))] == expected for f in (ps, own)):
                return ps["neighbors"], ps["scores"], own["scores"]
        return None

    def write_matrices(self, stage: int, arrays: Arrays) -> Arrays:
        (neighbors, neighbor_scores, scores), (catalog, crops, *_) = arrays, self.selection
        table_rows = np.array([image.row for image in catalog.images], np.int32)
        views = catalog.primary[catalog.labels(crops), None] + np.arange(scores.shape[1])
        catalog_rows = np.where(np.isinf(scores), np.int32(-1), table_rows.take(views, mode="clip"))
        query_rows = np.array([crop.row for crop in crops], np.int32)
        marks: dict[str, Any] = dict(
            version=MATRICES_VERSION,
            fingerprint=self.matrices_fingerprint(neighbors.shape[1]),
            code=self.matrices_code(),
        )
        files: dict[str, dict[str, Any]] = {
            "ps": dict(product_ids=catalog.ids, neighbors=neighbors, scores=neighbor_scores),
            "is": dict(query_rows=query_rows, catalog_rows=catalog_rows, scores=scores),
        }
        for name, content in files.items() if is_leader() else ():
            with whole_file(self.output.folder / f"{name}{stage}.npz") as path:
                np.savez(path, **marks, **content)
        return arrays

    def matrices_fingerprint(self, neighbors: int) -> str:
        """Of the weights as they are now, the data and N."""
        data = describe(self.selection.catalog.images, self.selection.crops)
        return fingerprint([], [self.start.encoder.fingerprint(), data, neighbors])

    def matrices_code(self) -> list[str]:
        """Of common.py's code for them with the settings that it reads, and of the package's way to a vector."""
        source = "".join(self.similarities_source().values())
        settings = [self.record["settings"].get(name) for name in re.findall(r"\brecipe\.(\w+)", source)]
        return [fingerprint([], [source, settings]), package_fingerprint(PIXELS_TO_VECTORS)]

    def similarities_source(self) -> Definitions:
        return reached_from(["Dataset", "similarities"], self.start.method)

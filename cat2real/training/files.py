"""The files of one stage: the matrices that it reads, and the checkpoint, matrices and list that it leaves."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cat2real.data.columns import BOX
from cat2real.data.copies import as_rows
from cat2real.data.pictures import Picture, box_cells
from cat2real.data.writing import write_table
from cat2real.feedback import is_leader, note
from cat2real.model.checkpoints import save_checkpoint
from cat2real.model.files import Record
from cat2real.model.processes import gather
from cat2real.training.output import Output
from cat2real.training.selection import Selection
from cat2real.training.similarities import Arrays, Tie, read_matrices, write_matrices
from cat2real.training.trainer import Outcome

Dropped = Sequence[tuple[Picture, float]]


class StageFiles(NamedTuple):
    output: Output
    source: Path | None  # the folder of the checkpoint that the stage starts from
    selection: Selection
    record: Record  # what the checkpoint will say about this run
    parent: Record  # and what the one that it starts from says
    tie: Callable[[], Tie]  # for the weights as they are at that moment

    def read_similarities(self, if_stale: Callable[[], Arrays]) -> Arrays:
        """Those of the checkpoint that the stage starts from."""
        stage, tie, out = self.parent["stage"], self.tie(), self.output.folder
        found = read_matrices(self.source or out, stage, tie) or read_matrices(out, stage, tie)
        if all(gather(bool(found))) and found:
            return found
        note(
            f"ps{stage}.npz and is{stage}.npz are missing or stale for this checkpoint, data or code: recomputing them"
        )
        return self.measure(stage, tie, if_stale)

    def write_similarities(self, measure: Callable[[], Arrays]) -> None:
        """Those of the weights that the stage has ended with."""
        stage, tie = self.output.stage, self.tie()
        if not all(gather(bool(read_matrices(self.output.folder, stage, tie)))):
            self.measure(stage, tie, measure)

    def measure(self, stage: int, tie: Tie, measure: Callable[[], Arrays]) -> Arrays:
        arrays = measure()
        if is_leader():
            write_matrices(self.output.folder, stage, tie, arrays, self.selection)
        return arrays

    def write_dropped(self, best: np.ndarray | None = None, kept: np.ndarray | None = None) -> Dropped:
        """List the crops that are not trained on. Return those that the filter dropped, the worst first."""
        crops, dropped = self.selection.crops, []
        if best is not None and kept is not None:
            dropped = [(crops[i], round(float(best[i]), 4)) for i in best.argsort() if not kept[i]]
            note(f"the filter drops {len(dropped)} of {len(crops)} crops")
        if is_leader():
            header = ["image", *BOX, "product_id", "score", "reason"]
            with write_table(self.output.folder / f"dropped{self.output.stage}.csv", header) as write:
                for crop, score in [*dropped, *((crop, "") for crop in self.selection.skipped)]:
                    write([crop.path, *box_cells(crop.box), crop.product, score, crop.problem or "filter"])
        return dropped

    def write_checkpoint(self, outcome: Outcome, dropped: Dropped = ()) -> None:
        """With all that this and the earlier stages have trained on, so that leakage can be found later."""
        if not (outcome.is_new and is_leader()):
            return
        (catalog, crops, *_), parent = self.selection, self.parent
        digests = {picture.digest for picture in crops + catalog.images}.union(
            parent["photos"].tolist() if parent else []
        )
        sketches = [row.tobytes() for row in parent.get("sketches", torch.empty(0)).numpy()]
        history = dict(
            products=sorted({*catalog.ids, *parent.get("products", [])}),
            photos=torch.tensor(sorted(digests)),
            sketches=torch.tensor(as_rows(sketches + [crop.sketch for crop in crops])),
            log=parent.get("log", []) + outcome.log,
            dropped=[(crop.path, crop.box, crop.product, score) for crop, score in dropped[:100]],
        )
        save_checkpoint(self.output.checkpoint, outcome.encoder, self.record | history)
        self.output.resume_file.unlink(missing_ok=True)

"""What a run leaves: its checkpoint, and the list of crops that it did not train on."""

from dataclasses import asdict
from typing import Any

import torch

from checkpoints import save_checkpoint
from images import Picture
from runs import Run
from sheets import BOX, write_table


def write_dropped(run: Run) -> None:
    with write_table(run.out / f"dropped{run.stage}.csv", ["image", *BOX, "product_id", "score", "reason"]) as write:
        for crop, score in [*filtered(run), *((crop, "") for crop in run.skipped)]:
            write([crop.path, *(crop.box or [""] * 4), crop.product, score, crop.problem or "filter"])


def filtered(run: Run) -> list[tuple[Picture, float]]:
    """The crops that the filter dropped, worst first."""
    return [(run.crops[i], round(float(run.best_scores[i]), 4)) for i in run.best_scores.argsort() if not run.kept[i]]


def save_result(run: Run, log: list[dict[str, Any]]) -> None:
    photos = {picture.digest for picture in run.crops + run.catalog.images}
    photos.update(run.parent["photos"].tolist() if run.parent else [])
    record = dict(
        run=run.identity,
        stage=run.stage,
        settings=asdict(run.settings),
        data=str(run.root),
        columns=run.columns,
        excluded=sorted(run.excluded),
        products=sorted({*run.catalog.ids, *run.parent.get("products", [])}),
        photos=torch.tensor(sorted(photos)),
        log=run.parent.get("log", []) + log,
        dropped=[(crop.path, crop.box, crop.product, score) for crop, score in filtered(run)[:100]],
    )
    save_checkpoint(run.result, run.encoder, record)

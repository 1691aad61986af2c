"""recognize.py index, calibrate and export."""

from pathlib import Path

import torch

from cat2real.commands.flags import Flags, check_out_folder, reading_of
from cat2real.data.overwriting import EXPORT, check_outputs
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.arithmetic import remembered
from cat2real.model.checkpoints import load_model
from cat2real.model.processes import led_group
from cat2real.recognition import calibration
from cat2real.recognition.checks import Allowed
from cat2real.recognition.export import export as write_export
from cat2real.recognition.gallery import Gallery
from cat2real.recognition.index_file import Metadata, metadata_of, read_index, standing
from cat2real.recognition.index_model import describe_model, model_path
from cat2real.recognition.recognizer import Recognizer
from cat2real.recognition.rule import PRECISION, is_outgrown
from cat2real.recognition.sync import CatalogExport, sync


def open_recognizer(flags: Flags) -> Recognizer:
    """Not every command has every flag."""
    given = vars(flags)
    return Recognizer(
        flags.index,
        given.get("model"),
        given.get("cache_gb", 0),
        flags.workers,
        detector=given.get("detector"),
        device=flags.device,
        arithmetic=flags.arithmetic,
    )


def index(flags: Flags) -> None:
    metadata = metadata_of(flags.index)
    name, size, last = flags.ckpt or flags.backbone, flags.size, metadata.get("model")
    if last and not name:
        name, size = model_path(last, flags.index), size or last["preprocessing"]["size"]
    kept = None if flags.rebuild else last
    model = load_model(name, size, flags.device, kept["preprocessing"]["trim"] if kept else "plain")
    arithmetic = flags.arithmetic or (metadata["arithmetic"] if kept else model.arithmetic)
    export = CatalogExport(
        flags.data or Path(metadata["data"]),
        reading_of(flags).over(metadata).over(model.record),
        metadata.get("photos", 0) if flags.photos is None else flags.photos,
    )
    allowed = Allowed(flags.allow_removal, flags.allow_changes)
    about = dict(
        model=describe_model(name, model.encoder, flags.index),
        corrected=bool(model.encoder.finish.stored_as),
        frozen=not model.record,
        arithmetic=remembered(arithmetic),
    )
    with led_group(
        model.encoder.device, embed=model.embedder(flags.cache_gb, flags.workers, arithmetic).embed
    ) as group:
        counts, entries = sync(flags.index, group, model.encoder, about, export, flags.rebuild, allowed)
    print("\n".join(f"{name}: {count}" for name, count in counts.items()))
    del model, group  # the calibration opens the index as `predict` will
    last, labels = metadata.get("calibration") or metadata.get("target") or {}, calibration.labels_of(entries)
    if labels:
        name_conflicts(flags.index)
    current = metadata_of(flags.index).get("calibration")
    if current and current["labels"] != labels and Path(current["data"] or "").exists():
        calibration.forget(flags.index, current)
    elif current and current["lowest"] is not None and not is_outgrown(current, standing(entries, about)):
        return
    try:
        calibrate_anew(flags, export, standing(entries, about)["products"], last)
    except UserError as error:
        note(f"not calibrated, so no answer will be ok: {error}")


def name_conflicts(index: Path) -> None:
    metadata, entries, vectors = read_index(index)
    for pair in Gallery(entries, vectors, metadata, torch.device("cpu")).conflicts()[:20]:
        said = " and ".join(f"{entry.product or entry.name} in {entry.path} {entry.box}".strip() for entry in pair)
        note(f"two copies of one crop have different labels: {said}. The page's Labels screen shows them")


def calibrate_anew(flags: Flags, export: CatalogExport, products: list[str], last: Metadata) -> None:
    """With the target of the `last` calibration, and with its data folder if that has more crops than the export."""
    data, crops = export.data, calibration.labelled_crops(export.data, products, export.reading)
    if last.get("data") and Path(last["data"]).exists() and Path(last["data"]) != data.resolve():
        elsewhere = calibration.labelled_crops(Path(last["data"]), products, export.reading)
        data, crops = (Path(last["data"]), elsewhere) if len(elsewhere) > len(crops) else (data, crops)
    if not crops:
        raise UserError(f"{data} has no labelled validation crops")
    recognizer = open_recognizer(flags)
    target = last.get("precision", PRECISION), last.get("asked_share")
    note("calibrated " + describe(calibration.calibrate(recognizer, crops, data, *target), target[0]))


def calibrate(flags: Flags) -> None:
    recognizer = open_recognizer(flags)
    data, target = flags.data or Path(recognizer.metadata["data"]), (flags.precision, flags.missing_share)
    crops = calibration.labelled_crops(
        data, list(recognizer.gallery.names), reading_of(flags).over(recognizer.metadata)
    )
    print(describe(calibration.calibrate(recognizer, crops, data, *target), target[0]))


def describe(result: calibration.Calibrated, precision: float) -> str:
    return (
        f"on {result.crops} validation crops, if {result.share:.0%} show a product that the catalog lacks:\n"
        f"precision {result.precision:.1%} (target {precision:.1%})\n"
        f"coverage {result.coverage:.1%} of the crops of indexed products"
    )


def export(flags: Flags) -> None:
    check_out_folder(flags.out)
    check_outputs([(flags.out / name, kind) for name, kind in EXPORT.items()], [flags.index])
    if (flags.out / "vectors.npy").exists() and not (flags.out / "images.csv").exists():
        raise UserError(f"{flags.out / 'vectors.npy'} is not from an earlier export: choose another --out")
    recognizer = Recognizer(flags.index, flags.model, device="cpu", arithmetic="fp32")
    write_export(recognizer, flags.out)
    print(f"{flags.out}: {', '.join(EXPORT)}, with {len(recognizer.gallery.entries)} rows")

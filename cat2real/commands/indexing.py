"""recognize.py index, calibrate and export."""

from pathlib import Path

from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.opening import open_recognizer
from cat2real.data.overwriting import EXPORT, check_outputs
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.arithmetic import remembered
from cat2real.model.checkpoints import load_model
from cat2real.model.crew import crew_of
from cat2real.recognition import calibration
from cat2real.recognition.export import export as write_export
from cat2real.recognition.index_file import Facts, arithmetic_of, data_of, facts_of, standing
from cat2real.recognition.index_model import describe_model, place_of
from cat2real.recognition.recognizer import Recognizer
from cat2real.recognition.rule import MISSING_SHARE, PRECISION, is_outgrown
from cat2real.recognition.sync import Export, sync


def index(flags: Flags) -> None:
    facts = facts_of(flags.index)
    name, size, last = flags.ckpt or flags.backbone, flags.size, facts.get("model")
    if last and not name:
        name, size = place_of(last, flags.index), size or last["preprocessing"]["size"]
    kept = None if flags.rebuild else last
    model = load_model(name, size, flags.device, kept["preprocessing"]["trim"] if kept else "plain")
    arithmetic = flags.arithmetic or (arithmetic_of(facts) if kept else model.arithmetic)
    export = Export(
        flags.data or data_of(facts),
        reading_of(flags).over(facts).over(model.record),
        facts.get("photos", 0) if flags.photos is None else flags.photos,
    )
    about = dict(
        model=describe_model(name, model.encoder, flags.index),
        corrected=bool(model.encoder.finish.stored_as),
        arithmetic=remembered(arithmetic),
    )
    with crew_of(model.encoder.device, embed=model.embedder(flags.cache_gb, flags.workers, arithmetic).embed) as crew:
        counts, entries = sync(flags.index, crew, about, export, flags.rebuild, flags.allow_removal)
    print("\n".join(f"{name}: {count}" for name, count in counts.items()))
    del model, crew  # the calibration opens the index as `predict` will
    try:
        calibrate_if_due(flags, export, standing(entries, about), facts.get("calibration") or {})
    except UserError as error:
        note(f"not calibrated, so no answer will be ok: {error}")


def calibrate_if_due(flags: Flags, export: Export, now: Facts, last: Facts) -> None:
    """With the target of the `last` calibration, and with its data folder if that has more crops than the export."""
    products = now["products"]
    if (current := facts_of(flags.index).get("calibration")) and not is_outgrown(current, now):
        return
    data, crops = export.data, calibration.labelled_crops(export.data, products, export.reading)
    if "data" in last and Path(last["data"]).exists() and Path(last["data"]) != data.resolve():
        elsewhere = calibration.labelled_crops(Path(last["data"]), products, export.reading)
        data, crops = (Path(last["data"]), elsewhere) if len(elsewhere) > len(crops) else (data, crops)
    if not crops:
        raise UserError(f"{data} has no labelled validation crops")
    recognizer = open_recognizer(flags)
    target = last.get("precision", PRECISION), last.get("missing_share", MISSING_SHARE)
    note("calibrated " + describe(calibration.calibrate(recognizer, crops, data, *target), *target))


def calibrate(flags: Flags) -> None:
    recognizer = open_recognizer(flags)
    data, target = flags.data or data_of(recognizer.facts), (flags.precision, flags.missing_share)
    crops = calibration.labelled_crops(data, list(recognizer.gallery.names), reading_of(flags).over(recognizer.facts))
    print(describe(calibration.calibrate(recognizer, crops, data, *target), *target))


def describe(result: calibration.Calibrated, precision: float, missing_share: float) -> str:
    return (
        f"on {result.crops} validation crops, if {missing_share:.0%} show a product that the catalog lacks:\n"
        f"precision {result.precision:.1%} (target {precision:.1%})\n"
        f"coverage {result.coverage:.1%} of the crops of indexed products"
    )


def export(flags: Flags) -> None:
    if flags.out.is_file():
        raise UserError(f"{flags.out} is a file, and --out names a folder")
    check_outputs([(flags.out / name, kind) for name, kind in EXPORT.items()], [flags.index])
    if (flags.out / "vectors.npy").exists() and not (flags.out / "images.csv").exists():
        raise UserError(f"{flags.out / 'vectors.npy'} is not from an earlier export: choose another --out")
    recognizer = Recognizer(flags.index, flags.model, device="cpu", arithmetic="fp32")
    write_export(recognizer, flags.out)
    print(f"{flags.out}: {', '.join(EXPORT)}, with {len(recognizer.gallery.entries)} rows")

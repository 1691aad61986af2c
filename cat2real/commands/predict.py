"""recognize.py predict."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.inputs import named_boxes, named_files
from cat2real.commands.prediction_columns import Columns
from cat2real.commands.results import Write, open_results
from cat2real.data.boxes import Named
from cat2real.data.ids import read_ids
from cat2real.data.overwriting import COUNTS, PREDICTIONS, REPORT, check_outputs
from cat2real.data.pictures import BadImage
from cat2real.data.writing import is_stream
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.recognition.decisions import Prediction, count_facings, label_of
from cat2real.recognition.index_file import facts_of
from cat2real.recognition.journal import Embed, resumable
from cat2real.recognition.recognizer import Recognizer
from cat2real.reports.predictions import PredictionReport
from cat2real.reports.shelf_picture import Answer, picture_files, save_shelf_picture
from cat2real.streams import batches

COUNT_COLUMNS = ("image", "product_id", "name", "facings")
BATCH = 128  # what a kill can cost


def predict(flags: Flags) -> None:
    check_flags(flags)
    reading = reading_of(flags).over(facts_of(flags.index) | {"box_units": None})  # these are not the data's boxes
    inputs = named_boxes(flags.boxes, flags.paths, reading) if flags.boxes else named_files(flags.paths)
    recognizer = Recognizer(
        flags.index, flags.model, flags.cache_gb, flags.workers, detector=flags.detector, device=flags.device
    )
    names = recognizer.gallery.names
    scope = frozenset(read_ids(flags.only, names, reading)) if flags.only else None
    columns, report = Columns(flags, list(inputs[0].extras), reading, recognizer.facts), PredictionReport(names, scope)
    if recognizer.warning:
        note(recognizer.warning)

    with ExitStack() as stack:
        write = stack.enter_context(open_results(flags.out, columns.header, "predictions"))
        counts = stack.enter_context(open_results(flags.counts, COUNT_COLUMNS, "counts")) if flags.counts else None
        embed: Embed = recognizer.embedder.embed
        if out := next((path for path in (flags.out, flags.counts) if path and not is_stream(path)), None):
            embed = stack.enter_context(resumable(embed, recognizer.facts["model"], out))
        shelves = Shelves(names, scope, counts, flags.pictures, inputs)
        work = with_found_boxes(inputs, recognizer, flags.confidence) if flags.detector else in_batches(inputs)
        for photo, batch in work:
            predictions = recognizer.answer(embed([item.picture for item in batch]), flags.top, scope)
            for item, prediction in zip(batch, predictions, strict=True):
                write(columns.row(item, prediction), item.picture.path)
                report.add(item.picture, prediction)
                shelves.add(item, prediction)
            if photo:
                shelves.finish(photo)
        if flags.boxes:  # a photo's rows can be anywhere in the table
            for photo in {item.name: item for item in inputs}.values():
                shelves.finish(photo)
        if report.counts.keys() == {"error"} and report.counts["error"] == len(inputs):
            picture, prediction = report.doubtful()[0]
            raise UserError(f"none of the {len(inputs)} inputs can be read. {picture.path}: {prediction.note}")
    note(", ".join(f"{count} {status}" for status, count in report.counts.items()) or "no products were found")
    if flags.report:
        report.write(flags.report, recognizer.warning)
        note(f"report: {flags.report}")


class Shelves:
    """Collects each photo's answers, for --counts and --pictures."""

    def __init__(
        self,
        names: dict[str, str],
        scope: frozenset[str] | None,
        counts: Write | None,
        folder: Path | None,
        inputs: list[Named],
    ) -> None:
        self.names, self.scope, self.counts = names, scope, counts
        self.files = picture_files(folder, [item.picture.path for item in inputs]) if folder else {}
        self.answers: dict[str, list[Answer]] = defaultdict(list)

    def add(self, item: Named, prediction: Prediction) -> None:
        if self.counts or self.files:
            self.answers[item.name].append((item.picture, prediction._replace(matches=prediction.matches[:1])))

    def finish(self, photo: Named) -> None:
        answers = self.answers.pop(photo.name, [])
        is_read = not answers or any(prediction.matches for _, prediction in answers)
        if self.counts:  # a photo that cannot be read says nothing about what is missing from its shelves
            for count in count_facings((label_of(p) for _, p in answers), self.names, self.scope if is_read else None):
                self.counts({"image": photo.name, **count._asdict()}, photo.picture.path)
        if self.files and is_read:
            save_shelf_picture(self.files[photo.picture.path], photo.picture.path, answers)


def check_flags(flags: Flags) -> None:
    if not (flags.paths or flags.boxes):
        raise UserError("give image files, folders, or --boxes")
    if (flags.counts or flags.pictures) and not (flags.detector or flags.boxes):
        raise UserError("--counts and --pictures are for shelf photos: give --detector or --boxes")
    if flags.counts and flags.counts.suffix.casefold() == ".json":
        raise UserError("--counts writes .csv or .jsonl")
    outputs = [(flags.out, PREDICTIONS), (flags.counts, COUNTS), (flags.report, REPORT)]
    check_outputs(outputs, [flags.index, flags.boxes, flags.only, flags.detector, *flags.paths])


def in_batches(inputs: list[Named]) -> Iterator[tuple[Named | None, list[Named]]]:
    """Like `with_found_boxes`, but no batch is known to complete a photo."""
    return ((None, batch) for batch in batches(progress(inputs, "predicting", "image"), BATCH))


def with_found_boxes(
    photos: list[Named], recognizer: Recognizer, confidence: float | None
) -> Iterator[tuple[Named | None, list[Named]]]:
    """Each photo, and its boxes; or else the photo again, with its problem."""
    for photo in progress(photos, "predicting", "photo"):
        try:
            found = recognizer.locate(photo.picture, confidence=confidence)
        except BadImage as error:
            yield photo, [photo._replace(picture=photo.picture._replace(problem=str(error)))]
            continue
        boxes = [Named(photo.picture._replace(box=item.box), photo.name, item._asdict(), {}) for item in found]
        yield photo, boxes

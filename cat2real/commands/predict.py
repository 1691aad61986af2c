"""recognize.py predict."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import cast

from cat2real.commands.flags import Flags, named_boxes, named_files
from cat2real.commands.indexing import open_recognizer
from cat2real.commands.recognize import reading_of_inputs
from cat2real.commands.results import Columns, Write, open_results
from cat2real.data.annotations.boxes import Named
from cat2real.data.pictures import Picture
from cat2real.data.tables.ids import read_ids
from cat2real.data.tables.reading import Reading
from cat2real.data.writing import is_stream
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.model.context import place_of
from cat2real.model.embedding import joined
from cat2real.model.processes import ProcessGroup, led_group
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.journal import Embed, resumable
from cat2real.recognition.recognizer import Recognizer
from cat2real.reports.predictions import PredictionReport
from cat2real.reports.shelf_picture import Answer, picture_files, save_shelf_picture
from cat2real.shelves.locating import Crop, locate_given
from cat2real.streams import batches, in_threads

COUNT_COLUMNS = ("image", "product_id", "name", "facings", "sure")
BATCH = 128  # what a kill can cost
Answered = list[tuple[Named, Prediction]]
Answering = Callable[[list[Named]], Answered]


def predict(flags: Flags) -> None:
    reading = reading_of_inputs(flags)
    inputs = named_boxes(flags.boxes, flags.paths, reading) if flags.boxes else named_files(flags.paths)
    recognizer = open_recognizer(flags)
    inputs = with_places(inputs) if flags.boxes else inputs
    find = partial(find_boxes, recognizer, flags.confidence)
    with led_group(recognizer.device, embed=recognizer.embedder.embed, find=find) as group:
        answer_all(flags, inputs, reading, recognizer, group)


def answer_all(
    flags: Flags, inputs: list[Named], reading: Reading, recognizer: Recognizer, group: ProcessGroup
) -> None:
    names = recognizer.gallery.names
    scope = frozenset(read_ids(flags.only, names, reading)) if flags.only else None
    columns, report = (
        Columns(flags, list(inputs[0].extras), reading, recognizer.metadata),
        PredictionReport(names, scope),
    )
    if recognizer.warning:
        note(recognizer.warning)

    with ExitStack() as stack:
        write = stack.enter_context(open_results(flags.out, columns.header, "predictions"))
        counts = stack.enter_context(open_results(flags.counts, COUNT_COLUMNS, "counts")) if flags.counts else None
        embed: Embed = group.embed
        if out := next((path for path in (flags.out, flags.counts) if path and not is_stream(path)), None):
            embed = stack.enter_context(resumable(embed, recognizer.metadata["model"], out))
        shelves = Shelves(recognizer, scope, counts, flags.pictures, inputs)

        def answer(batch: list[Named]) -> Answered:
            pictures = [item.picture for item in batch]
            parts = [embed(part) for part in batches(pictures, BATCH * group.size)]
            predictions = recognizer.answer(joined(parts), flags.top, scope, list(map(place_of, pictures)))
            return list(zip(batch, predictions, strict=True))

        work = (
            with_found_boxes(inputs, group, answer) if flags.detector else as_given(inputs, BATCH * group.size, answer)
        )
        for photo, answered in work:
            for item, prediction in answered:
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
        recognizer: Recognizer,
        scope: frozenset[str] | None,
        counts: Write | None,
        folder: Path | None,
        inputs: list[Named],
    ) -> None:
        self.recognizer, self.scope, self.counts = recognizer, scope, counts
        self.files = picture_files(folder, [item.picture.path for item in inputs]) if folder else {}
        self.answers: dict[str, list[Answer]] = defaultdict(list)

    def add(self, item: Named, prediction: Prediction) -> None:
        if self.counts or self.files:
            self.answers[item.name].append((item.picture, prediction._replace(matches=prediction.matches[:1])))

    def finish(self, photo: Named) -> None:
        answers = self.answers.pop(photo.name, [])
        if self.counts:
            for count in self.recognizer.count([prediction for _, prediction in answers], self.scope):
                self.counts({"image": photo.name, **count._asdict()}, photo.picture.path)
        if self.files and (not answers or any(prediction.matches for _, prediction in answers)):
            save_shelf_picture(self.files[photo.picture.path], photo.picture.path, answers)
        elif self.files:  # yesterday's would pass for today's
            self.files[photo.picture.path].unlink(missing_ok=True)


def as_given(inputs: list[Named], size: int, answer: Answering) -> Iterator[tuple[Named | None, Answered]]:
    """The answers in the inputs' order. A photo's boxes are answered together, wherever in the table they are."""
    photos = by_photo(inputs)
    batch, ready, written = list[int](), dict[int, tuple[Named, Prediction]](), 0
    for count, rows in enumerate(progress(photos, "predicting", "photo"), 1):
        batch += rows
        if len(batch) >= size or count == len(photos):
            ready.update(zip(batch, answer([inputs[row] for row in batch]), strict=True))
            batch, due = [], list(takewhile(ready.__contains__, range(written, len(inputs))))
            written += len(due)
            yield None, [ready.pop(row) for row in due]


def with_found_boxes(
    photos: list[Named], group: ProcessGroup, answer: Answering
) -> Iterator[tuple[Named | None, Answered]]:
    """Each photo, and the answers for its boxes. A lone process finds the next photo's while it names these."""
    parts = in_threads(partial(group.run, "find"), batches(photos, group.size), int(group.size == 1), ahead=1)
    found = (boxes for shares in parts for share in shares for boxes in share)
    yield from zip(progress(photos, "predicting", "photo"), map(answer, found), strict=True)


def find_boxes(recognizer: Recognizer, confidence: float | None, photos: Sequence[Named]) -> list[list[Named]]:
    """For each photo its boxes; or else the photo again, with its problem."""
    return [[placed(photo, crop) for crop in recognizer.cut_up(photo.picture, None, confidence)] for photo in photos]


def with_places(inputs: list[Named]) -> list[Named]:
    """Given boxes, each with its place among the others of its photo."""
    inputs = list(inputs)
    for rows in by_photo(inputs):
        boxes = {row: box for row in rows if (box := inputs[row].picture.box) and not inputs[row].picture.problem}
        for row, place in zip(boxes, locate_given(list(boxes.values()), inputs[rows[0]].picture.turn), strict=True):
            inputs[row] = placed(inputs[row], Crop(inputs[row].picture, place))
    return inputs


def placed(item: Named, crop: Crop) -> Named:
    return item._replace(picture=cast(Picture, crop.source), values=crop.place._asdict() if crop.place else {})


def by_photo(inputs: list[Named]) -> list[list[int]]:
    """The rows of each photo's boxes. An input with no box is alone."""
    photos = defaultdict(list)
    for row, item in enumerate(inputs):
        photos[item.picture.path if item.picture.box else row].append(row)
    return list(photos.values())

"""recognize.py predict."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from cat2real.commands.batching import Answered, as_given, find_boxes, with_found_boxes
from cat2real.commands.flags import Flags
from cat2real.commands.inputs import named_boxes, named_files, reading_of_inputs
from cat2real.commands.opening import open_recognizer
from cat2real.commands.prediction_columns import Columns
from cat2real.commands.results import Write, open_results
from cat2real.data.boxes import Named
from cat2real.data.ids import read_ids
from cat2real.data.reading import Reading
from cat2real.data.writing import is_stream
from cat2real.errors import UserError
from cat2real.extensions.context import place_of
from cat2real.feedback import note
from cat2real.model.crew import Crew, crew_of
from cat2real.model.embedding import joined
from cat2real.recognition.decisions import Prediction, count_facings, label_of
from cat2real.recognition.journal import Embed, resumable
from cat2real.recognition.recognizer import Recognizer
from cat2real.reports.predictions import PredictionReport
from cat2real.reports.shelf_picture import Answer, picture_files, save_shelf_picture
from cat2real.streams import batches

COUNT_COLUMNS = ("image", "product_id", "name", "facings")
BATCH = 128  # what a kill can cost


def predict(flags: Flags) -> None:
    reading = reading_of_inputs(flags)
    inputs = named_boxes(flags.boxes, flags.paths, reading) if flags.boxes else named_files(flags.paths)
    recognizer = open_recognizer(flags)
    find = partial(find_boxes, recognizer, flags.confidence)
    with crew_of(recognizer.device, embed=recognizer.embedder.embed, find=find) as crew:
        answer_all(flags, inputs, reading, recognizer, crew)


def answer_all(flags: Flags, inputs: list[Named], reading: Reading, recognizer: Recognizer, crew: Crew) -> None:
    names = recognizer.gallery.names
    scope = frozenset(read_ids(flags.only, names, reading)) if flags.only else None
    columns, report = Columns(flags, list(inputs[0].extras), reading, recognizer.facts), PredictionReport(names, scope)
    if recognizer.warning:
        note(recognizer.warning)

    with ExitStack() as stack:
        write = stack.enter_context(open_results(flags.out, columns.header, "predictions"))
        counts = stack.enter_context(open_results(flags.counts, COUNT_COLUMNS, "counts")) if flags.counts else None
        embed: Embed = crew.embed
        if out := next((path for path in (flags.out, flags.counts) if path and not is_stream(path)), None):
            embed = stack.enter_context(resumable(embed, recognizer.facts["model"], out))
        shelves = Shelves(names, scope, counts, flags.pictures, inputs)

        def answer(batch: list[Named]) -> Answered:
            pictures = [item.picture for item in batch]
            parts = [embed(part) for part in batches(pictures, BATCH * crew.size)]
            predictions = recognizer.answer(joined(parts), flags.top, scope, list(map(place_of, pictures)))
            return list(zip(batch, predictions, strict=True))

        work = with_found_boxes(inputs, crew, answer) if flags.detector else as_given(inputs, BATCH * crew.size, answer)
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

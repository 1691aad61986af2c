"""In which batches `predict` answers its inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from cat2real.data.boxes import Named
from cat2real.data.pictures import BadImage
from cat2real.feedback import progress
from cat2real.model.crew import Crew
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.recognizer import Recognizer
from cat2real.streams import batches

Answered = list[tuple[Named, Prediction]]
Answering = Callable[[list[Named]], Answered]


def as_given(inputs: list[Named], size: int, answer: Answering) -> Iterator[tuple[Named | None, Answered]]:
    """The answers in the inputs' order. A photo's boxes are answered together, wherever in the table they are."""
    photos = defaultdict(list)
    for row, item in enumerate(inputs):
        photos[item.picture.path if item.picture.box else row].append(row)
    batch, ready, written = list[int](), dict[int, tuple[Named, Prediction]](), 0
    for count, rows in enumerate(progress(photos.values(), "predicting", "photo"), 1):
        batch += rows
        if len(batch) >= size or count == len(photos):
            ready.update(zip(batch, answer([inputs[row] for row in batch]), strict=True))
            batch, due = [], list(takewhile(ready.__contains__, range(written, len(inputs))))
            written += len(due)
            yield None, [ready.pop(row) for row in due]


def with_found_boxes(photos: list[Named], crew: Crew, answer: Answering) -> Iterator[tuple[Named | None, Answered]]:
    """Each photo, and the answers for its boxes."""
    for some in batches(progress(photos, "predicting", "photo"), crew.size):
        yield from zip(some, (answer(boxes) for part in crew.run("find", some) for boxes in part), strict=True)


def find_boxes(recognizer: Recognizer, confidence: float | None, photos: Sequence[Named]) -> list[list[Named]]:
    """For each photo its boxes; or else the photo again, with its problem."""

    def boxes_of(photo: Named) -> list[Named]:
        try:
            found = recognizer.locate(photo.picture, confidence=confidence)
        except BadImage as error:
            return [photo._replace(picture=photo.picture._replace(problem=str(error)))]
        return [Named(photo.picture._replace(box=item.box), photo.name, item._asdict(), {}) for item in found]

    return list(map(boxes_of, photos))

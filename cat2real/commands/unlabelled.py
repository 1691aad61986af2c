"""The crops that --unlabelled names."""

from cat2real.commands.flags import Flags
from cat2real.commands.inputs import named_files
from cat2real.data.loading import inspect
from cat2real.data.pictures import BadImage, Picture, list_problems
from cat2real.feedback import note, progress
from cat2real.model.files import Record
from cat2real.model.processes import gather, my_share
from cat2real.shelves.detector import load_detector
from cat2real.training.selection import check_losses


def read_unlabelled(flags: Flags, record: Record) -> list[Picture]:
    """Each file; or, with --detector, each product that is found in it. Without the flag, those of the checkpoint."""
    if not flags.unlabelled:
        return readable([Picture(path, box, row=-1) for path, box, _ in record.get("unlabelled", [])])
    paths = dict.fromkeys(item.picture.path for item in named_files([p.resolve() for p in flags.unlabelled]))
    usable = list({file.digest: file for file in readable([Picture(path, row=-1) for path in paths])}.values())
    if not flags.detector:
        return usable
    detector, crops = load_detector(flags.detector, flags.device), []
    for photo in progress(my_share(usable), "detecting", "photo"):
        try:
            crops += [photo._replace(box=found.box) for found in detector.detect(photo)]
        except BadImage as error:
            note(f"{photo.path}: {error}")
    crops = [crop for part in gather(crops) for crop in part]
    note(f"{len(crops)} products are found in {len(usable)} photos")
    return crops


def readable(pictures: list[Picture]) -> list[Picture]:
    list_problems(pictures := inspect(pictures))
    check_losses("unlabelled crops", sum(bool(picture.problem) for picture in pictures), len(pictures))
    return [picture for picture in pictures if not picture.problem]

"""The crops that --unlabelled names."""

from cat2real.commands.flags import Flags
from cat2real.commands.inputs import named_files
from cat2real.data.loading import inspect
from cat2real.data.pictures import BadImage, Picture, list_problems
from cat2real.feedback import note, progress
from cat2real.model.processes import gather, my_share
from cat2real.shelves.detector import load_detector
from cat2real.training.selection import check_losses


def read_unlabelled(flags: Flags) -> list[Picture]:
    """Each file; or, with --detector, each product that is found in it."""
    paths = dict.fromkeys(str(item.picture.path) for item in named_files([p.resolve() for p in flags.unlabelled]))
    files = inspect([Picture(path, row=-1) for path in paths])
    list_problems(files)
    usable = list({file.digest: file for file in files if not file.problem}.values())
    check_losses("unlabelled photos", sum(bool(file.problem) for file in files), len(files))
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

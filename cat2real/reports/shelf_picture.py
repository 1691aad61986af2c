"""A shelf photo with its labelled boxes drawn in, as a JPEG."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import ImageDraw, ImageFont

from cat2real.data.images import shelf_photo
from cat2real.data.overwriting import SHELF_PICTURE, check_outputs
from cat2real.data.pictures import Picture
from cat2real.data.writing import whole_file
from cat2real.recognition.decisions import Prediction

Answer = tuple[Picture, Prediction]
COLOURS = {"ok": "#1d7244", "guess": "#1f6fb2", "unknown": "#b3261e", "ambiguous": "#a86200", "error": "#555555"}
LONGER_SIDE = 2000


def box_label(prediction: Prediction) -> str:
    return prediction.matches[0].name or prediction.matches[0].product_id if prediction.is_named else prediction.status


def picture_files(folder: Path, photos: Sequence[str]) -> dict[str, Path]:
    """Where each photo's picture goes. Folders are kept apart as they are below the photos' common one."""
    whole = {photo: os.path.abspath(photo) for photo in photos}
    common = os.path.commonpath([os.path.dirname(path) for path in whole.values()])
    files = {photo: folder / f"{os.path.relpath(path, common)}.labelled.jpg" for photo, path in whole.items()}
    check_outputs([(file, SHELF_PICTURE) for file in set(files.values())], photos)
    return files


def save_shelf_picture(file: Path, photo: str, answers: Sequence[Answer]) -> None:
    image = shelf_photo(photo).copy()
    scale = min(1, LONGER_SIDE / max(image.size))
    image.thumbnail((LONGER_SIDE, LONGER_SIDE))
    draw = ImageDraw.Draw(image)
    for picture, prediction in answers:
        if picture.box and prediction.matches:
            left, top, right, bottom = (scale * value for value in picture.box)
            colour, size = COLOURS[prediction.status], min(18, max(9, int(right - left) // 6))
            draw.rectangle((left, top, right, bottom), outline=colour, width=3)
            width = max(3, int((right - left) / (0.55 * size)))
            text = "\n".join(textwrap.wrap(box_label(prediction), width, max_lines=3, placeholder=".."))
            font = ImageFont.load_default(size)
            height = draw.multiline_textbbox((0, 0), text, font, spacing=1)[3] + 5
            draw.rectangle((left, bottom - height, right, bottom), colour)
            draw.multiline_text((left + 3, bottom - height + 1), text, "white", font, spacing=1)
    with whole_file(file) as scratch:
        image.save(scratch, "JPEG", quality=88, comment=b"cat2real shelf")

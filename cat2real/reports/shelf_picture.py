"""A shelf photo with its boxes drawn in, as a JPEG. Each run of a product has a number, and a key beside the photo."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from cat2real.data.images import shelf_photo
from cat2real.data.images.decoding import full_size
from cat2real.data.overwriting import SHELF_PICTURE, check_outputs
from cat2real.data.pictures import Box, Picture, turned
from cat2real.data.writing import whole_file
from cat2real.recognition.decisions import Prediction, label_of
from cat2real.shelves.layout import places

Answer = tuple[Picture, Prediction]
COLOURS = {"ok": "#1d7244", "guess": "#1f6fb2", "unknown": "#b3261e", "ambiguous": "#a86200", "error": "#555555"}
SHORTEST, LONGEST = 1400, 2000  # the photo's longer side
TEXT, LINE, KEY_WIDTH = 24, 34, 620  # pixels
FIRST_CJK = "\u2e80"


def box_label(prediction: Prediction) -> str:
    return prediction.matches[0].name or prediction.matches[0].product_id if prediction.is_named else prediction.status


def picture_files(folder: Path, photos: Sequence[str]) -> dict[str, Path]:
    """Where each photo's picture goes. Folders are kept apart as they are below the photos' common one."""
    whole = {photo: os.path.abspath(photo) for photo in photos}
    common = os.path.commonpath([os.path.dirname(path) for path in whole.values()])
    pictures = {photo: folder / f"{os.path.relpath(path, common)}.labelled.jpg" for photo, path in whole.items()}
    check_outputs([(file, SHELF_PICTURE) for file in set(pictures.values())], photos)
    return pictures


def save_shelf_picture(file: Path, path: str, answers: Sequence[Answer]) -> None:
    photo, turn = shelf_photo(path), answers[0][0].turn if answers else 0
    width, height = full_size(photo)
    scale = min(max(width, height, SHORTEST), LONGEST) / max(width, height)
    image = photo.resize((math.ceil(width * scale), math.ceil(height * scale)), reducing_gap=2).rotate(
        turn, expand=True
    )
    boxed = [(turned(p.box, turn, (width, height)), answer) for p, answer in answers if p.box and answer.matches]
    boxed = [((x1 * scale, y1 * scale, x2 * scale, y2 * scale), answer) for (x1, y1, x2, y2), answer in boxed]
    ordered = sorted(zip(places([box for box, _ in boxed]), boxed, strict=True), key=lambda item: item[0])

    draw, numbers, facings = ImageDraw.Draw(image), dict[tuple[str, str], int](), Counter[tuple[str, str]]()
    for box, answer in boxed:
        draw.rectangle(box, outline=COLOURS[answer.status], width=3)
    for (_, key), run in groupby(ordered, lambda item: (item[0].row, key_of(item[1][1]))):
        own = [item for _, item in run]
        facings[key] += len(own)
        if key[0]:
            (left, _, _, bottom), (_, _, right, _) = own[0][0], own[-1][0]
            draw_number(
                draw, numbers.setdefault(key, len(numbers) + 1), (left, 0, right, bottom), own[0][1].status, image
            )
    lines = [(f"{number}", f"{key[1]} × {facings[key]}", "black") for key, number in numbers.items()]
    lines += [("□", f"{key[1]} × {count}", COLOURS[key[1]]) for key, count in facings.items() if not key[0]]
    with whole_file(file) as scratch:
        with_key(image, lines).save(scratch, "JPEG", quality=88, comment=b"cat2real shelf")


def key_of(prediction: Prediction) -> tuple[str, str]:
    return label_of(prediction)[0], box_label(prediction)


def draw_number(draw: ImageDraw.ImageDraw, number: int, run: Box, status: str, image: Image.Image) -> None:
    """On a bar below the run, where the rail is. It is no wider than the run, so it hides no other."""
    left, _, right, bottom = run
    size = int(max(9, min(TEXT, 1.6 * (right - left) / len(str(number)))))
    top = min(bottom, image.height - size - 2)
    draw.rectangle((left + 1, top, max(left + 1, right - 1), top + size + 2), COLOURS[status])
    draw.text(((left + right) / 2, top + size / 2), str(number), "white", font(False, size), "mm")


def with_key(image: Image.Image, lines: list[tuple[str, str, str]]) -> Image.Image:
    """Each line is a sign, a text and a colour. They fill as many columns as they need."""
    wrapped = [(sign * (not i), part, colour) for sign, text, colour in lines for i, part in enumerate(wrap(text))]
    rows = max(1, image.height // LINE - 1)
    page = Image.new("RGB", (image.width + KEY_WIDTH * math.ceil(len(wrapped) / rows), image.height), "white")
    page.paste(image)
    draw = ImageDraw.Draw(page)
    for i, (sign, text, colour) in enumerate(wrapped):
        x, y = float(image.width + i // rows * KEY_WIDTH + 64), (i % rows + 1) * LINE
        draw.text((x - 12, y), sign, colour, font(not sign.isascii(), TEXT), "rs")
        for is_cjk, letters in groupby(text, lambda letter: letter >= FIRST_CJK):
            draw.text((x, y), part := "".join(letters), colour, font(is_cjk, TEXT), "ls")
            x += font(is_cjk, TEXT).getlength(part)
    return page


def wrap(text: str) -> list[str]:
    """Into lines of the key's width, at a space if there is one."""
    lines = [""]
    for letter in " ".join(text[:150].split()):
        lines[-1] += letter
        if sum(font(other >= FIRST_CJK, TEXT).getlength(other) for other in lines[-1]) > KEY_WIDTH - 76:
            first, space, rest = lines[-1].rpartition(" ")
            lines[-1:] = [first, rest] if space else [rest[:-1], letter]
    return lines


@lru_cache(maxsize=64)
def font(is_cjk: bool, size: int) -> ImageFont.FreeTypeFont:
    """Noto Sans has the Latin, Greek and Cyrillic alphabets, and Noto Sans CJK has Chinese, Japanese and Korean."""
    latin, cjk = (
        ("fontpkg_noto_sans", "files/NotoSans[wdth,wght].ttf"),
        ("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"),
    )
    package, name = cjk if is_cjk else latin
    return ImageFont.truetype(str(files(package) / name), size)

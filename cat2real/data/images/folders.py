"""Images in folders: which files count, in what order, and which product they show."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cat2real.data.images.decoding import read_header
from cat2real.data.pictures import BadImage, Picture
from cat2real.errors import UserError

IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|avif|tiff?|gif|bmp|hei[cf]|psd|dng|jxl|jp2|eps|svg)$", re.I)
LITTER = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "cat2real-review")
NOT_PRODUCTS = ("images", "labels", "annotations", "jpegimages")  # the folders of detection data sets


def image_files(path: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """A file itself, or all the images below a folder. A link back to a folder above is not followed."""
    if not path.is_dir():
        yield path
    elif (real := os.path.realpath(path)) not in above:
        for child in listing(path):
            if not leads_back(child):
                yield from image_files(child, above | {real})


def leads_back(path: Path) -> bool:
    return path.is_symlink() and path.is_dir() and path.parent.resolve().is_relative_to(path.resolve())


def listing(folder: Path) -> list[Path]:
    """Folders and images, in natural order (2.jpg before 10.jpg)."""

    def natural(path: Path) -> tuple[list[int | str], str]:
        parts = re.split(r"(\d+)", (path.name if path.is_dir() else path.stem).casefold())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name

    shown = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name.casefold() not in LITTER)
    return sorted((path for path in shown if path.is_dir() or is_image(path)), key=natural)


def is_image(path: Path) -> bool:
    """By its name, so that a damaged one is reported, or else by its content. Notes and sidecars are neither."""
    if IMAGE_NAME.search(path.name):
        return not is_our_picture(path)
    try:
        return path.is_file() and bool(read_header(str(path)))
    except BadImage:
        return False


def is_our_picture(path: Path) -> bool:
    """One that --pictures has written."""
    if not (path.name.endswith(".labelled.jpg") and path.is_file()):
        return False
    with path.open("rb") as file:
        return b"cat2real shelf" in file.read(120)


def read_product_folders(root: Path) -> list[Picture]:
    """root/<product_id>/<images>. An empty folder gives one picture that has a problem."""
    pictures: list[Picture] = []
    for folder in listing(root):
        if not folder.is_dir():
            raise UserError(f"{folder} belongs to no product: move it into {root}/<product_id>/")
        if leads_back(folder):
            continue
        files = [path for path in listing(folder) if not leads_back(path)]
        nested = [path for path in files if path.is_dir() and any(image_files(path))]
        if nested or folder.name.casefold() in NOT_PRODUCTS:
            raise UserError(
                f"{(nested or [folder])[0]} does not fit the layout {root}/<product_id>/<images>: "
                "move the images there, or list them in a table"
            )
        product, files = product_named(folder.name, folder), [path for path in files if not path.is_dir()]
        for path in files or [folder]:
            problem = "" if files else "the folder has no image"
            pictures.append(Picture(str(path), None, product, len(pictures), problem=problem))
    return pictures


def read_flat_folder(root: Path) -> list[Picture]:
    """root/<product_id>.jpg, with further views as <product_id>_2.jpg."""
    files = listing(root)
    if folders := [path for path in files if path.is_dir()]:
        raise UserError(f"{root} has both images and folders, such as {folders[0].name}: keep to one layout")
    stems, pictures = {path.stem for path in files}, []
    for i, path in enumerate(files):
        base, _, number = path.stem.rpartition("_")
        is_numbered = bool(base) and number.isdecimal() and len(number) < 3
        is_view = is_numbered and base in stems
        if is_numbered and not is_view and {f"{base}_1", f"{base}_2"} <= stems:
            raise UserError(
                f"{base}_1 and {base}_2 in {root} could be two products, or two views of {base}: "
                f"call its first view {base}{path.suffix}, or list the images in a table"
            )
        pictures.append(Picture(str(path), None, product_named(base if is_view else path.stem, path), i))
    return pictures


def product_named(name: str, path: Path) -> str:
    if re.search("[\ud800-\udfff]", name):
        raise UserError(f"the name of {path} is not valid UTF-8, so it cannot be a product id: rename it")
    return unicodedata.normalize("NFC", name)


def locate(root: Path | str, name: str) -> str:
    """The file that a table names. Tables have composed accents, and macOS leaves decomposed ones in file names."""
    path = os.path.join(root, name.replace("\\", "/"))
    if path.isascii() or os.path.exists(path):
        return path
    found = ""
    for part in Path(path).parts:
        spellings = (os.path.join(found, unicodedata.normalize(form, part)) for form in ("NFC", "NFD"))
        found = next(filter(os.path.exists, spellings), os.path.join(found, part))
    return found


def find_file(root: Path, stem: str, suffixes: tuple[str, ...]) -> Path | None:
    """root/<stem>.<suffix>, in any case. A suffix of "" stands for a folder."""
    if (root / f"{stem}.csv").is_file():
        return root / f"{stem}.csv"
    names = {f"{stem}{suffix}" for suffix in suffixes}
    found = sorted(
        path for path in root.iterdir() if path.name.casefold() in names and (path.suffix == "") == path.is_dir()
    )
    if len(found) > 1:
        raise UserError(f"{root} has both {found[0].name} and {found[1].name}: keep one")
    return found[0] if found else None

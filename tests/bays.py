"""Drawn bays, with a detector and an encoder that are exact on them, for tests of what follows those two."""

import numpy as np
from kit import call, write_csv
from PIL import Image
from scipy import ndimage
from torch.nn.functional import avg_pool2d, normalize

from cat2real.data.images import whole_photo
from cat2real.shelves.detector import Found, Survey

BACK, RAIL, EMPTY = (40, 30, 90), (250, 250, 250), (10, 10, 30)
PACK, STEP, SHELF = 32, 36, 84  # pixels
NAMES = [
    "Färsk mellanmjölk från gården",
    "Молоко пастеризованное отборное",
    "康师傅红烧牛肉面家庭装",
    "NESCAFÉ <b>Crème</b> brûlée",
]
PRODUCTS = 24


def pack(number):
    """From 100 up, they are not in the catalog."""
    colours = np.random.default_rng([number, 5]).uniform(0, 235, (8, 8, 3))
    return Image.fromarray(colours.repeat(4, 0).repeat(4, 1).astype(np.uint8))


def barcode(number):
    digits = f"0731000000{number:02}"
    return digits + str(-sum(int(d) * (3 if i % 2 else 1) for i, d in enumerate(digits)) % 10)


def make_store(folder, model):
    folder.mkdir(exist_ok=True)
    rows = [["product_id", "image", "name", "brand", "EAN"]]
    for i in range(PRODUCTS):
        pack(i).save(folder / f"{i}.png")
        rows.append([f"p{i}", f"{i}.png", f"{NAMES[i % 4]} {i}", "AB"[i % 2], barcode(i)])
    write_csv(folder / "catalog.csv", rows)
    call("recognize", "index", "--backbone", model, "--size", 32, "--data", folder, "--index", folder / "index")
    return folder / "index"


def draw(shelves):
    """A list for each shelf, from the top, of products' numbers. None is a gap, and a tuple is a stack."""
    photo = Image.new("RGB", (STEP * max(map(len, shelves)) + 20, SHELF * len(shelves) + 8), BACK)
    for row, shelf in enumerate(shelves, 1):
        photo.paste(RAIL, (0, row * SHELF - 4, photo.width, row * SHELF))
        for place, item in enumerate(shelf):
            for level, number in enumerate(item if isinstance(item, tuple) else [item], 1):
                x, y = 12 + place * STEP, row * SHELF - 4 - level * (PACK + 2)
                photo.paste(Image.new("RGB", (PACK, PACK), EMPTY) if number is None else pack(number), (x, y))
    return photo


def by_pixels(_, pixels):
    """In the place of Encoder.unfinished: a random network does not tell the unlisted packs from the others."""
    cells = avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 4).flatten(1)
    return normalize(cells - cells.mean(dim=1, keepdim=True) + 1e-3)


class Exact:
    knows_shelves, confidence = True, 0.5

    def survey(self, source, confidence=None):
        pixels = np.asarray(whole_photo(source), int)

        def has(colour):
            return (pixels == colour).all(axis=2)

        def boxes(mask):
            parts = ndimage.find_objects(ndimage.label(mask)[0])
            return [Found((x.start, y.start, x.stop, y.stop), 0.9) for y, x in parts if x.stop - x.start > 8]

        rails = [[box[1] + 2, 0] for box, _ in boxes(has(RAIL))]
        products = boxes(~(has(BACK) | has(RAIL) | has(EMPTY)))
        return Survey(0, pixels.shape[1::-1], products, boxes(has(EMPTY)), np.reshape(rails, (-1, 2)))

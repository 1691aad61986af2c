"""A small generated store, drawn with Pillow, for the demo."""

from itertools import product as combinations
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

from cat2real.data.tables.columns import BOX
from cat2real.data.writing import write_table, write_text

BRANDS = [  # name, category, pack colour, width of a pack that is 200 high
    ("SOLA", "Juice", "#f2a93b", 104),
    ("VIDO", "Juice", "#58a55c", 104),
    ("NORD", "Cereal", "#3a6fb5", 150),
    ("KRIX", "Cereal", "#c8453a", 150),
    ("MULO", "Yoghurt", "#d5e4ee", 128),
    ("FJEL", "Yoghurt", "#8a63b0", 128),
    ("TEKA", "Tea", "#2c5a55", 140),
    ("OMBRA", "Tea", "#7a5238", 140),
]
FLAVOURS = [
    ("Berry", "#c2185b", 16),
    ("Lemon", "#f5d90a", 4),
    ("Mint", "#19b58a", 3),
    ("Cocoa", "#4e2f1e", 6),
]  # name, colour, corners


class Product(NamedTuple):
    id: str
    name: str
    category: str
    front: Image.Image
    side: Image.Image
    unseen: bool


def write_on(image: Image.Image, text: str, height: float, size: int, colour: str) -> None:
    ImageDraw.Draw(image).text((image.width / 2, height), text, colour, ImageFont.load_default(size), "mm")


def draw_pack(brand: int, flavour: int, side: bool) -> Image.Image:
    """A brand's variants differ only in an emblem and a word."""
    (name, _, colour, width), (word, accent, corners) = BRANDS[brand], FLAVOURS[flavour]
    width = width * 6 // 10 if side else width
    pack = Image.new("RGB", (width, 200), colour)
    draw = ImageDraw.Draw(pack)
    for y in range(60, 200, 16 + 6 * brand):
        draw.line((0, y, width, y - 12 * (brand % 3 - 1)), "#ffffff" if brand % 2 else "#30343c", 2)
    draw.rounded_rectangle((4, 10, width - 5, 50), 5 * (brand % 4), "#20242a" if brand % 2 else "#fffaf0")
    write_on(pack, name, 30, width // 4, "#fffaf0" if brand % 2 else "#20242a")
    if side:
        draw.rectangle((6, 112, width - 7, 190), "white")
        for y in range(120, 186, 8):
            draw.line((11, y, width - 12 - y % 13, y), "#555555", 2)
    else:
        draw.rectangle((10, 156, width - 11, 184), "white")
        write_on(pack, word, 170, 22, "#20242a")
    centre, radius = ((width / 2, 82), 22) if side else ((width / 2, 104), 36)
    draw.circle(centre, radius, "white")
    draw.regular_polygon((*centre, radius - 4), corners, fill=accent)
    draw.rectangle((0, 0, width - 1, 199), outline="#404040")
    return pack


def draw_advert(product: Product) -> Image.Image:
    advert = Image.new("RGB", (300, 200), "#ffe9a8")
    advert.paste(product.front.resize((product.front.width // 2, 100)), (20, 80))
    write_on(advert, f"Try {product.name}!", 36, 28, "#b3261e")
    ImageDraw.Draw(advert).text((140, 100), "2 for 1", "#20242a", ImageFont.load_default(40))
    return advert


def draw_crop(pack: Image.Image, products: list[Product], rng: Random) -> Image.Image:
    """The pack between neighbours on a shelf: tilted, partly hidden, glaring, dim, blurred and small."""
    scene = Image.new("RGB", (pack.width + 120, 300), rng.choice(["#3c3a38", "#8d8880", "#c9c5bd"]))
    left, right = (rng.choice(products).front for _ in range(2))
    for image, x in ((left, 56 - left.width), (pack, 60), (right, 64 + pack.width)):
        scene.paste(image, (x, 50))
    draw = ImageDraw.Draw(scene, "RGBA")
    draw.rectangle((0, 250, scene.width, 300), "#dddddd")
    if rng.random() < 0.4:  # a price tag
        x, y = round(rng.uniform(30, pack.width + 20)), round(rng.uniform(195, 235))
        draw.rectangle((x, y, x + 70, y + 45), "#ffe14d")
        draw.text((x + 8, y + 6), f"{rng.uniform(1, 9):.2f}", "black", ImageFont.load_default(26))
    x, y = round(rng.uniform(60, 60 + pack.width)), round(rng.uniform(50, 250))
    for radius in range(rng.randrange(0, 70), 0, -6):  # glare
        draw.circle((x, y), radius, (255, 255, 255, 24))
    corners = (45, 35, 45, 265, pack.width + 75, 265, pack.width + 75, 35)
    crop = scene.transform(
        (pack.width + 30, 230),
        Image.Transform.QUAD,
        [c + rng.uniform(-22, 22) for c in corners],
        Image.Resampling.BILINEAR,
    )
    crop = ImageEnhance.Brightness(crop.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2.8)))).enhance(
        rng.uniform(0.5, 1.1)
    )
    return crop.reduce(rng.choice([2, 2, 3]))


def draw_shelf(out: Path, products: list[Product], rng: Random) -> None:
    """A shelf photo with runs of facings, its boxes, and its plan. One product is sold out, and another is low."""
    shelf, remaining = Image.new("RGB", (1500, 810), "#4a4743"), rng.sample(products, len(products))
    draw, plan = ImageDraw.Draw(shelf), list[list[object]]()
    with write_table(out / "shelf.csv", ["image", *BOX, "product_id"]) as write:
        for row, y in enumerate((30, 295, 560), 1):
            x = 20
            draw.rectangle((0, y + 200, shelf.width, y + 232), "#d8d8d4")
            while x + (item := remaining.pop()).front.width < shelf.width:
                draw.rectangle((x + 20, y + 203, x + 90, y + 229), "#ffe14d")
                draw.text((x + 32, y + 203), f"{rng.uniform(1, 9):.2f}", "black", ImageFont.load_default(22))
                facings = min(rng.randint(2, 3), (shelf.width - x) // (item.front.width + 8))
                in_stock = {1: 0, 6: 1}.get(len(plan), facings)
                plan.append([row, item.id, facings])
                for place in range(facings):
                    if place < in_stock:
                        shelf.paste(ImageEnhance.Brightness(item.front).enhance(rng.uniform(0.75, 0.95)), (x, y))
                        write(["shelf.jpg", x, y, x + item.front.width, y + 200, item.id])
                    x += item.front.width + 8
                x += 10
    with write_table(out / "plan.csv", ["shelf", "product_id", "facings"]) as write:
        for slot in plan:
            write(slot)
    shelf.filter(ImageFilter.GaussianBlur(1.2)).save(out / "shelf.jpg")


def draw_store(out: Path) -> None:
    """32 products. One of each brand is never trained on, and 3% of the training labels are wrong."""
    rng = Random(0)
    products = [
        Product(
            f"0{7310000 + 10 * b + f}",
            f"{BRANDS[b][0].title()} {FLAVOURS[f][0]}",
            BRANDS[b][1],
            draw_pack(b, f, side=False),
            draw_pack(b, f, side=True),
            unseen=f == b % 4,
        )
        for b, f in combinations(range(len(BRANDS)), range(len(FLAVOURS)))
    ]
    for folder in ("packshots", "crops"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    with write_table(out / "queries.csv", ["image", "product_id", "split"]) as write:
        for item in products:
            splits = ["test"] * 6 + ([] if item.unseen else ["train"] * 12 + ["val"] * 2)
            for i, split in enumerate(splits):
                name = f"crops/{item.id}-{i}.jpg"
                draw_crop(item.side if rng.random() < 0.2 else item.front, products, rng).save(out / name, quality=60)
                wrong = split == "train" and rng.random() < 0.03
                write(
                    [
                        name,
                        (rng.choice([p for p in products if not p.unseen and p is not item]) if wrong else item).id,
                        split,
                    ]
                )
    draw_shelf(out, products, rng)
    write_text(out / "unseen.txt", "".join(f"{item.id}\n" for item in products if item.unseen))
    with write_table(out / "catalog.csv", ["product_id", "image", "category", "name", "primary"]) as write:
        for item in products:
            for view, image in (("front", item.front), ("side", item.side), ("advert", draw_advert(item))):
                image.save(out / f"packshots/{item.id}-{view}.png")
                write([item.id, f"packshots/{item.id}-{view}.png", item.category, item.name, int(view == "front")])

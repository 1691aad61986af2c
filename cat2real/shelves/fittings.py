"""What a shop has besides products, drawn at random: walls, floors, rails, price tags, doors and glare."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Colour = tuple[int, int, int]


def colour(rng: Generator, low: float = 0, high: float = 255, tint: float = 14) -> Colour:
    red, green, blue = (rng.uniform(low, high) + rng.normal(0, tint, 3)).clip(0, 255).astype(int).tolist()
    return red, green, blue


def any_colour(rng: Generator) -> Colour:
    return colour(rng, tint=70 if rng.random() < 0.25 else 10)


def clouds(rng: Generator, size: tuple[int, int], cells: tuple[int, int]) -> np.ndarray:
    """Smooth noise around 0, [height, width, 1]."""
    coarse = Image.fromarray(rng.normal(size=(max(1, cells[1]), max(1, cells[0]))).astype(np.float32))
    return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))[..., None]


def surface(rng: Generator, size: tuple[int, int], base: Colour) -> Image.Image:
    """Paint, wood, stone, tiles, slats, wire or a pegboard."""
    shade = 1 + 0.12 * clouds(rng, size, (3, 3))
    for _ in range(rng.integers(3)):
        across, down = np.exp(rng.uniform(0.5, 5, 2)).astype(int).tolist()
        shade = shade + rng.uniform(0, 0.16) * clouds(rng, size, (across, down))
    image = Image.fromarray((shade * base).clip(0, 255).astype(np.uint8))
    draw, kind, ink = ImageDraw.Draw(image), rng.random(), any_colour(rng)
    across, down = np.exp(rng.uniform(1.5, 4.8, 2))
    thickness, lean = int(rng.integers(1, 4)), rng.uniform(0, 0.6) * (rng.random() < 0.5)
    if kind < 0.3:
        for x in np.arange(rng.uniform(-across, 0), size[0], across):
            draw.line((x, 0, x + lean * (x - size[0] / 2), size[1]), ink, thickness)
    if 0.15 < kind < 0.45:
        for y in np.arange(rng.uniform(0, down), size[1], down):
            draw.line((0, y, size[0], y), ink, thickness)
    if 0.45 < kind < 0.55:
        pitch = rng.uniform(6, 24)
        for x in np.arange(0, size[0], pitch):
            for y in np.arange(0, size[1], pitch):
                draw.ellipse((x, y, x + pitch / 3, y + pitch / 3), ink)
    return image


def scatter_clutter(image: Image.Image, rng: Generator) -> None:
    """Panels, lamps, pipes and signs, so that not every shape is a product."""
    draw = ImageDraw.Draw(image, "RGBA")
    for _ in range(rng.integers(14)):
        x, y = rng.uniform(0, 1, 2) * image.size
        width, height = np.exp(rng.uniform(1, 5.2, 2))
        fill, kind = (*any_colour(rng), int(rng.integers(60, 256))), rng.random()
        if kind < 0.45:
            draw.rounded_rectangle((x, y, x + width, y + height), int(rng.integers(6)), fill)
        elif kind < 0.6:
            draw.ellipse((x, y, x + width / 2, y + height / 2), fill)
        elif kind < 0.85:
            draw.line((x, y, *(rng.uniform(0, 1, 2) * image.size)), fill, int(rng.integers(1, 8)))
        else:
            draw.text((x, y), word(rng), fill, ImageFont.load_default(int(rng.integers(8, 44))))


def word(rng: Generator) -> str:
    letters = "".join(rng.choice(list("abcdeeefghiiklmnnoprrstuvw "), rng.integers(3, 14)))
    return letters.upper() if rng.random() < 0.5 else letters


def price_tag(rng: Generator, size: tuple[int, int], paper: Colour) -> Image.Image:
    tag = Image.new("RGB", (72, 44), paper)
    draw, ink = ImageDraw.Draw(tag), "black" if sum(paper) > 300 else "white"
    if rng.random() < 0.3:
        draw.rectangle((0, 0, 72, rng.uniform(6, 14)), colour(rng, 60, 200, 90))
    draw.text((3, 1), word(rng), ink, ImageFont.load_default(9))
    price = f"{rng.uniform(0, 12):.2f}"
    draw.text((rng.uniform(4, 26), 14), price, "red" if rng.random() < 0.2 else ink, ImageFont.load_default(22))
    for x in rng.uniform(3, 22, 8):
        draw.line((x, 32, x, 41), ink)
    return tag.resize((max(2, size[0]), max(2, size[1])), Image.Resampling.BILINEAR)


def draw_guard(image: Image.Image, rng: Generator, base: float, height: float) -> None:
    """A strip of clear plastic, or a wire, in front of the products' feet."""
    draw, paint = ImageDraw.Draw(image, "RGBA"), colour(rng, 90, 255, 8)
    draw.rectangle((0, base - height, image.width, base), (*paint, int(rng.uniform(0, 130))))
    draw.line((0, base - height, image.width, base - height), (*paint, 220), int(rng.integers(1, 4)))


def draw_wire(image: Image.Image, rng: Generator, pitch: float) -> None:
    draw, paint = ImageDraw.Draw(image, "RGBA"), (*colour(rng, 70, 230, 6), int(rng.integers(90, 256)))
    for x in np.arange(0, image.width, pitch):
        draw.line((x, 0, x, image.height), paint)
    for y in np.arange(0, image.height, pitch):
        draw.line((0, y, image.width, y), paint)


def draw_rail(image: Image.Image, rng: Generator, top: float, height: float, paint: Colour, pack: float) -> None:
    """A shelf's front edge, with its price tags. `pack` is the size of a product."""
    image.paste(surface(rng, (image.width, max(2, int(height))), paint), (0, int(top)))
    draw = ImageDraw.Draw(image, "RGBA")
    draw.line((0, top, image.width, top), (255, 255, 255, int(rng.integers(160))), int(rng.integers(1, 3)))
    draw.line((0, top + height, image.width, top + height), (0, 0, 0, int(rng.integers(200))), int(rng.integers(1, 4)))
    paper = colour(rng, 170, 255, 8) if rng.random() < 0.75 else colour(rng, 120, 230, 80)
    tall, spacing = height * rng.uniform(0.7, 1.5), rng.uniform(0.1, 3)
    wide, x = tall * rng.uniform(1.2, 2.6), rng.uniform(-pack, pack)
    tags = [price_tag(rng, (int(wide), int(tall)), paper) for _ in range(3)]
    while x < image.width:
        tag = tags[rng.integers(3)]
        if rng.random() < 0.06:  # an offer, as large as a product
            size = (pack * rng.uniform(0.4, 1, 2)).astype(int).tolist()
            tag = price_tag(rng, (size[0], size[1]), colour(rng, 150, 255, 70))
        image.paste(tag, (int(x), int(top + rng.uniform(0, 0.15) * height)))
        x += tag.width + 1 + pack * spacing * rng.uniform(0.2, 1)


def add_glare(image: Image.Image, rng: Generator) -> None:
    """Lamps and windows in a fridge's glass."""
    light = Image.new("L", (image.width // 2, image.height // 2))
    draw = ImageDraw.Draw(light)
    for _ in range(rng.integers(1, 7)):
        x, y = rng.uniform(0, 1, 2) * light.size
        width, height = np.exp(rng.uniform(0.5, 5, 2))
        draw.ellipse((x, y, x + width, y + height), int(rng.uniform(20, 70 if width * height > 300 else 230)))
    light = light.filter(ImageFilter.BoxBlur(rng.uniform(0, 3))).resize(image.size, Image.Resampling.BILINEAR)
    image.paste(colour(rng, 200, 255, 20), mask=light)

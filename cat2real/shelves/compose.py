"""Shelves composed from packshots, with their front rows, gaps and rails marked: what the detector learns from."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from cat2real.shelves import fittings
from cat2real.shelves.fittings import any_colour, colour, surface
from cat2real.shelves.layout import areas

SIDE = 392  # pixels of a composed shelf
MARGIN = 48  # more on each side, which the camera's tilt may bring into view
PACK_SIZES = 18, 190  # pixels; a pack's size is the square root of its box's area
VISIBLE = 0.55  # a pack of which less is in view is not a facing

Placed = tuple[int, Image.Image, tuple[float, float]]  # rows from the front, a pack, and its bottom left corner


class Shelf(NamedTuple):
    image: Image.Image
    boxes: np.ndarray  # [products, 4]
    known: np.ndarray | None = None  # if only some products are boxed: the boxes outside which nothing is known
    gaps: np.ndarray | None = None  # [empty places, 4]. Of a real photo, neither these nor the rails are known
    rails: Image.Image | None = None  # white on the shelves' front edges


class Bay:
    """One stretch of shelving while it is being filled, from the bottom shelf up."""

    def __init__(self, packs: Sequence[Image.Image], size: tuple[int, int], pack_size: float, rng: Generator) -> None:
        self.packs, self.pack_size, self.rng = packs, pack_size, rng
        back = colour(rng, 5, 60, 5) if rng.random() < 0.6 else colour(rng, 60, 235, 12)
        self.image, self.boxes = surface(rng, size, back), list[list[float]]()
        self.gaps, self.rails = list[list[float]](), Image.new("L", size)
        self.paint = any_colour(rng) if rng.random() < 0.6 else colour(rng, 180, 250, 6)
        self.eye = size[1] * rng.uniform(-0.5, 0.8)  # the camera's height: shelves below it are seen from above
        self.centre = size[0] * rng.uniform(0.1, 0.9)
        self.depth = rng.uniform(0, 0.75) ** 2 * 1.25  # how far the camera sees into a shelf
        self.crowded = rng.random() < 0.3  # soft packs, which lean and overlap
        self.guard = rng.uniform(0.1, 0.4) * (rng.random() < 0.25)  # its height, in packs
        self.emptiness = rng.choice([0.03, 0.12, 0.35, 1], p=[0.35, 0.42, 0.2, 0.03])
        self.slenderness = rng.choice([0, 1, 2], p=[0.35, 0.3, 0.35])
        if rng.random() < 0.3:
            fittings.scatter_clutter(self.image, rng)
        if rng.random() < 0.25:
            self.open_back()

    def open_back(self) -> None:
        """A back of wire, through which the next aisle's packs show."""
        rng, behind = self.rng, self.image.copy()
        step = self.pack_size * rng.uniform(0.5, 1.1)
        for y in np.arange(0, behind.height, 1.4 * step):
            item = self.scaled(self.choose_pack(), step, 2 * step)
            for x in np.arange(rng.uniform(-step, 0), behind.width, item.width):
                item = self.scaled(self.choose_pack(), step, 2 * step) if rng.random() < 0.3 else item
                behind.paste(item, (int(x), int(y)), item)
        behind = behind.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.5)))
        behind = ImageEnhance.Brightness(behind).enhance(rng.uniform(0.2, 0.55))
        self.image = Image.blend(behind, self.image, rng.uniform(0, 0.3))
        if rng.random() < 0.7:
            fittings.draw_wire(self.image, rng, self.pack_size * rng.uniform(0.15, 0.45))

    def fill(self) -> None:
        rng, base = self.rng, self.image.height + self.rng.uniform(-0.7, 0.7) * self.pack_size
        rail = self.pack_size * rng.uniform(0.12, 0.36)
        rails = []
        while base > 0:
            size = self.pack_size * np.exp(rng.normal(0, 0.17))
            first = self.choose_pack()
            tallest = size * np.clip(np.sqrt(first.height / first.width), 0.8, 2)
            stack = rng.choice([1, 2, 3], p=[0.75, 0.18, 0.07]) if tallest < 1.3 * size else 1
            height = tallest * (stack + rng.uniform(0.08, 0.3) + rng.exponential(0.22))
            self.fill_shelf(base, height, size, first)
            rails.append(base - rng.uniform(0, 0.1) * tallest)
            base -= height + rail
        for top in rails:
            if self.guard:
                fittings.draw_guard(self.image, rng, top, self.guard * self.pack_size)
            fittings.draw_rail(self.image, rng, top, rail, self.paint, self.pack_size)
            self.rails.paste(255, (0, int(top), self.image.width, int(top + rail) + 1))

    def choose_pack(self) -> Image.Image:
        """A bay may be of bottles and cans, or of boxes and bags."""
        some = [self.packs[i] for i in self.rng.integers(len(self.packs), size=1 + 2 * self.slenderness)]
        return max(some, key=lambda pack: pack.height / pack.width)

    def fill_shelf(self, base: float, height: float, size: float, pack: Image.Image) -> None:
        """Runs of one product side by side, each with more of its kind behind it."""
        rng, x, behind, front = self.rng, self.rng.uniform(-1, 0) * size, list[Placed](), list[Placed]()
        rise = np.clip((base - self.eye) / self.image.height * self.depth, -0.02, 0.4) * size
        if rise > 1:
            red, green, blue = (np.array(self.paint) * rng.uniform(0.55, 1)).astype(int).tolist()
            board = surface(rng, (self.image.width, int(min(height, 5 * rise))), (red, green, blue))
            self.image.paste(board, (0, int(base) - board.height))
        empty = list[list[float]]()
        while x < self.image.width:
            item = self.scaled(pack, size, height)
            gap = item.width * (
                rng.uniform(-0.22, 0.02) if self.crowded else rng.uniform(-0.04, 0.08) + rng.exponential(0.03)
            )
            levels = int(height // item.height) if item.height < 1.5 * item.width and rng.random() < 0.7 else 1
            rows_behind, is_sold_out = rng.integers(6), rng.random() < self.emptiness
            for _ in range(rng.geometric(0.3)):
                if is_sold_out or rng.random() < self.emptiness / 3:
                    left = empty.pop()[0] if empty and empty[-1][2] > x - 0.6 * item.width else x
                    empty.append([left, base - min(height, 1.3 * levels * item.height), x + item.width + gap, base])
                else:
                    start = rng.integers(1, 3) if rng.random() < 0.07 else 0  # the first ones have been bought
                    drift = (self.centre - x) / self.image.width * self.depth * size
                    for row in range(start, start + 1 + rows_behind):
                        for level in range(min(levels, 3) if row == start else 1):
                            place = x + row * drift, base - row * rise - level * item.height * 0.98
                            (front if row == start else behind).append((row, item, place))
                x += item.width + gap
            pack = self.choose_pack()
            x += rng.exponential(0.05) * size
        ceiling = base - height
        self.gaps += empty
        for row, item, place in sorted(behind, key=lambda placed: -placed[0]):
            self.stand(item, place, row, ceiling)
        self.shade(ceiling, height)
        order = rng.permutation(len(front)) if self.crowded else range(len(front))
        for row, item, place in sorted((front[i] for i in order), key=lambda placed: -placed[0]):
            self.boxes.append(self.stand(item, place, row, ceiling))
        self.shade(ceiling, height * 0.6)

    def scaled(self, pack: Image.Image, size: float, most: float) -> Image.Image:
        rng = self.rng
        aspect = pack.height / pack.width * np.exp(rng.normal(0.05, 0.14))
        height = min(size * np.exp(rng.normal(0, 0.14)) * np.sqrt(aspect), most * 0.97)
        item = pack.resize((max(4, int(height / aspect)), max(4, int(height))), Image.Resampling.BILINEAR)
        return dimmed(item, rng.uniform(0.3, 0.7) if rng.random() < 0.15 else rng.uniform(0.75, 1.05))

    def stand(self, item: Image.Image, place: tuple[float, float], row: int, ceiling: float) -> list[float]:
        """Put a pack with its bottom left corner at `place`, `row` rows back, and return its box."""
        rng = self.rng
        if not row or self.crowded:
            lean = rng.normal(0, 5 if self.crowded else 0.8)
            item = item.rotate(lean, Image.Resampling.BILINEAR, expand=True)
        item = dimmed(item, rng.uniform(0.85, 1) * (0.93 if self.crowded else 0.85) ** row)
        sideways = 0.3 if self.crowded and row else 0.02  # soft packs peep out from behind the front ones
        left = int(place[0] + rng.normal(0, sideways) * item.width)
        top = int(place[1] - item.height + rng.normal(0, 0.04 if self.crowded else 0.008) * item.height)
        if top < ceiling:
            item, top = item.crop((0, min(int(ceiling - top), item.height - 1), *item.size)), int(ceiling)
        alpha = item.getchannel("A")
        self.image.paste((0, 0, 0), (left + 1 + item.width // 25, top + 1), alpha.point(lambda a: a // 2))
        self.image.paste(item, (left, top), alpha)
        x1, y1, x2, y2 = alpha.getbbox() or (0, 0, 1, 1)
        return [left + x1, top + y1, left + x2, top + y2]

    def shade(self, ceiling: float, reach: float) -> None:
        """The shadow of the shelf above."""
        darkness = np.linspace(self.rng.uniform(0, 170), 0, max(2, int(reach))).astype(np.uint8)
        mask = Image.fromarray(darkness[:, None]).resize((self.image.width, len(darkness)))
        self.image.paste((0, 0, 0), (0, int(ceiling)), mask)


def dimmed(pack: Image.Image, factor: float) -> Image.Image:
    return pack.point(
        np.concatenate([*[(np.arange(256) * factor).clip(0, 255)] * 3, np.arange(256)]).astype(int).tolist()
    )


def compose_shelf(packs: Sequence[Image.Image], rng: Generator) -> Shelf:
    """One or two bays, perhaps with floor or wall around them, as a phone would photograph them."""
    side = SIDE + 2 * MARGIN
    low, high = np.log(PACK_SIZES)
    pack_size = float(np.exp(rng.triangular(low, np.log(48), high)))
    image, rails = surface(rng, (side, side), any_colour(rng)), Image.new("L", (side, side))
    boxes, gaps = list[list[float]](), list[list[float]]()
    fittings.scatter_clutter(image, rng)
    left, top = (int(rng.uniform(0, 0.5) * side * (rng.random() < 0.15)) for _ in range(2))
    right, bottom = (int(side - rng.uniform(0, 0.4) * side * (rng.random() < 0.2)) for _ in range(2))
    edges = (
        [left, int(rng.uniform(left + 20, right - 20)), right]
        if rng.random() < 0.3 and right - left > 60
        else [left, right]
    )
    for start, stop in zip(edges, edges[1:], strict=False) if rng.random() > 0.04 else ():
        bay = Bay(packs, (stop - start, bottom - top), pack_size * np.exp(rng.normal(0, 0.1)), rng)
        bay.fill()
        image.paste(bay.image, (start, top))
        boxes += (in_view(np.reshape(bay.boxes, (-1, 4)), bay.image.size) + [start, top] * 2).tolist()
        gaps += (gaps_in_view(np.reshape(bay.gaps, (-1, 4)), bay.image.size) + [start, top] * 2).tolist()
        rails.paste(bay.rails, (start, top))
    for x in edges:  # uprights and door frames
        width = rng.uniform(0.02, 0.18) * pack_size
        ImageDraw.Draw(image).rectangle((x - width, top, x + width, bottom), any_colour(rng))
    camera = tilt(side, rng)
    image, rails = (
        part.transform(
            (SIDE, SIDE), Image.Transform.PERSPECTIVE, camera.ravel()[:8].tolist(), Image.Resampling.BILINEAR
        )
        for part in (image, rails)
    )
    packs_seen, gaps_seen = in_view(tilted(boxes, camera), image.size), gaps_in_view(tilted(gaps, camera), image.size)
    return Shelf(photographed(image, rng), packs_seen, None, gaps_seen, rails)


def in_view(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    clipped = boxes.clip(0, size * 2)
    return clipped[areas(clipped) > np.maximum(VISIBLE * areas(boxes), 16)]


def gaps_in_view(gaps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """What is seen of a long gap is a gap too."""
    clipped = gaps.clip(0, size * 2)
    (width, height), (whole_width, whole_height) = ((part[:, 2:] - part[:, :2]).T for part in (clipped, gaps))
    return clipped[(height > VISIBLE * whole_height) & (width > VISIBLE * np.minimum(whole_width, whole_height))]


def tilt(side: int, rng: Generator) -> np.ndarray:
    """The homography from the photo to a drawing of this side, seen a little from the side and askew."""
    (xx, xy), (yx, yy) = np.eye(2) + rng.normal(0, [[0.05, 0.04], [0.05, 0.05]])
    warp = np.array([[xx, xy, 0], [yx, yy, 0], [*rng.normal(0, 0.12 / SIDE, 2), 1]])
    to_source = shift(side / 2) @ warp @ shift(-SIDE / 2)
    return to_source / to_source[2, 2]


def tilted(drawn: list[list[float]], to_source: np.ndarray) -> np.ndarray:
    """The boxes in the photo. Each goes through the middles of its edges and towards its corners."""
    boxes = np.reshape(drawn, (-1, 4))
    shares = np.array([(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5), (0.05, 0.05), (0.95, 0.05), (0.05, 0.95), (0.95, 0.95)])
    points = boxes[:, None, :2] + shares * (boxes[:, None, 2:] - boxes[:, None, :2])
    points = np.concatenate([points, np.ones((*points.shape[:2], 1))], axis=2) @ np.linalg.inv(to_source).T
    points = points[..., :2] / points[..., 2:]
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)


def shift(by: float) -> np.ndarray:
    return np.array([[1, 0, by], [0, 1, by], [0, 0, 1]])


def photographed(image: Image.Image, rng: Generator) -> Image.Image:
    """Uneven light, glare, a colour cast, blur, noise and compression."""
    if rng.random() < 0.4:
        fittings.add_glare(image, rng)
    light = 1 + 0.16 * fittings.clouds(rng, image.size, (4, 4)) + 0.05 * fittings.clouds(rng, image.size, (30, 20))
    pixels = (np.asarray(image, np.float32) / 255) ** np.float32(np.exp(rng.normal(0, 0.2)))
    pixels = 255 * pixels * light * rng.normal(1, 0.05, 3) * rng.uniform(0.75, 1.2) + rng.exponential(7)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image = ImageEnhance.Color(image).enhance(rng.uniform(0.65, 1.25))
    image = image.filter(ImageFilter.GaussianBlur(rng.exponential(0.35)))
    image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(55, 98)))
    return Image.open(file).convert("RGB")

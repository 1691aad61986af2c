"""Finding the products, the gaps and the shelves in a photo of any size, and the detector's file."""

import math
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.ops import box_area, box_iou, nms

from cat2real.data.images import Source, origin_of
from cat2real.data.images.decoding import decode, read_header
from cat2real.data.pictures import Box, Picture, turned
from cat2real.feedback import note
from cat2real.model.arithmetic import cheapest, use_arithmetic
from cat2real.model.backbones import Backbone, pack_backbone, unpack_backbone
from cat2real.model.devices import choose_device
from cat2real.model.files import Record, read_file, refusing_damage, save_file
from cat2real.shelves.network import Boxes, Head, patch_features, taps_of
from cat2real.shelves.rails import find_rails

VERSION = 2
# These were chosen on the training and validation photos of drinks shelves. Sizes are in pixels of a look.
CONFIDENCE = 0.46
LOWEST = 0.05  # the confidence below which no box is given at all
FIRST_LOOK, SHORTER_SIDE = 300_000, 380  # its pixels; and its least height, for a panorama
MOST_PIXELS = 5_000_000  # of any look
SMALL, LARGE = 36, 80  # a product's size outside which the photo is scaled anew
CLOSER, FURTHER = 40, 0.75  # the size that small products are brought to; and the scale of a close-up's second look
GAP_CONFIDENCE = 0.38
GLANCE, FEW_RAILS, CLEARLY = 120_000, 0.025, 1.5  # see `upright_turn`
TILE, OVERLAP = 840, 168  # attention is quadratic, so a larger look is taken in tiles
SAME_BOX, WITHIN = 0.25, 0.75  # the IoU of two boxes on one product; the share of a part that lies in its whole


class Found(NamedTuple):
    box: Box
    confidence: float


class Survey(NamedTuple):
    """What a photo shows, in pixels of the photo once it has been given its turn."""

    turn: int  # degrees anticlockwise; 0 unless the photo lay on its side, with no tag that says so
    size: tuple[int, int]
    products: list[Found]  # the most confident first
    gaps: list[Found]
    rails: np.ndarray  # see rails.py

    def in_file(self, box: Box) -> Box:
        """Where a viewer shows this box."""
        return turned(box, -self.turn, self.size)

    def upright(self, box: Box) -> Box:
        """The reverse."""
        return turned(box, self.turn, self.size if self.turn % 180 == 0 else (self.size[1], self.size[0]))


class Tile(NamedTuple):
    pixels: slice  # that it sees
    own: slice  # of its cells, those that it answers for
    cells: slice  # where they lie in the whole look


class Detector:
    """It can be shared between threads."""

    def __init__(self, backbone: Backbone, head: Head, confidence: float = CONFIDENCE) -> None:
        self.backbone, self.head, self.confidence = backbone, head.to(backbone.mean.device).eval(), confidence
        self.patch: int = backbone.model.config.patch_size

    @property
    def knows_shelves(self) -> bool:
        """Whether it has learnt rails and gaps."""
        return bool(self.head.answer.weight[5:].any())

    def survey(self, source: Source, confidence: float | None = None) -> Survey:
        origin = origin_of(source)
        size = origin.size if isinstance(origin, Image.Image) else read_header(origin).size
        area = size[0] * size[1]

        def look(scale: float, turn: int, mirrored: bool = False) -> Tensor:
            scale = min(scale, math.sqrt(MOST_PIXELS / area))
            across, down = (max(2, round(side * scale / self.patch)) * self.patch for side in size)
            photo = origin if isinstance(origin, Image.Image) else decode(origin, max(across, down))
            photo = photo.resize((across, down), Image.Resampling.BICUBIC, reducing_gap=3)
            return self.look(np.array(photo.rotate(turn, expand=True)), mirrored)

        scale = min(math.sqrt(MOST_PIXELS / area), max(math.sqrt(FIRST_LOOK / area), SHORTER_SIDE / min(size)))
        looks, turn = [look(scale, 0)], 0
        if self.knows_shelves and (rails_in(looks[0]) < FEW_RAILS or share_lying(looks[0]) > 0.55):
            glance = scale * math.sqrt(GLANCE / FIRST_LOOK)
            turn = upright_turn({turn: look(glance, turn) for turn in (0, 90, 180, 270)})
            looks = [look(scale, turn)] if turn else looks
        upright = size if turn % 180 == 0 else (size[1], size[0])

        # The first look tells how large the products are, and is enough unless they are very small or very large.
        sizes = [math.sqrt((x2 - x1) * (y2 - y1)) * scale for (x1, y1, x2, y2), _ in found_in(looks[0], upright, 0.4)]
        usual = float(np.median(sizes)) if sizes else SMALL
        if usual < SMALL and len(sizes) >= 20:  # a few specks are no reason to look closer
            looks = [look(scale * min(3, CLOSER / usual), turn, True), *(looks if usual > 0.75 * SMALL else [])]
        elif usual > LARGE:
            scale *= max(0.4, 0.8 * LARGE / usual)
            looks = [look(scale, turn), look(scale * FURTHER, turn, True)]
        cells = torch.cat([interpolate(part[None], looks[0].shape[1:], mode="bilinear") for part in looks]).mean(dim=0)

        products = found_in(cells, upright, self.confidence if confidence is None else confidence)
        sure = [box for box, chance in products if chance >= min(self.confidence, products[0].confidence)]
        rails = find_rails(cells[10].numpy(), sure, upright)
        return Survey(turn, upright, products, found_in(looks[0][5:], upright, GAP_CONFIDENCE), rails)

    def boxes_to_learn_from(self, photo: Picture) -> list[Box]:
        if (seen := self.survey(photo)).turn:
            note(f"{photo.path} lies on its side, and is left out: turn it upright")
        return [] if seen.turn else [found.box for found in seen.products]

    @torch.no_grad()
    def look(self, pixels: np.ndarray, mirrored: bool) -> Tensor:
        """[11, rows, columns]: `weighted_boxes` of the products and of the gaps, and the chance of a rail."""
        photo, (height, width) = torch.from_numpy(pixels), pixels.shape[:2]
        photo = photo.flip(1) if mirrored else photo
        cells = torch.empty(11, 2 * height // self.patch, 2 * width // self.patch)
        for down, across in product(self.tiles(height), self.tiles(width)):
            features = patch_features(self.backbone, photo[None, down.pixels, across.pixels])
            *kinds, rails = self.head(features)
            corner = across.pixels.start, down.pixels.start
            parts = [weighted_boxes(kind, corner, (width, height), mirrored) for kind in kinds]
            tile = torch.cat([*parts, rails.sigmoid().cpu()])
            cells[:, down.cells, across.cells] = tile.view(11, 2 * features.shape[2], -1)[:, down.own, across.own]
        return cells.flip(2) if mirrored else cells

    def tiles(self, length: int) -> list[Tile]:
        """Along one side. A tile sees a little more than the stretch that it answers for."""
        count, patches = max(1, math.ceil((length - OVERLAP) / (TILE - OVERLAP))), length // self.patch
        edges, tiles = [patches * i // count for i in range(count + 1)], []
        for first, last in pairwise(edges):
            start, stop = max(0, first - OVERLAP // 2 // self.patch), min(patches, last + OVERLAP // 2 // self.patch)
            own = slice(2 * (first - start), 2 * (last - start))
            tiles.append(Tile(slice(start * self.patch, stop * self.patch), own, slice(2 * first, 2 * last)))
        return tiles


def weighted_boxes(found: Boxes, corner: tuple[int, int], size: tuple[int, int], mirrored: bool) -> Tensor:
    """[5, cells] of one tile: each cell's confidence, and that times its box in fractions of the photo."""
    boxes = (found.corners[0].cpu() + torch.tensor(corner * 2)) / torch.tensor(size * 2)
    if mirrored:
        boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], dim=1)
    return torch.cat([torch.ones(1, len(boxes)), boxes.T]) * found.logits.sigmoid().cpu()


def upright_turn(glances: dict[int, Tensor]) -> int:
    """The head has seen only upright shelves. So turn a photo if that clearly gives more rails and surer products.

    On its side, a fridge's door frames pass for rails. But then its bottles lie, and most packs stand.
    """
    products = {turn: float(cells[0].pow(4).mean()) for turn, cells in glances.items()}
    lying = {turn: share_lying(cells) for turn, cells in glances.items()}
    merit = {turn: products[turn] * (FEW_RAILS + rails_in(glances[turn])) * (1.2 - lying[turn]) for turn in glances}
    best = max((turn for turn in glances if products[turn] >= 0.9 * products[0]), key=merit.__getitem__)
    is_shelf = rails_in(glances[best]) > FEW_RAILS / 2 or lying[0] - lying[best] > 0.5
    return best if is_shelf and merit[best] > CLEARLY * merit[0] else 0


def rails_in(look: Tensor) -> float:
    return float(look[10].square().mean())


def share_lying(look: Tensor) -> float:
    """Of the products, those that are wider than high. Of only a few, that says nothing."""
    found = found_in(look, (10 * look.shape[2], 10 * look.shape[1]), 0.4)
    return float(np.mean([x2 - x1 > y2 - y1 for (x1, y1, x2, y2), _ in found])) if len(found) >= 10 else 0.5


def found_in(look: Tensor, size: tuple[int, int], least: float) -> list[Found]:
    """From `weighted_boxes` of a whole look to boxes in pixels of the photo."""
    cells = look[:5].flatten(1).T
    cells = cells[cells[:, 0] > LOWEST]
    boxes, scores = one_for_each((cells[:, 1:] / cells[:, :1]).clamp(0, 1) * torch.tensor(size * 2), cells[:, 0], least)
    boxes = boxes.round()
    kept = (boxes[:, 2:] - boxes[:, :2] >= 2).all(dim=1)
    return [Found(tuple(box), round(s, 4)) for box, s in zip(boxes[kept].tolist(), scores[kept].tolist(), strict=True)]


def one_for_each(boxes: Tensor, scores: Tensor, least: float = 0) -> tuple[Tensor, Tensor]:
    """Keep each product's best box, moved to the mean of those that agree with it. Drop parts of a surer product."""
    best = scores.topk(min(len(scores), 30_000)).indices
    boxes, scores = boxes[best], scores[best]
    kept = nms(boxes[scores >= least], scores[scores >= least], SAME_BOX)[:3000]
    votes = [(box_iou(part, boxes) > 0.6) * scores**2 for part in boxes[kept].split(256)]
    merged = torch.cat([weights @ boxes / weights.sum(dim=1, keepdim=True).clamp(min=1e-9) for weights in votes])
    sides = torch.minimum(merged[:, None, 2:], merged[:, 2:]) - torch.maximum(merged[:, None, :2], merged[:, :2])
    share_inside = sides.clamp(min=0).prod(dim=-1) / box_area(merged).clamp(min=1e-9)
    whole = ~(share_inside.triu(diagonal=1) > WITHIN).any(dim=0)
    return merged[whole], scores[kept][whole]


def new_head(backbone: Backbone) -> Head:
    return Head(3 * backbone.model.config.hidden_size, backbone.model.config.patch_size)


def save_detector(path: Path, detector: Detector, record: Record) -> None:
    head = {name: tensor.cpu() for name, tensor in detector.head.state_dict().items()}
    content = pack_backbone(detector.backbone, path) | {"head": head, "confidence": detector.confidence}
    save_file(path, "detector", VERSION, record | content)


def load_detector(path: Path, device: str | None = None, arithmetic: str | None = None) -> Detector:
    content = read_file(path, "detector", VERSION)
    with refusing_damage(path, "detector"):
        backbone = unpack_backbone(content).to(choose_device(device))
        head, weights = new_head(backbone).requires_grad_(False), content["head"]
        if content["version"] == 1:  # it finds no gap and no rail
            weights["answer.weight"] = pad(weights["answer.weight"], (0, 0, 0, 0, 0, 0, 0, 6))
            weights["answer.bias"] = pad(weights["answer.bias"], (0, 6), value=-20)
        head.load_state_dict(weights)
    name = arithmetic if arithmetic in ("fp32", "bf16") else cheapest(backbone, detects=True)
    use_arithmetic(backbone, name, taps_of(backbone)[-1])
    return Detector(backbone, head, content["confidence"])

"""Finding the products in a photo of any size, and the detector's file."""

import math
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.ops import box_area, box_iou, nms

from cat2real.data.images import Source, origin_of
from cat2real.data.images.decoding import decode, read_header
from cat2real.data.pictures import Box
from cat2real.model.backbones import Backbone, pack_backbone, unpack_backbone
from cat2real.model.devices import choose_device
from cat2real.model.files import Record, read_file, refusing_damage, save_file
from cat2real.shelves.network import Head, patch_features

VERSION = 1
# These were chosen on the training and validation photos of drinks shelves. Sizes are in pixels of a look.
CONFIDENCE, CONFIDENCE_WITH_PHOTOS = 0.5, 0.44  # real photos teach it to doubt what only looks like a product
LOWEST = 0.05  # the confidence below which no box is given at all
FIRST_LOOK, SHORTER_SIDE = 300_000, 380  # its pixels; and its least height, for a panorama
MOST_PIXELS = 5_000_000  # of any look
SMALL, LARGE = 36, 64  # a product's size outside which the photo is scaled anew
FURTHER_LOOKS = 0.84, 0.7  # their scales, against the first
TILE, OVERLAP = 840, 168  # attention is quadratic, so a larger look is taken in tiles
SAME_BOX, WITHIN = 0.35, 0.75  # the IoU of two boxes on one product; the share of a part that lies in its whole


class Found(NamedTuple):
    box: Box
    confidence: float


class Tile(NamedTuple):
    pixels: slice  # that it sees
    own: slice  # of its cells, those that it answers for
    cells: slice  # where they lie in the whole look


class Detector:
    """It can be shared between threads."""

    def __init__(self, backbone: Backbone, head: Head, confidence: float = CONFIDENCE) -> None:
        self.backbone, self.head, self.confidence = backbone, head.to(backbone.mean.device).eval(), confidence
        self.patch: int = backbone.model.config.patch_size

    def detect(self, source: Source, confidence: float | None = None) -> list[Found]:
        """Boxes in pixels of the upright photo, the most confident first."""
        origin = origin_of(source)
        width, height = origin.size if isinstance(origin, Image.Image) else read_header(origin).size
        largest = math.sqrt(MOST_PIXELS / (width * height))

        def look(scale: float, mirrored: bool = False) -> Tensor:
            across, down = (
                max(2, round(side * min(scale, largest) / self.patch)) * self.patch for side in (width, height)
            )
            photo = origin if isinstance(origin, Image.Image) else decode(origin, max(across, down))
            return self.look(np.array(photo.resize((across, down), Image.Resampling.BICUBIC, reducing_gap=3)), mirrored)

        # A first look tells how large the products are. Looks at several scales err differently, so they are averaged.
        scale = min(largest, max(math.sqrt(FIRST_LOOK / (width * height)), SHORTER_SIDE / min(width, height)))
        looks = [look(scale)]
        boxes, scores = boxes_in(looks, width, height)
        sizes = box_area(boxes[scores > 0.8 * CONFIDENCE]).sqrt() * scale
        size = float(sizes.median()) if len(sizes) else SMALL
        if size < SMALL and len(sizes) >= 20:  # a few specks are no reason to look closer
            looks = [look(scale * min(3, 1.1 * SMALL / size), mirrored=True), *(looks if size > 0.75 * SMALL else [])]
        else:
            if size > LARGE:
                scale *= max(0.4, LARGE / size)
                looks = [look(scale)]
            looks += [look(scale * factor, mirrored=i % 2 == 0) for i, factor in enumerate(FURTHER_LOOKS)]

        boxes, scores = boxes_in(looks, width, height)
        boxes, least = boxes.round(), self.confidence if confidence is None else confidence
        kept = (scores >= least) & (boxes[:, 2:] - boxes[:, :2] >= 2).all(dim=1)
        pairs = zip(boxes[kept].tolist(), scores[kept].tolist(), strict=True)
        return [Found(tuple(box), round(score, 4)) for box, score in pairs]

    @torch.no_grad()
    def look(self, pixels: np.ndarray, mirrored: bool) -> Tensor:
        """[5, rows, columns]: each cell's confidence, and that times its box in fractions of the photo."""
        photo, (height, width) = torch.from_numpy(pixels), pixels.shape[:2]
        photo = photo.flip(1) if mirrored else photo
        cells = torch.empty(5, 2 * height // self.patch, 2 * width // self.patch)
        for down, across in product(self.tiles(height), self.tiles(width)):
            features = patch_features(self.backbone, photo[None, down.pixels, across.pixels])
            logits, boxes = (output[0].cpu() for output in self.head(features))
            corner = torch.tensor([across.pixels.start, down.pixels.start] * 2)
            boxes = (boxes + corner) / torch.tensor([width, height] * 2)
            if mirrored:
                boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], dim=1)
            tile = torch.cat([torch.ones(1, len(boxes)), boxes.T]) * logits.sigmoid()
            cells[:, down.cells, across.cells] = tile.view(5, 2 * features.shape[2], -1)[:, down.own, across.own]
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


def boxes_in(looks: list[Tensor], width: int, height: int) -> tuple[Tensor, Tensor]:
    """The boxes that the mean of these looks gives, in pixels of the photo, and their confidences."""
    aligned = [interpolate(cells[None], looks[0].shape[1:], mode="bilinear")[0] for cells in looks]
    cells = torch.stack(aligned).mean(dim=0).flatten(1).T
    cells = cells[cells[:, 0] > LOWEST]
    boxes = (cells[:, 1:] / cells[:, :1]).clamp(0, 1) * torch.tensor([width, height] * 2)
    return one_for_each(boxes, cells[:, 0])


def one_for_each(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each product's best box, moved to the mean of those that agree with it. Drop parts of a surer product."""
    best = scores.topk(min(len(scores), 30_000)).indices
    boxes, scores = boxes[best], scores[best]
    kept = nms(boxes, scores, SAME_BOX)[:3000]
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


def load_detector(path: Path, device: str | None = None) -> Detector:
    content = read_file(path, "detector", VERSION)
    with refusing_damage(path, "detector"):
        backbone = unpack_backbone(content).to(choose_device(device))
        head = new_head(backbone).requires_grad_(False)
        head.load_state_dict(content["head"])
        return Detector(backbone, head, content["confidence"])

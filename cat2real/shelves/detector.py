"""Finding the products in a photo of any size, and the detector's file."""

import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, box_iou, clip_boxes_to_image, nms

from cat2real.data.decoding import decode, read_header
from cat2real.data.images import Source, origin_of
from cat2real.data.pictures import Box
from cat2real.errors import UserError
from cat2real.model.backbones import Backbone, pack_backbone, unpack_backbone
from cat2real.model.devices import choose_device
from cat2real.model.files import Record, read_file, save_file
from cat2real.shelves.network import Head, patch_features

VERSION = 1
CONFIDENCE = 0.5  # chosen on the training and validation photos of drinks shelves
FIRST_LOOK, SHORTER_SIDE = 400_000, 420  # the pixels of a first look, and the least height of a panorama in it
MOST_PIXELS = 6_000_000  # of any look
PACK_SIZE, GOOD_SIZES = 52, (32, 110)  # pixels: where a second look puts the products, if the first had them outside
TILE, OVERLAP = 840, 224  # attention is quadratic, so a larger look is taken in tiles
SAME_BOX, WITHIN = 0.4, 0.75  # the IoU of two boxes on one product; the share of a part that lies in its whole


class Found(NamedTuple):
    box: Box
    confidence: float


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

        def look(scale: float) -> tuple[Tensor, Tensor]:
            size = [max(2, round(side * min(scale, largest) / self.patch)) * self.patch for side in (width, height)]
            photo = origin if isinstance(origin, Image.Image) else decode(origin, max(size))
            return self.look(np.array(photo.resize((size[0], size[1]), Image.Resampling.BICUBIC, reducing_gap=3)))

        scale = min(largest, max(math.sqrt(FIRST_LOOK / (width * height)), SHORTER_SIDE / min(width, height)))
        boxes, scores = look(scale)
        sizes = box_area(boxes[scores > 0.8 * CONFIDENCE] * torch.tensor([width, height] * 2) * scale).sqrt()
        typical = float(sizes.median()) if len(sizes) else PACK_SIZE
        if typical > GOOD_SIZES[1] or (typical < GOOD_SIZES[0] and len(sizes) >= 20):  # a few specks are no reason
            boxes, scores = look(scale * np.clip(PACK_SIZE / typical, 0.4, 3))
        kept = scores >= (self.confidence if confidence is None else confidence)
        corners = (boxes[kept] * torch.tensor([width, height] * 2)).round().tolist()
        found = (Found(tuple(box), round(score, 4)) for box, score in zip(corners, scores[kept].tolist(), strict=True))
        return [item for item in found if min(item.box[2] - item.box[0], item.box[3] - item.box[1]) >= 2]

    @torch.no_grad()
    def look(self, pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        """Boxes in fractions of the photo, and their confidences."""
        height, width = pixels.shape[:2]
        boxes, scores = [], []
        for (top, bottom, *rows), (left, right, *columns) in product(self.tiles(height), self.tiles(width)):
            features = patch_features(self.backbone, torch.from_numpy(pixels[None, top:bottom, left:right].copy()))
            logits, proposed = (output[0].cpu() for output in self.head(features))
            x, y = (self.head.centres(features).cpu() + torch.tensor([left, top])).T
            own = (logits.sigmoid() > 0.05) & (rows[0] <= y) & (y < rows[1]) & (columns[0] <= x) & (x < columns[1])
            boxes.append(proposed[own] + torch.tensor([left, top] * 2))
            scores.append(logits[own].sigmoid())
        merged, confidences = one_for_each(clip_boxes_to_image(torch.cat(boxes), (height, width)), torch.cat(scores))
        return merged / torch.tensor([width, height] * 2), confidences

    def tiles(self, length: int) -> list[tuple[int, int, float, float]]:
        """Along one side: where each tile starts and stops, and the stretch for which it answers."""
        count = max(1, math.ceil((length - OVERLAP) / (TILE - OVERLAP)))
        edges = np.linspace(0, length, count + 1)
        return [
            (
                max(0, round((first - OVERLAP / 2) / self.patch) * self.patch),
                min(length, round((last + OVERLAP / 2) / self.patch) * self.patch),
                first,
                last,
            )
            for first, last in zip(edges, edges[1:], strict=False)
        ]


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
    content = pack_backbone(detector.backbone, path.parent) | {"head": head, "confidence": detector.confidence}
    save_file(path, "detector", VERSION, record | content)


def load_detector(path: Path, device: str | None = None) -> Detector:
    content = read_file(path, "detector", VERSION)
    try:
        backbone = unpack_backbone(content).to(choose_device(device))
        head = new_head(backbone).requires_grad_(False)
        head.load_state_dict(content["head"])
        return Detector(backbone, head, content["confidence"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is a damaged detector ({error!r:.80}): copy or train it again") from None

"""The detector's network: a small head on a frozen backbone's patches, and its loss.

For each cell of a grid twice as fine as the patches, the head says how near the cell is to the centre of a
product, and how far that product's four sides are. It says the same for the gaps, and whether the cell is on a rail.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm
from torchvision.ops import box_area, generalized_box_iou_loss

from cat2real.model.backbones import Backbone
from cat2real.model.devices import mixed_precision

WIDTH, FINE_WIDTH = 128, 64
SPREAD = 0.2  # of a product's width and height: the deviation of the bump at its centre


def taps_of(backbone: Backbone) -> list[int]:
    return [len(backbone.blocks) * quarters // 4 for quarters in (1, 2, 3)]


@torch.no_grad()
def patch_features(backbone: Backbone, pixels: Tensor) -> Tensor:
    """uint8 [images, height, width, 3] -> [images, 3 * hidden, rows, columns], from three heights of the backbone."""
    pixels, patch = pixels.to(backbone.mean.device), backbone.model.config.patch_size
    rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
    taps = [0, *taps_of(backbone)]
    with mixed_precision(pixels.device):
        tokens, found = backbone.patches(pixels), []
        for start, stop in zip(taps, taps[1:], strict=False):
            tokens = backbone.through(tokens, start, stop, pixels.shape[1:3])
            found.append(layer_norm(tokens[:, -rows * columns :].float(), tokens.shape[-1:]))
    return torch.cat(found, dim=2).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def convolution(inputs: int, outputs: int, dilation: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.GELU())


class Boxes(NamedTuple):
    logits: Tensor  # [images, cells]
    corners: Tensor  # [images, cells, 4], in pixels


class Seen(NamedTuple):
    products: Boxes
    gaps: Boxes
    rails: Tensor  # logits [images, cells]


class Head(nn.Module):
    def __init__(self, features: int, patch: int) -> None:
        super().__init__()
        self.stride = patch / 2
        self.project = nn.Sequential(nn.Conv2d(features, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH), nn.GELU())
        self.context = nn.ModuleList(convolution(WIDTH, WIDTH, dilation) for dilation in (1, 2, 4))
        self.finer = nn.Sequential(nn.Conv2d(WIDTH, 4 * FINE_WIDTH, 1), nn.PixelShuffle(2), nn.GELU())
        self.refine = convolution(FINE_WIDTH, FINE_WIDTH)
        self.answer = nn.Conv2d(FINE_WIDTH, 11, 1)
        self.answer.bias = nn.Parameter(torch.tensor([-2.0, 1, 1, 1, 1, -3, 1.5, 1.5, 1.5, 1.5, -2]))

    def forward(self, features: Tensor) -> Seen:
        x = self.project(features)
        for layer in self.context:
            x = x + layer(x)
        output = self.answer(self.refine(self.finer(x))).flatten(2).mT
        centres = self.centres(features)
        return Seen(self.boxes(output[..., :5], centres), self.boxes(output[..., 5:10], centres), output[..., 10])

    def boxes(self, output: Tensor, centres: Tensor) -> Boxes:
        distances = output[..., 1:].clamp(max=6).exp() * self.stride
        return Boxes(output[..., 0], torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1))

    def centres(self, features: Tensor) -> Tensor:
        """[cells, 2]: each cell's x and y."""
        rows, columns = (torch.arange(2 * side, device=features.device) for side in features.shape[2:])
        return (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * self.stride


def detection_loss(found: Boxes, centres: Tensor, truths: Sequence[Tensor], known: Sequence[Tensor | None]) -> Tensor:
    """A focal loss towards a bump on each product, and the GIoU of the boxes under it.

    Where a photo has `known` boxes, a cell outside them may show a product that nobody has boxed, and does not count.
    """
    total = found.logits.new_zeros(())
    for own_logits, own_boxes, truth, regions in zip(*found, truths, known, strict=True):
        target = torch.zeros_like(own_logits)
        counts = torch.ones_like(target) if regions is None else is_within(centres, regions).float()
        if len(truth):
            offsets = (centres[:, None] - (truth[:, :2] + truth[:, 2:]) / 2) / (truth[:, 2:] - truth[:, :2])
            bumps = torch.exp(-offsets.square().sum(dim=-1) / (2 * SPREAD**2))  # [cells, products]
            target, product = (bumps / bumps.amax(dim=0).clamp(min=0.3)).max(dim=1)
            # A product counts about the same whether it covers ten cells or a thousand.
            by_size = (48**2 / box_area(truth)[product]).clamp(0.1, 4) ** 0.75
            counts = torch.where(is_within(centres, truth), by_size, counts)
            near = target > 0.2
            misfit = generalized_box_iou_loss(own_boxes[near], truth[product[near]])
            total = total + (misfit * (target * counts)[near]).sum()
        surprise = binary_cross_entropy_with_logits(own_logits, target, reduction="none")
        total = total + (counts * surprise * (own_logits.sigmoid() - target).square()).sum()
    return 20 * total / found.logits.numel()


def is_within(points: Tensor, boxes: Tensor) -> Tensor:
    return ((points[:, None] > boxes[:, :2]) & (points[:, None] < boxes[:, 2:])).all(dim=-1).any(dim=1)

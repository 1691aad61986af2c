"""In which numbers the frozen blocks compute. A speed-up: skip it at first.

The weights stay as they are, and cheaper copies of the blocks run in their place. So a model has one
fingerprint in every arithmetic, and an index that one machine has made serves on another.
"""

import copy
import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn
from torch.nn.functional import normalize

from cat2real.data.images import pad_to_square
from cat2real.errors import UserError
from cat2real.model.backbones import Backbone
from cat2real.model.devices import describe_device, has_bf16

NARROWEST = 512  # in a narrower network, converting the numbers costs most of what it saves
MIXED = 32  # channels that are rotated into each other, which spreads an outlier over all of them
LARGEST_WEIGHT = 63  # AVX2 adds two products of 8 bits in 16, so the weights can have only 7
LARGEST_INPUT, ZERO = 127, 128


def cheapest(backbone: Backbone, frozen: int) -> str:
    """On a processor, blocks that train get exact inputs, so that the paper's recipe is the same on every machine."""
    device, has = backbone.mean.device, torch.cpu.get_capabilities()
    if has_bf16(device):
        return "bf16"
    if device.type != "cpu" or frozen < len(backbone.blocks) or backbone.model.config.hidden_size < NARROWEST:
        return "fp32"
    if has.get("avx512_bf16") or has.get("amx_bf16"):
        return "bf16"
    return "int8" if has.get("avx2") else "fp32"


@torch.no_grad()
def use_arithmetic(backbone: Backbone, name: str, frozen: int) -> None:
    """For the first `frozen` blocks. `name` is auto, fp32, bf16 or int8."""
    name, on_cpu = cheapest(backbone, frozen) if name == "auto" else name, backbone.mean.device.type == "cpu"
    if name == "int8" and not (on_cpu and torch.cpu.get_capabilities().get("avx2")):
        raise UserError("int8 needs --device cpu, on an x86 processor with AVX2: use --arithmetic auto")
    backbone.running, backbone.arithmetic = backbone.blocks, name
    if name == "fp32" or not frozen:
        return
    blocks = nn.ModuleList(backbone.blocks[:frozen])
    # torch computes the exact GELU five times as fast as its approximation, and they differ by less than we round.
    instead: dict[int, nn.Module] = {id(part): nn.GELU() for part in blocks.modules() if is_approximate_gelu(part)}
    if name == "int8":
        instead |= calibrated_layers(backbone, blocks)
    copies = copy.deepcopy(blocks, instead)
    copies.to(torch.bfloat16 if name == "bf16" else torch.float32)
    backbone.running = [*copies, *backbone.blocks[frozen:]]


def describe_running(backbone: Backbone) -> str:
    return f"{describe_device(backbone.mean.device)}, in {backbone.arithmetic}"


def remembered(name: str | None) -> str:
    """What a checkpoint or an index keeps of --arithmetic. The next machine may lack this one's instructions."""
    return "fp32" if name == "fp32" else "auto"


def is_approximate_gelu(part: nn.Module) -> bool:
    return type(part).__name__ == "GELUTanh"


def calibrated_layers(backbone: Backbone, blocks: nn.ModuleList) -> dict[int, nn.Module]:
    """The 8-bit form of each linear layer, by the layer's id."""
    made: dict[int, nn.Module] = {}

    def make(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        made[id(layer)] = Int8Linear(layer, inputs[0])

    hooks = [part.register_forward_pre_hook(make) for part in blocks.modules() if isinstance(part, nn.Linear)]
    backbone.through(backbone.patches(drawn_packs(backbone.size)), 0, len(blocks))
    for hook in hooks:
        hook.remove()
    return made


def drawn_packs(size: int) -> Tensor:
    """Pictures to calibrate on. They are drawn, so that every machine has the same ones and needs no data."""
    rng, pictures = np.random.default_rng(0), []
    for width, blur in ((1.0, 0), (0.5, 0.7), (0.8, 1.4)):
        image = Image.new("RGB", (round(width * size), size), tuple(rng.integers(0, 256, 3)))
        pen = ImageDraw.Draw(image)
        for _ in range(20):
            for shape in (pen.ellipse, pen.rectangle):
                (x, y), reach = rng.integers(0, size, 2), size * rng.random() ** 3 / 2
                shape((x - reach, y - reach, x + reach, y + reach / 2), fill=tuple(rng.integers(0, 256, 3)))
            pen.text((x / 2, y), "Fresh 1.5 L", fill=tuple(rng.integers(0, 256, 3)), font_size=8 + reach / 2)
        pictures.append(pad_to_square(image.filter(ImageFilter.GaussianBlur(blur)), size))
    return torch.from_numpy(np.array(pictures))


class Int8Linear(nn.Module):
    """A linear layer in 8-bit integers. `seen` is what the layer was given for a few pictures.

    A few channels of a transformer are hundreds of times larger than the rest, and plain rounding would erase the
    others. So the input is centred, its channels are evened out and mixed, and the weights undo all three.
    Each token is rounded on a scale of its own, so an image's vector does not depend on the rest of its batch.
    """

    def __init__(self, layer: nn.Linear, seen: Tensor) -> None:
        super().__init__()
        seen, weight = seen.flatten(0, -2), layer.weight.detach()
        centre = seen.median(dim=0).values
        spread = normalize(seen - centre).norm(dim=0)
        evening = ((spread + 0.3 * spread.mean() + 1e-8) / (weight.norm(dim=0) + 1e-8)).sqrt()
        self.factor, self.offset = 1 / evening, -centre / evening
        self.bias = weight @ centre + (0 if layer.bias is None else layer.bias.detach())
        self.rotation = hadamard(math.gcd(MIXED, layer.in_features))

        weight = self.mixed(weight * evening)
        self.scales = weight.abs().amax(dim=1).clamp(min=1e-12) / LARGEST_WEIGHT
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.packed = torch.ops.onednn.qlinear_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)

    def mixed(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = self.mixed(torch.addcmul(self.offset, inputs.flatten(0, -2), self.factor))
        largest = torch.maximum(tokens.amax(dim=1, keepdim=True), -tokens.amin(dim=1, keepdim=True))
        step = largest.clamp(min=1e-12) / LARGEST_INPUT
        rounded = tokens.mul_(1 / step).add_(ZERO + 0.5).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, products, step, out=products).view(*inputs.shape[:-1], -1)


def hadamard(size: int) -> Tensor:
    """The rotation in which every output takes an equal share of every input. `size` is a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5

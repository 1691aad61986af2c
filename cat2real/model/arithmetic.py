"""In which numbers the frozen blocks compute. A speed-up: skip it at first.

The weights stay as they are, and cheaper copies of the blocks run in their place. So a model has one
fingerprint in every arithmetic, and an index that one machine has made serves on another.
"""

import copy

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from cat2real.data.images import pad_to_square
from cat2real.errors import UserError
from cat2real.model.backbones import Backbone
from cat2real.model.devices import describe_device, has_bf16
from cat2real.model.int8 import Int8Linear

NARROWEST = 512  # in a narrower network, converting the numbers costs most of what it saves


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

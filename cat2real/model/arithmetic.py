"""In which numbers the frozen blocks compute. A speed-up: skip it at first.

The weights stay as they are, and cheaper copies of the blocks run in their place. So a model has one
fingerprint in every arithmetic, and an index that one machine has made serves on another.
"""

import copy
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from cat2real.data.images import pad_to_square
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.backbones import Backbone
from cat2real.model.cache import Cache
from cat2real.model.devices import describe_device, has_bf16
from cat2real.model.encoder import fingerprint
from cat2real.sources import PIXELS_TO_VECTORS, package_fingerprint

NARROWEST, NARROWEST_DETECTOR = 512, 384  # in a narrower network, converting the numbers costs most of what it saves
COMPILED_GB = 1


def cheapest(backbone: Backbone, trains: bool = False, detects: bool = False) -> str:
    """On a processor, blocks that train get exact inputs, so that the paper's recipe is the same on every machine.

    A detector's looks differ in size, and int8 saves it little unless it is compiled anew for each.
    """
    device, has = backbone.mean.device, torch.cpu.get_capabilities()
    if has_bf16(device):
        return "bf16"
    is_narrow = backbone.model.config.hidden_size < (NARROWEST_DETECTOR if detects else NARROWEST)
    if device.type != "cpu" or trains or is_narrow:
        return "fp32"
    if has.get("avx2") and not detects:
        if find_spec("openvino"):
            return "int8"
        note('this would run faster after pip install ".[fast]" in the checkout')
    return "bf16" if has.get("avx512_bf16") or has.get("amx_bf16") else "fp32"


@torch.no_grad()
def use_arithmetic(backbone: Backbone, name: str, frozen: int) -> None:
    """For the first `frozen` blocks. `name` is auto, fp32, bf16 or int8."""
    name = cheapest(backbone, frozen < len(backbone.blocks)) if name == "auto" else name
    if name == "int8" and not (backbone.mean.device.type == "cpu" and torch.cpu.get_capabilities().get("avx2")):
        raise UserError("int8 needs --device cpu, on an x86 processor with AVX2: use --arithmetic auto")
    backbone.running, backbone.arithmetic = backbone.blocks, name
    if name == "fp32" or not frozen:
        return
    if name == "int8":  # DINOv2's last block has little to do
        copies = in_int8(backbone, min(frozen, len(backbone.blocks) - backbone.kind.startswith("dinov2")))
    else:
        copies = in_bf16(nn.ModuleList(backbone.blocks[:frozen]))
    backbone.running = [*copies, *backbone.blocks[len(copies) :]]


def in_bf16(blocks: nn.ModuleList) -> list[nn.Module]:
    """torch computes the exact GELU five times as fast as its approximation, and they differ by less than we round."""
    instead = {id(part): nn.GELU() for part in blocks.modules() if type(part).__name__ == "GELUTanh"}
    return list(copy.deepcopy(blocks, instead).to(torch.bfloat16))


def in_int8(backbone: Backbone, count: int) -> list[nn.Module]:
    """The first blocks, as an earlier command has compiled them if there was one."""
    from cat2real.model import int8

    blocks, pictures = nn.ModuleList(backbone.blocks[:count]), backbone.patches(drawn_packs(backbone.size))
    heads = backbone.model.config.num_attention_heads
    shape = int8.Shape(pictures.shape[1], heads, backbone.kind == "dinov3_vit")
    machine = [int8.openvino().__version__, dict(torch.cpu.get_capabilities()), package_fingerprint(PIXELS_TO_VECTORS)]
    about = [shape, backbone.architecture(), backbone.preprocessing, machine]
    cache = Cache(fingerprint([*backbone.parameters(), *backbone.buffers()], about), COMPILED_GB, "compiled")
    kept = [content for i in range(count) if (content := cache.get(str(i))) is not None]
    if len(kept) == count:
        return [int8.unpacked(content) for content in kept]

    seen: dict[nn.Module, Tensor] = {}
    layers = (part for part in blocks.modules() if isinstance(part, nn.Linear))
    hooks = [layer.register_forward_pre_hook(lambda layer, inputs: seen.update({layer: inputs[0]})) for layer in layers]
    backbone.through(pictures, 0, count)
    for hook in hooks:
        hook.remove()
    backgrounds = [None] * count if backbone.background is None else backbone.background
    compiled = [int8.compile_block(block, seen, shape, backgrounds[i]) for i, block in enumerate(blocks)]
    for i, block in enumerate(compiled):
        cache.put(str(i), int8.packed(block))
    return [*compiled]


def describe_running(backbone: Backbone) -> str:
    return f"{describe_device(backbone.mean.device)}, in {backbone.arithmetic}"


def remembered(name: str | None) -> str:
    """What a checkpoint or an index keeps of --arithmetic. The next machine may lack this one's instructions."""
    return "fp32" if name == "fp32" else "auto"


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

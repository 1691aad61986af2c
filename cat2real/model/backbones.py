"""A pretrained DINOv2, DINOv3, CLIP or SigLIP, taken apart into patches, blocks and head."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import image_utils
from transformers.image_processing_base import ImageProcessingMixin

from cat2real.data.margins import Trim
from cat2real.errors import UserError
from cat2real.extensions.focus import Focus, chosen_tokens
from cat2real.model.hub import from_hub, pretrained, read_config
from cat2real.model.shortcuts import class_token_through, pool_with_probe


class Family(NamedTuple):
    model: str  # the transformers class
    blocks: str  # where it keeps the transformer blocks
    head: tuple[str, ...]  # what follows them
    colours: tuple[list[float], list[float]]  # mean and deviation, for a folder that gives none


IMAGENET = image_utils.IMAGENET_DEFAULT_MEAN, image_utils.IMAGENET_DEFAULT_STD
FAMILIES = {
    "dinov2": Family("Dinov2Model", "encoder.layer", ("layernorm",), IMAGENET),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", "encoder.layer", ("layernorm",), IMAGENET),
    "dinov3_vit": Family("DINOv3ViTModel", "model.layer", ("norm",), IMAGENET),
    "clip_vision_model": Family(
        "CLIPVisionModelWithProjection",
        "vision_model.encoder.layers",
        ("vision_model.post_layernorm", "visual_projection"),
        (image_utils.OPENAI_CLIP_MEAN, image_utils.OPENAI_CLIP_STD),
    ),
    "siglip_vision_model": Family(
        "SiglipVisionModel", "encoder.layers", ("post_layernorm", "head"), ([0.5] * 3, [0.5] * 3)
    ),
}
NOT_ARCHITECTURE = ("_name_or_path", "transformers_version", "dtype")


class Backbone(nn.Module):
    """It stays in evaluation mode: training mode would only add dropout and DINOv3's random rotary scaling."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: Any, size: int, mean: list[float], std: list[float], trim: Trim, focus: Focus | None = None
    ) -> None:
        super().__init__()
        self.model, self.kind, self.size, self.trim = model, model.config.model_type, size, trim
        self.colours, self.focus = {"mean": list(mean), "std": list(std)}, focus
        if focus:
            self.check_focus()
        self.blocks = list(model.get_submodule(FAMILIES[self.kind].blocks))
        self.running, self.arithmetic = self.blocks, "fp32"  # arithmetic.py puts cheaper copies here
        self.head = [model.get_submodule(name) for name in FAMILIES[self.kind].head]
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)
        self.eval().requires_grad_(False)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The arguments that make this backbone again."""
        return {"size": self.size, **self.colours, "trim": self.trim} | ({"focus": self.focus} if self.focus else {})

    @property
    def side(self) -> int:
        """Of the input, in patches."""
        return self.size // self.model.config.patch_size

    def check_focus(self) -> None:
        needs, otherwise = "--patches, as in --preset fast, needs a SigLIP", "or train with --patches auto"
        if self.kind != "siglip_vision_model":
            raise UserError(f"{needs}: choose one with --backbone, {otherwise}")
        if self.size != (own := self.model.config.image_size):
            raise UserError(f"{needs} at its own size, and not {self.size}: pass --size {own}, {otherwise}")

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 [images, height, width, 3] -> the tokens that enter the first block."""
        if self.focus:
            return chosen_tokens(self, pixels, self.focus)
        x = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.kind.startswith("dino"):
            return self.model.embeddings(x)
        tower = getattr(self.model, "vision_model", self.model)
        tokens = tower.embeddings(x, interpolate_pos_encoding=x.shape[2:] != (self.model.config.image_size,) * 2)
        return tower.pre_layrnorm(tokens) if self.kind == "clip_vision_model" else tokens

    def through(self, tokens: Tensor, start: int, stop: int | None = None, shape: tuple[int, ...] = ()) -> Tensor:
        """Blocks `start` to `stop`. Past the last, DINO and CLIP have only their class token left."""
        angles = ()
        if self.kind == "dinov3_vit":
            blank = tokens.new_empty(0, 3, *(shape or (self.size, self.size)), dtype=torch.float32)
            angles = self.model.rotary_emb(blank)
        for block in self.running[start:stop]:
            tokens = tokens.to(next(block.parameters()).dtype)
            options: dict[str, Any] = {"attention_mask": None}
            if angles:
                options["position_embeddings"] = [part.to(tokens.dtype) for part in angles]
            if block is not self.running[-1] or self.kind == "siglip_vision_model":
                tokens = block(tokens, **options)
            elif self.kind.startswith("dinov2"):
                tokens = class_token_through(block, tokens)
            else:
                tokens = block(tokens, **options)[:, 0]
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        """What the last block gives -> unit vectors."""
        norm, *rest = self.head
        pooled = norm(tokens.float())
        for part in rest:
            pooled = pool_with_probe(part, pooled) if self.kind == "siglip_vision_model" else part(pooled)
        return normalize(pooled.float(), dim=-1)

    def architecture(self) -> dict[str, Any]:
        """The settings of config.json that can change a vector though the weights stay."""
        config = self.model.config.to_dict()
        plain = {name: value for name, value in config.items() if isinstance(value, int | float | str)}
        return {name: value for name, value in plain.items() if name not in NOT_ARCHITECTURE}


def load_backbone(name: str, size: int | None = None, trim: Trim = "plain") -> Backbone:
    """By hub name, or from a local folder."""
    config = read_config(name)
    vision = getattr(config, "vision_config", config)
    if vision.model_type not in FAMILIES:
        raise UserError(f"{name} is a {config.model_type} model: use DINOv2, DINOv3, CLIP or SigLIP")
    if config.model_type == "clip":
        vision.projection_dim = config.projection_dim
    size = check_size(vision, size)
    family = FAMILIES[vision.model_type]
    mean, std = family.colours
    if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
        processor = from_hub(ImageProcessingMixin.get_image_processor_dict, name)[0]
        mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    return Backbone(pretrained(getattr(transformers, family.model), name, config=vision), size, mean, std, trim)


def check_size(config: Any, size: int | None) -> int:
    """The input side. One that the patches do not tile would silently lose the image's edge."""
    native, patch = 224 if config.model_type.startswith("dino") else config.image_size, config.patch_size
    size = size or native
    if size % patch and (size != native or config.model_type.startswith("dino")):
        raise UserError(
            f"--size {size}: this backbone needs a multiple of {patch}, such as {max(1, size // patch) * patch}"
        )
    return size


def pack_backbone(backbone: Backbone, path: Path) -> dict[str, Any]:
    """For our file at `path`. Weights go under their hub names, which outlive transformers' names in memory."""
    folder, weights = path.with_name(f".parts-{path.name}"), dict[str, Tensor]()  # the temporary folder may be small
    try:
        backbone.model.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):
            weights |= safetensors.torch.load(file.read_bytes())  # not mapped: Windows could not delete the file
        config = json.loads((folder / "config.json").read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {path} ({error}): is the disk full?") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return {"config": config, "weights": weights, "preprocessing": backbone.preprocessing}


def unpack_backbone(content: dict[str, Any], size: int | None = None) -> Backbone:
    """The reverse. It takes the weights out of `content`."""
    family, config = FAMILIES[content["config"]["model_type"]], transformers.AutoConfig.for_model(**content["config"])
    preprocessing = content["preprocessing"] | ({"size": check_size(config, size)} if size else {})
    model = pretrained(getattr(transformers, family.model), None, config=config, state_dict=content.pop("weights"))
    return Backbone(model, **preprocessing)

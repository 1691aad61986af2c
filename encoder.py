"""From pixels to a unit vector, with a pretrained DINOv2, DINOv3, CLIP or SigLIP."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import image_utils
from transformers.image_processing_base import ImageProcessingMixin

import shortcuts
from cli import UserError
from correction import Correction
from middle import GRID, MiddleHead, to_regions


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


class Encoder(nn.Module):
    """vector = upper(lower(pixels)), where `lower` is the frozen part and `upper` trains.

    It stays in evaluation mode, so that an image always gives the same vector: training mode
    would only add dropout and DINOv3's random rotary scaling.
    """

    def __init__(self, model: Any, size: int, mean: list[float], std: list[float], trim: bool) -> None:
        super().__init__()
        self.model, self.kind = model, model.config.model_type
        self.size, self.trim = size, trim
        self.preprocessing = {"size": size, "mean": list(mean), "std": list(std), "trim": trim}
        self.device = default_device()
        self.blocks = list(model.get_submodule(FAMILIES[self.kind].blocks))
        self.head = [model.get_submodule(name) for name in FAMILIES[self.kind].head]
        self.cut = len(self.blocks)  # the blocks below it are frozen
        self.tuned = False  # whether anything trains; if not, `lower` is the whole network
        self.middle: MiddleHead | None = None
        self.correction: Correction | None = None
        self.mean, self.std = (255 * torch.tensor(c, device=self.device)[:, None, None] for c in (mean, std))
        if self.kind == "siglip_vision_model":
            shortcuts.single_probe(model.head.attention)
        else:
            shortcuts.class_token_only(self.blocks[-1])
        shortcuts.keep_freed_memory()
        self.to(self.device).eval().requires_grad_(False)

    def unfreeze(self, blocks: int | None, head: str = "whole") -> None:
        """Train the head and the top `blocks` blocks; None is the paper's upper half."""
        depth = len(self.blocks)
        if blocks is not None and blocks > depth:
            raise UserError(f"--train-blocks {blocks}: this backbone has {depth} blocks")
        self.cut, self.tuned = (depth // 2 if blocks is None else depth - blocks), True
        if not head.endswith("+middle"):
            self.middle = None
        elif not self.middle:
            self.middle = MiddleHead(self.model.config.hidden_size).to(self.device)
        self.model.middle = self.middle  # so that it is among the weights that train, and resume
        self.requires_grad_(False)
        for module in self.blocks[self.cut :] + self.heads():
            module.requires_grad_(True)
        if head != "whole" and self.kind == "siglip_vision_model":  # only where to look, and what to take
            for name, weights in nn.ModuleList(self.head).named_parameters():
                weights.requires_grad_("probe" in name or "in_proj" in name)

    def heads(self) -> list[nn.Module]:
        return [*self.head, self.middle] if self.middle else self.head

    def forward(self, pixels: Tensor, catalog: bool = False) -> Tensor:
        """uint8 [images, size, size, 3] -> float32 vectors of crops, or of catalog images."""
        return self.correct(self.upper(self.lower(pixels)), catalog)

    def correct(self, vectors: Tensor, catalog: bool) -> Tensor:
        """Only a finished model has a correction; see correction.py."""
        return self.correction(vectors, catalog) if self.correction else vectors

    def lower(self, pixels: Tensor) -> Tensor:
        x = (pixels.to(self.device).permute(0, 3, 1, 2).float() - self.mean) / self.std
        with torch.no_grad(), self.mixed_precision():
            if self.kind.startswith("dino"):
                tokens = self.model.embeddings(x)
            else:
                tower = getattr(self.model, "vision_model", self.model)
                resized = self.size != self.model.config.image_size
                tokens = tower.embeddings(x, interpolate_pos_encoding=resized)
                if self.kind == "clip_vision_model":
                    tokens = tower.pre_layrnorm(tokens)
            if self.middle:
                return self.regions_and_tokens(tokens)
            tokens = self.through(self.blocks[: self.cut], tokens)
            return tokens.float() if self.tuned else self.pool(tokens)

    def regions_and_tokens(self, tokens: Tensor) -> Tensor:
        """For middle.py: the patches halfway and two thirds up, if the frozen part reaches so far; then the tokens."""
        first, second = (min(len(self.blocks) * sixths // 6, self.cut) for sixths in (3, 4))
        halfway = self.through(self.blocks[:first], tokens)
        further = self.through(self.blocks[first:second], halfway)
        tokens = self.through(self.blocks[second : self.cut], further).float()
        regions = to_regions([halfway, further], self.size // self.model.config.patch_size)
        return torch.cat([regions, tokens.reshape(len(tokens), -1, tokens.shape[-1])], dim=1)

    def upper(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.device)
        with self.mixed_precision():
            if self.middle:
                regions, tokens = hidden[:, : GRID**2], hidden[:, GRID**2 :]
                return self.middle(regions, self.pool(self.through(self.blocks[self.cut :], tokens)).flatten(1))
            return self.pool(self.through(self.blocks[self.cut :], hidden)) if self.tuned else hidden

    def through(self, blocks: list[nn.Module], tokens: Tensor) -> Tensor:
        options: dict[str, Any] = {"attention_mask": None}
        if self.kind == "dinov3_vit":
            blank = tokens.new_empty(0, 3, self.size, self.size, dtype=torch.float32)
            options["position_embeddings"] = self.model.rotary_emb(blank)
        for block in blocks:
            tokens = block(tokens, **options)
            if block is self.blocks[-1] and self.kind != "siglip_vision_model":
                tokens = tokens[:, 0]  # the class token
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        for module in self.head:
            tokens = module(tokens)
        return normalize(tokens.float(), dim=-1)

    def mixed_precision(self) -> torch.autocast:
        """bf16 on GPUs that have it. Never fp16, in which DINOv3 overflows."""
        native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=native)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def fingerprint(self, frozen_part: bool = False) -> str:
        """Of the weights and preprocessing. Names are left out: transformers renames parameters."""
        weights = {*self.parameters(), *(self.correction.buffers() if self.correction else ())}
        if frozen_part and self.tuned:
            weights = set(self.parameters()) - set(nn.ModuleList(self.blocks[self.cut :] + self.heads()).parameters())
        return fingerprint(weights, [self.kind, self.preprocessing, *(["middle"] if self.middle else [])])


def fingerprint(tensors: Iterable[Tensor], details: object) -> str:
    parts = sorted(hashlib.sha256(t.detach().cpu().contiguous().numpy().data).hexdigest() for t in tensors)
    return hashlib.sha256(json.dumps([parts, details], sort_keys=True).encode()).hexdigest()[:32]


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def load_backbone(name: str, size: int | None = None, trim: bool = True) -> Encoder:
    """A pretrained model, by hub name or from a local folder."""
    config = from_hub(transformers.AutoConfig.from_pretrained, name, trust_remote_code=False)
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
    return Encoder(pretrained(getattr(transformers, family.model), name, config=vision), size, mean, std, trim)


def check_size(config: Any, size: int | None) -> int:
    """The input side. One that the patches do not tile would silently lose the image's edge."""
    native, patch = 224 if config.model_type.startswith("dino") else config.image_size, config.patch_size
    size = size or native
    if size % patch and (size != native or config.model_type.startswith("dino")):
        raise UserError(
            f"--size {size}: this backbone needs a multiple of {patch}, such as {max(1, size // patch) * patch}"
        )
    return size


def pretrained(model_class: Any, name: str | None, **options: Any) -> Any:
    """from_pretrained in float32, refusing to fill gaps with random weights."""
    model, report = from_hub(
        model_class.from_pretrained, name, dtype=torch.float32, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name or 'the checkpoint'} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def from_hub(load: Any, name: str | None, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return load(name, **options)
    except Exception as error:  # the hub client, safetensors and transformers each have their own
        reason = str(error).strip().partition("\n")[0][:200]
        if name is None or Path(name).exists():
            raise UserError(f"{name or 'the checkpoint'} is not a complete model: {reason}") from None
        raise UserError(
            f"cannot load {name} ({reason}). Check the name and the network. If the model is gated, as "
            f"DINOv3 is, accept its licence at https://huggingface.co/{name} and run `hf auth login`. "
            "A local folder with the model's files works too."
        ) from None

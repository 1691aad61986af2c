"""A pretrained DINOv2, DINOv3, CLIP or SigLIP, taken apart into patches, blocks and head."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize, scaled_dot_product_attention
from transformers import image_utils
from transformers.image_processing_base import ImageProcessingMixin

from cat2real.data.images.margins import Trim
from cat2real.errors import UserError
from cat2real.model.pruning import Pruning, chosen_tokens, through_with_background

GRID = 7  # regions along each side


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
NOTICES = {  # what must travel with weights that are derived from a backbone
    "dinov3_vit": "Built with DINOv3. These weights are derived from Meta's DINOv3, and may be used and passed on only "
    "under the DINOv3 License, a copy of which must go with them: "
    "https://ai.meta.com/resources/models-and-libraries/dinov3-license/"
}
NOT_ARCHITECTURE = ("_name_or_path", "transformers_version", "dtype")


class Backbone(nn.Module):
    """It stays in evaluation mode: training mode would only add dropout and DINOv3's random rotary scaling."""

    mean: Tensor
    std: Tensor
    background: Tensor | None  # stands in for the patches that pruning leaves out

    def __init__(
        self, model: Any, size: int, mean: list[float], std: list[float], trim: Any, focus: Pruning | None = None
    ) -> None:
        super().__init__()
        self.model, self.kind, self.size = model, model.config.model_type, size
        self.trim: Trim = "white" if trim is True else trim
        self.colours, self.pruning = {"mean": list(mean), "std": list(std)}, focus
        if self.pruning:
            self.check_pruning()
        self.blocks = list(model.get_submodule(FAMILIES[self.kind].blocks))
        self.running, self.arithmetic = self.blocks, "fp32"  # arithmetic.py puts cheaper copies here
        self.head = [model.get_submodule(name) for name in FAMILIES[self.kind].head]
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)
        self.register_buffer("background", None, persistent=False)
        self.eval().requires_grad_(False)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The arguments that make this backbone again, spelt as files and fingerprints have them."""
        stored = {"size": self.size, **self.colours, "trim": True if self.trim == "white" else self.trim}
        return stored | ({"focus": self.pruning} if self.pruning else {})

    @property
    def side(self) -> int:
        """Of the input, in patches."""
        return self.size // self.model.config.patch_size

    def check_pruning(self) -> None:
        needs, otherwise = "--patches, as in --preset fast, needs a SigLIP", "or train with --patches auto"
        if self.kind != "siglip_vision_model":
            raise UserError(f"{needs}: choose one with --backbone, {otherwise}")
        if self.size != (own := self.model.config.image_size):
            raise UserError(f"{needs} at its own size, and not {self.size}: pass --size {own}, {otherwise}")

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 [images, height, width, 3] -> the tokens that enter the first block."""
        if self.pruning:
            return chosen_tokens(self, pixels, self.pruning)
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
        for i, block in list(enumerate(self.running))[start:stop]:
            tokens = tokens.to(next(block.parameters(), tokens).dtype)
            options: dict[str, Any] = {"attention_mask": None}
            if angles:
                options["position_embeddings"] = [part.to(tokens.dtype) for part in angles]
            if self.background is not None and hasattr(block, "self_attn"):  # a compiled block has it built in
                tokens = through_with_background(block, tokens, self.background[i])
            elif block is not self.running[-1] or self.kind == "siglip_vision_model":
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
    content = {"config": config, "weights": weights, "preprocessing": backbone.preprocessing} | licence_of(backbone)
    return content if backbone.background is None else content | {"background": backbone.background.cpu()}


def licence_of(backbone: Backbone) -> dict[str, str]:
    return {"licence": NOTICES[backbone.kind]} if backbone.kind in NOTICES else {}


def unpack_backbone(content: dict[str, Any], size: int | None = None) -> Backbone:
    """The reverse. It takes the weights out of `content`. A `size` of 0 is the backbone's own."""
    family, config = FAMILIES[content["config"]["model_type"]], transformers.AutoConfig.for_model(**content["config"])
    preprocessing = content["preprocessing"] | ({} if size is None else {"size": check_size(config, size)})
    model = pretrained(getattr(transformers, family.model), None, config=config, state_dict=content.pop("weights"))
    backbone = Backbone(model, **preprocessing)
    backbone.background = content.pop("background", None)
    return backbone


# ---- What the further heads read: a block's patches, averaged down to a few regions to keep the cache small ----


def to_regions(outputs: list[Tensor], backbone: Any) -> Tensor:
    """[images, GRID², width]: the mean over some blocks' outputs, which end with the patches."""
    if pruning := backbone.pruning:  # its patches form no grid, but follow each other in reading order
        shares = even_shares(pruning["count"] - len(pruning["sinks"]), GRID**2)
    else:
        shares = torch.kron(*[even_shares(backbone.side, GRID)] * 2)
    patches = torch.stack([tokens[:, -shares.shape[1] :].float() for tokens in outputs])
    return shares.to(patches.device) @ layer_norm(patches, patches.shape[-1:]).mean(dim=0)


def even_shares(items: int, parts: int) -> Tensor:
    """[parts, items]: adaptive average pooling as a matrix. Apple's MPS pools only sizes that divide evenly."""
    bounds, places = torch.arange(parts + 1)[:, None] * items, torch.arange(items) * parts
    inside = ((places + parts > bounds[:-1]) & (places < bounds[1:])).float()
    return inside / inside.sum(dim=1, keepdim=True)


# ---- The top of two backbones, for less work. Each gives the vector and the gradient that transformers gives ----


def class_token_through(block: Any, tokens: Tensor) -> Tensor:
    """DINOv2 pools its class token. In the last block, the other tokens only serve as keys and values."""
    attention, normed = block.attention, block.norm1(tokens)
    query, keys, values = (
        projected.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projected in (attention.q_proj(normed[:, :1]), attention.k_proj(normed), attention.v_proj(normed))
    )
    attended = scaled_dot_product_attention(query, keys, values).flatten(1)
    token = tokens[:, 0] + block.layer_scale1(attention.o_proj(attended))
    return token + block.layer_scale2(block.mlp(block.norm2(token)))


def pool_with_probe(head: Any, tokens: Tensor) -> Tensor:
    """SigLIP pools with one learnt probe. Project the probe and the result, not every token."""
    attention = head.attention
    heads, width = attention.num_heads, attention.head_dim
    to_query, to_key, to_value = attention.in_proj_weight.view(3, heads, width, -1)
    query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, width)
    query = (to_query @ head.probe[0, 0] + query_bias) / width**0.5
    weights = (tokens @ torch.einsum("hw,hwd->dh", query, to_key)).mT.softmax(dim=-1)
    values = torch.einsum("bhd,hwd->bhw", weights @ tokens, to_value) + value_bias
    pooled = attention.out_proj(values.flatten(1))
    return pooled + head.mlp(head.layernorm(pooled))


# ---- Loading with transformers, with its many failures put as the user needs them ----


def pretrained(model_class: Any, name: str | None, **options: Any) -> Any:
    """from_pretrained in float32, refusing to fill gaps with random weights. It fetches no kernels from the hub."""
    model, report = from_hub(
        model_class.from_pretrained, name, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name or 'the checkpoint'} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def read_config(name: str) -> Any:
    return from_hub(transformers.AutoConfig.from_pretrained, name, trust_remote_code=False)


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

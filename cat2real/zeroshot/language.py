"""The text side of the second paper: prompts, a text encoder, and a captioner."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from cat2real.data.images import load_image, pad_to_square
from cat2real.data.pictures import Picture
from cat2real.data.tables.reading import read_text
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.model.backbones import from_hub, pretrained, read_config
from cat2real.model.cache import Cache
from cat2real.model.devices import choose_device
from cat2real.model.encoder import fingerprint
from cat2real.streams import batches

# The first is the "one prompt" of Table I.
TEMPLATES = [
    "a photo of {}.", "{}", "{} for sale.", "{} on a store shelf.", "{} in a supermarket.", "{} in a grocery aisle.",
    "{} on display in a shop.", "{} in a shopping basket.", "{} at the checkout.", "{} held in a hand.",
    "{} next to a price tag.", "{} among other groceries.", "{} stocked in rows.", "{} piled in a crate.",
    "{} in a store fridge.", "{} under shop lights.", "{} seen from above.", "{} seen from the side.",
    "{} seen from the front.", "{} at an angle.", "{} partly hidden.", "{} with glare on it.", "{} out of focus.",
    "{} in dim light.", "{} filling the frame.", "{} from a distance.", "a phone snapshot of {}.",
    "a shelf camera frame of {}.", "a tight crop around {}.", "a grainy shop picture of {}.", "a packshot of {}.",
    "a catalog picture of {}.", "a web shop listing for {}.", "a pack of {}.", "the packaging of {}.",
    "the label on {}.", "the front of a pack of {}.", "several items of {}.", "one item of {}.",
    "a retail product called {}.", "groceries: {}.", "a shopper picks up {}.", "a shelf full of {}.", "buy {} here.",
]  # fmt: skip


def read_templates(path: Path, code_page: str | None = None) -> list[str]:
    numbered = enumerate(read_text(path, code_page).splitlines(), 1)
    lines = [(number, line.strip()) for number, line in numbered if line.strip()]
    for number, line in lines or [(1, "")]:
        if "{}" not in line:
            raise UserError(f"{path}, line {number}: a template needs {{}} where the name goes")
    return [line for _, line in lines]


def class_names(ids: Sequence[str], names: dict[str, str]) -> list[str]:
    """The catalog's names. An id stands in if it is made of words, as a folder's name often is."""
    chosen = [names.get(product) or re.sub(r"[-_]+", " ", product) for product in ids]
    if nameless := [product for product in ids if product not in names and not re.search(r"[^\W\d_]", product)]:
        raise UserError(
            f"names are needed, and {len(nameless)} products have only a number, such as "
            f"{nameless[0]}: add a name column to catalog.csv"
        )
    return chosen


class TextEncoder:
    def __init__(self, name: str, cache_gb: float, device: str | None = None) -> None:
        kind = "checkpoint" if Path(name).is_file() else read_config(name).model_type
        if kind not in ("clip", "siglip"):
            raise UserError(f"{name} has no text encoder: use a whole CLIP or SigLIP model")
        self.model = pretrained(transformers.AutoModel, name).to(choose_device(device)).eval()
        self.scale = float(self.model.logit_scale.detach().exp())  # one over the temperature
        # SigLIP's own tokenizer class needs sentencepiece. It pools the last position of a padded text.
        loader = transformers.PreTrainedTokenizerFast if kind == "siglip" else transformers.AutoTokenizer
        self.tokenizer = from_hub(loader.from_pretrained, name)
        about = self.model.config.text_config.to_json_string()
        self.cache = Cache(fingerprint(self.model.parameters(), about), cache_gb) if cache_gb else None

    def tokens(self, texts: Sequence[str]) -> Tensor:
        length = self.model.config.text_config.max_position_embeddings
        return self.tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
        ).input_ids

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        rows = self.tokens(texts)
        keys = [fingerprint([row], "") for row in rows]
        found = {key: torch.from_numpy(v) for key in keys if self.cache and (v := self.cache.get(key)) is not None}
        todo = {key: row for key, row in zip(keys, rows, strict=True) if key not in found}
        for batch in batches(progress(todo, "text", "text"), 32):
            output = self.model.get_text_features(torch.stack([todo[key] for key in batch]).to(self.model.device))
            for key, vector in zip(batch, normalize(output.pooler_output).cpu(), strict=True):
                found[key] = vector
                if self.cache:
                    self.cache.put(key, vector.numpy())
        return torch.stack([found[key] for key in keys])

    def note_lookalikes(self, names: Sequence[str]) -> None:
        """SigLIP drops punctuation, so that "1.5L" and "15l" are one text."""
        first: dict[tuple[int, ...], int] = {}
        for i, row in enumerate(self.tokens(names).tolist()):
            if (j := first.setdefault(tuple(row), i)) != i:
                note(f"the model reads {names[i]!r} and {names[j]!r} as the same name")


@torch.no_grad()
def caption_images(name: str, pictures: Sequence[Picture], device: str | None = None) -> list[str]:
    """One caption for each picture, from BLIP or BLIP-2."""
    kind = read_config(name).model_type
    classes = {"blip": "BlipForConditionalGeneration", "blip-2": "Blip2ForConditionalGeneration"}
    if kind not in classes:
        raise UserError(f"{name} is a {kind} model: --captioner takes BLIP or BLIP-2")
    model = pretrained(getattr(transformers, classes[kind]), name).to(choose_device(device)).eval()
    processor = from_hub(transformers.AutoProcessor.from_pretrained, name)
    size, captions = model.config.vision_config.image_size, []
    for batch in batches(progress(pictures, "captions", "image"), 8):
        images = [pad_to_square(load_image(picture, size), size) for picture in batch]
        pixels = processor.image_processor(images, return_tensors="pt").pixel_values.to(model.device)
        captions += processor.batch_decode(
            model.generate(pixel_values=pixels, max_new_tokens=30), skip_special_tokens=True
        )
    return [caption.strip() for caption in captions]

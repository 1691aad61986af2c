"""Tiny random models, tiny data folders, and ways to run the commands on them."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import common
import evaluate
from cat2real.evaluation.scores import as_hits
from cat2real.model.checkpoints import load_model
from cat2real.training.setup import trainable_encoder
from experiments.stages import prepared

ROOT = Path(__file__).parent.parent
FAMILIES = ["dinov2", "registers", "dinov3", "clip", "siglip"]
SMALL = dict(hidden_size=32, num_hidden_layers=4, num_attention_heads=2)
VISION = dict(SMALL, image_size=32, patch_size=8, intermediate_size=64)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", "product", *"012345"]
TEXT = dict(SMALL, vocab_size=len(WORDS), intermediate_size=64, max_position_embeddings=48)
TEXT |= dict(pad_token_id=0, bos_token_id=2, eos_token_id=3)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A [SEP]", special_tokens=[("[SEP]", 3)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", eos_token="[SEP]")


def make_model(family, folder, seed=0):
    torch.manual_seed(seed)
    model = {
        "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**SMALL, image_size=32, patch_size=8)),
        "registers": lambda: tf.Dinov2WithRegistersModel(
            tf.Dinov2WithRegistersConfig(**SMALL, image_size=32, patch_size=8)
        ),
        "dinov3": lambda: tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**VISION, num_register_tokens=2, pos_embed_rescale=2.0)),
        "clip": lambda: tf.CLIPModel(tf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=24)),
        "siglip": lambda: tf.SiglipModel(tf.SiglipConfig(text_config=TEXT, vision_config=VISION)),
    }[family]()
    with torch.no_grad():  # biases start at zero, which would hide a mistake with one
        for weights in model.parameters():
            weights += 0.03 * torch.randn_like(weights)
    model.save_pretrained(folder)
    tf.BitImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4]).save_pretrained(folder)
    if family in ("clip", "siglip"):
        tokenizer().save_pretrained(folder)
    return folder


def pattern(seed, noise=0, grain=0):
    """Four coloured squares. The same seed with some noise makes a crop of that packshot."""
    colours = np.random.default_rng(seed).uniform(0, 235, (2, 2, 3)).repeat(16, 0).repeat(16, 1)
    return Image.fromarray(
        (colours + np.random.default_rng(grain).normal(0, noise, colours.shape)).clip(0, 240).astype(np.uint8)
    )


def make_data(root, products=6, splits=("train",) * 6 + ("val",) * 2 + ("test",) * 2):
    """Products p0, p1, ... in two categories, each with a front and a side. Odd crops show the side."""
    (root / "images").mkdir(parents=True)
    catalog, queries = [["product_id", "image", "category", "name"]], [["image", "product_id", "split"]]
    for p in range(products):
        for v, view in enumerate(["front", "side"]):
            pattern(2 * p + v).save(root / f"images/p{p}-{view}.png")
            catalog.append([f"p{p}", f"images/p{p}-{view}.png", "xy"[p % 2], f"product {p}"])
        for i, split in enumerate(splits):
            pattern(2 * p + i % 2, 12, 1000 * p + i).save(root / f"images/p{p}-{i}.png")
            queries.append([f"images/p{p}-{i}.png", f"p{p}", split])
    write_csv(root / "catalog.csv", catalog)
    write_csv(root / "queries.csv", queries)
    return root


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def edit_csv(path, change):
    rows = change(read_csv(path))
    write_csv(path, [list(rows[0]), *(row.values() for row in rows)])


def call(script, *args):
    """A script's real main, in this process."""
    __import__(script).main([str(arg) for arg in args])


def command(script, *args):
    return [sys.executable, str(ROOT / f"{script}.py"), *map(str, args)]


def shell(*args, **options):
    return subprocess.run([str(arg) for arg in args], capture_output=True, text=True, timeout=280, **options)


def weights(path):
    return torch.load(path, weights_only=True)["weights"]


def stage1_flags(model, data, out):
    return ["--backbone", model, "--size", 32, "--data", data, "--out", out, "--batch", 8, "--base-rate", 0.01]


start = prepared


def encoder_of(model, blocks=None, head="whole", size=32):
    """As a stage would set it up."""
    return trainable_encoder(load_model(str(model), size).encoder, common.freeze_lower_half, blocks, head)


def hits_of(ranked, labels):
    return as_hits(*evaluate.score(ranked, labels))


def without_val(data):
    """So that a stage keeps its last weights."""
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["split"] != "val"])


def torchrun(script, *args):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return shell(*launch, "--nproc-per-node", 2, ROOT / f"{script}.py", *args, env=os.environ | loopback)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shelf_of(seeds, columns=3):
    """The patterns side by side on a dark ground, and their boxes."""
    boxes = [(8 + i % columns * 72, 8 + i // columns * 48) for i in range(len(seeds))]
    shelf = Image.new("RGB", (8 + 72 * columns, boxes[-1][1] + 44), (40, 30, 90))
    for seed, corner in zip(seeds, boxes, strict=True):
        shelf.paste(pattern(seed), corner)
    return shelf, [(x, y, x + 32, y + 32) for x, y in boxes]


class Shop:
    """A data folder, a checkpoint and an index, side by side."""

    def __init__(self, folder, data, capsys):
        self.folder, self.data, self.capsys, self.file = folder, data, capsys, folder / "index.sqlite"

    def index(self, *flags):
        self.capsys.readouterr()
        call("recognize", "index", "--ckpt", self.folder / "enc.pt", "--data", self.data, "--index", self.file, *flags)
        out, self.messages = self.capsys.readouterr()
        return {name: int(count) for name, count in (line.split(": ") for line in out.splitlines()) if count != "0"}

    def predict(self, *flags):
        flags = [self.data / f"images/{f}.png" if isinstance(f, str) and f[0] == "p" else f for f in flags]
        call("recognize", "predict", "--index", self.file, *flags, "--out", self.folder / "out.csv")
        self.messages = self.capsys.readouterr().err
        return read_csv(self.folder / "out.csv")

    def answers(self, *flags):
        return [row["product_id"] for row in self.predict(*flags)]

    def calibrate(self):
        more = make_data(self.folder / "more", splits=["test"] * 10 + ["val"] * 10)
        call("recognize", "calibrate", "--index", self.file, "--data", more, "--precision", 0.97)

    def edit(self, change):
        edit_csv(self.data / "catalog.csv", change)

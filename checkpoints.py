"""The enc*.pt format, and the MODEL flags that name a checkpoint or a frozen backbone."""

import argparse
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from cli import UserError, positive, whole_file
from correction import Correction
from encoder import FAMILIES, Encoder, check_size, load_backbone, pretrained

VERSION = 2  # 2 may have a middle head; a file without one is written as 1
Record = dict[str, Any]  # all that a checkpoint holds besides the weights; docs/formats.md lists it


def save_checkpoint(path: Path, encoder: Encoder, record: Record) -> None:
    """Weights are stored under their hub names, which outlive transformers' names in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        backbone = {name: w for name, w in encoder.model.state_dict().items() if not name.startswith("middle.")}
        encoder.model.save_pretrained(folder, state_dict=backbone)
        weights = {name: w for file in Path(folder).glob("*.safetensors") for name, w in load_file(file).items()}
        config = json.loads(Path(folder, "config.json").read_text())
        if encoder.middle:
            record = record | {
                "middle": {name: w.cpu() for name, w in encoder.middle.state_dict().items()},
                "version": 2,
            }
        if encoder.correction:
            record = record | {"correction": {name: t.cpu() for name, t in encoder.correction.named_buffers()}}
        save_file(
            path, "checkpoint", record | dict(config=config, weights=weights, preprocessing=encoder.preprocessing)
        )


def load_checkpoint(path: Path, size: int | None = None) -> tuple[Encoder, Record]:
    record = read_file(path, "checkpoint")
    try:
        family = FAMILIES[record["config"]["model_type"]]
        config = transformers.AutoConfig.for_model(**record["config"])
        preprocessing = record["preprocessing"] | ({"size": check_size(config, size)} if size else {})
        model = pretrained(getattr(transformers, family.model), None, config=config, state_dict=record.pop("weights"))
        encoder = Encoder(model, **preprocessing)
        encoder.unfreeze(record["settings"]["train_blocks"], record["settings"]["head"])
        if encoder.middle:
            encoder.middle.load_state_dict(record.pop("middle"))
        if "correction" in record:
            encoder.correction = Correction(**record.pop("correction")).to(encoder.device)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is a damaged checkpoint ({error!r:.80}): copy or train it again") from None
    return encoder, record


def save_file(path: Path, kind: str, content: Record) -> None:
    with whole_file(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format": f"cat2real {kind}", "version": 1} | content, file)
        except RuntimeError as error:
            raise UserError(f"cannot write {path}: is the disk full?") from error


def read_file(path: Path, kind: str) -> Record:
    """Nothing but tensors and plain values is unpickled, so a file cannot run code."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such {kind}")
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch.load does not check the CRCs
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = int(content["version"]) if intact and content["format"] == f"cat2real {kind}" else None
    except Exception:
        version = None
    if version is None:
        raise UserError(f"{path} is damaged, or is not a cat2real {kind}")
    if version > VERSION:
        raise UserError(f"{path} has format {version}, and this cat2real reads up to {VERSION}: upgrade it")
    return content


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--ckpt", type=Path, help="a checkpoint from one of the stages")
    model.add_argument("--backbone", help="a frozen model: a hub name or a local folder")
    parser.add_argument("--size", type=positive, metavar="PX", help="input side (default: the model's own)")


def load_model(name: str | Path, size: int | None = None) -> tuple[Encoder, Record]:
    """A checkpoint, or a frozen backbone with an empty record."""
    if isinstance(name, Path) or Path(name).is_file() or name.endswith(".pt"):
        return load_checkpoint(Path(name), size)
    return load_backbone(name, size), {}

"""Files of tensors and plain values, with a kind and a format version."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from cat2real.data.writing import whole_file
from cat2real.errors import UserError

Record = dict[str, Any]


def save_file(path: Path, kind: str, version: int, content: Record) -> None:
    with whole_file(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format": f"cat2real {kind}"} | content | {"version": version}, file)
        except RuntimeError as error:
            raise UserError(f"cannot write {path}: is the disk full?") from error


def read_file(path: Path, kind: str, newest: int) -> Record:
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
    if version > newest:
        raise UserError(f"{path} has format {version}, and this cat2real reads up to {newest}: upgrade it")
    return content

"""How an index names its model, and finds it again."""

import os
from contextlib import suppress
from pathlib import Path

from cat2real.errors import UserError
from cat2real.model.checkpoints import Model, load_model
from cat2real.model.encoder import Encoder
from cat2real.recognition.index_file import Metadata


def describe_model(name: str | Path, encoder: Encoder, index: Path) -> Metadata:
    """Where the model is, also as seen from the index, so that the two can move together."""
    local, beside = Path(name).resolve() if Path(name).exists() else None, None
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        beside = local and os.path.relpath(local, index.resolve().parent)
    return {
        "name": str(local or name),
        "beside": beside,
        "preprocessing": encoder.backbone.preprocessing,
        "architecture": encoder.backbone.architecture(),
        "fingerprint": encoder.fingerprint(),
    }


def same_model(first: Metadata, second: Metadata) -> bool:
    """Settings that only one of them has are left out: transformers adds some now and then."""
    ours, theirs = first["architecture"], second["architecture"]
    return first["fingerprint"] == second["fingerprint"] and all(
        ours[key] == theirs[key] for key in ours.keys() & theirs
    )


def model_path(described: Metadata, index: Path) -> str:
    name, beside = described["name"], described["beside"]
    if beside and (index.resolve().parent / beside).exists():
        return str(index.resolve().parent / beside)
    if os.path.isabs(name) and not Path(name).exists():
        raise UserError(
            f"{index} was made with {name}, which is gone: say where it is with --model, or to index with --ckpt"
        )
    return name


def load_index_model(
    index: Path, described: Metadata, name: str | Path | None = None, device: str | None = None
) -> Model:
    """The model that made the index, and no other."""
    name, preprocessing = os.fspath(name or model_path(described, index)), described["preprocessing"]
    model = load_model(name, preprocessing["size"], device, preprocessing["trim"])
    if not same_model(described, describe_model(name, model.encoder, index)):
        raise UserError(
            f"{name} has other weights or preprocessing than the model that made {index}. "
            "Give that one with --model, or run `recognize.py index --rebuild`"
        )
    return model

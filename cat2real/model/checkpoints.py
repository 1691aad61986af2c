"""The enc*.pt format, and the model that a checkpoint or a backbone's name stands for."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cat2real.data.images.copies import copies_among
from cat2real.data.images.margins import Trim
from cat2real.data.pictures import Picture
from cat2real.feedback import note
from cat2real.model.arithmetic import describe_running, use_arithmetic
from cat2real.model.backbones import load_backbone, pack_backbone, unpack_backbone
from cat2real.model.correction import Correction
from cat2real.model.devices import choose_device
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import Encoder, cut_below
from cat2real.model.files import Record, read_file, refusing_damage, save_file
from cat2real.model.middle import MiddleHead
from cat2real.model.netvlad import NetVLADHead

VERSION = 7  # docs/formats.md says what each version adds
HEADS: dict[str, Any] = {"middle": MiddleHead, "words": NetVLADHead, "words_alone": partial(NetVLADHead, alone=True)}
# Where a checkpoint does not say which settings its user chose, they are those that differ from these.
RELEASED_DEFAULTS: Record = dict(
    epochs=2, batch=32, accumulate=1, base_rate=4e-4, layer_decay=0.75, warmup=0.1, weight_decay=0.05, clip=1.0,
    margin=0.2, drop_share=0.05, catalog_share=0.2, augment=0.5, augment_crops=0.5, copies=0, negatives=1, seed=0,
    negative_products="similar", views="dynamic", catalog_queries="augmented", head="whole", loss="triplet",
    temperature=0.05, correction="on", crowding=0.4, least_queries=0, shelf_context="off",
)  # fmt: skip


class Model(NamedTuple):
    encoder: Encoder
    record: Record  # all that a checkpoint holds besides the weights; empty for a frozen backbone

    @property
    def arithmetic(self) -> str:
        """Unless another is asked for."""
        return self.record["arithmetic"] if self.record else "auto"

    @property
    def uses_shelves(self) -> bool:
        """Whether it names a photo's boxes together: see model/context.py."""
        return "heights" in self.record

    def embedder(self, cache_gb: float = 0, workers: int | None = None, arithmetic: str | None = None) -> Embedder:
        """A checkpoint is cut where it was in training, so that it finds what the stages have cached."""
        use_arithmetic(self.encoder.backbone, arithmetic or self.arithmetic, len(self.encoder.blocks))
        note(f"running on {describe_running(self.encoder.backbone)}")
        halves = cut_below(self.encoder, self.record["frozen_blocks"]) if self.record else None
        return Embedder(self.encoder, halves, cache_gb, workers)

    def familiar(self, crops: Sequence[Picture], others: Iterable[Picture] = ()) -> list[Picture]:
        """The crops whose photo this model was trained on, or is among `others`; resized or saved anew too."""
        digests = self.record["photos"].tolist() if self.record else []
        phashes = self.record["sketches"].numpy().tobytes() if self.record else b""
        return copies_among(crops, others, digests, phashes)


def save_checkpoint(path: Path, encoder: Encoder, record: Record) -> None:
    additions = {
        part.stored_as: {name: tensor.cpu() for name, tensor in part.state_dict().items()}
        for part in (encoder.pooling, encoder.finish)
        if part.stored_as
    }
    save_file(path, "checkpoint", VERSION, record | additions | pack_backbone(encoder.backbone, path))


def read_record(path: Path) -> Record:
    """All that the file holds, brought up to date. No other code knows of older formats."""
    record = read_file(path, "checkpoint", VERSION)
    with refusing_damage(path, "checkpoint"):
        settings, depth = record["settings"], record["config"]["num_hidden_layers"]
        blocks = settings["train_blocks"]
    older = dict(
        arithmetic="fp32",  # it keeps the very scores that it has always given
        frozen_blocks=depth // 2 if blocks is None else depth - blocks,
        sketches=torch.empty(0, dtype=torch.uint8),
        preset=None,
        chosen={name: value for name, value in settings.items() if value != RELEASED_DEFAULTS.get(name)},
    )
    return older | record


def load_checkpoint(path: Path, size: int | None = None, device: str | None = None) -> Model:
    return unpack_model(path, read_record(path), size, device)


def unpack_model(path: Path, record: Record, size: int | None, device: str | None) -> Model:
    """It takes the weights out of the `record` of the file at `path`."""
    with refusing_damage(path, "checkpoint"):
        backbone = unpack_backbone(record, size).to(choose_device(device))
        cut = record["frozen_blocks"]
        pooling = next((head(backbone, cut, record.pop(name)) for name, head in HEADS.items() if name in record), None)
        finish = Correction(**record.pop("correction")) if "correction" in record else None
    return Model(Encoder(backbone, pooling, finish).requires_grad_(False), record)


def load_model(name: str | Path, size: int | None = None, device: str | None = None, trim: Trim = "plain") -> Model:
    """A checkpoint, which has its own way of trimming, or a frozen backbone."""
    if isinstance(name, Path) or Path(name).is_file() or name.endswith(".pt"):
        return load_checkpoint(Path(name), size, device)
    return Model(Encoder(load_backbone(name, size, trim).to(choose_device(device))), {})

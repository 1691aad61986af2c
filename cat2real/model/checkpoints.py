"""The enc*.pt format, and the model that a checkpoint or a backbone's name stands for."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cat2real.data.copies import copies_among
from cat2real.data.margins import Trim
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.extensions.correction import Correction
from cat2real.extensions.middle import MiddleHead
from cat2real.extensions.words import WordsHead
from cat2real.feedback import note
from cat2real.model.arithmetic import describe_running, use_arithmetic
from cat2real.model.backbones import load_backbone, pack_backbone, unpack_backbone
from cat2real.model.devices import choose_device
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import Encoder
from cat2real.model.files import Record, read_file, save_file
from cat2real.model.halves import cut_below

VERSION = 5  # docs/formats.md says what each version adds. A file is written in the lowest that can hold it
HEADS: dict[str, Any] = {"middle": MiddleHead, "words": WordsHead, "words_alone": partial(WordsHead, alone=True)}


class Model(NamedTuple):
    encoder: Encoder
    record: Record  # all that a checkpoint holds besides the weights; empty for a frozen backbone

    @property
    def arithmetic(self) -> str:
        """Unless another is asked for. A checkpoint that names none keeps the very scores that it has always given."""
        return self.record.get("arithmetic", "fp32") if self.record else "auto"

    @property
    def uses_shelves(self) -> bool:
        """Whether it names a photo's boxes together: see extensions/context.py."""
        return "heights" in self.record

    def embedder(self, cache_gb: float = 0, workers: int | None = None, arithmetic: str | None = None) -> Embedder:
        """A checkpoint is cut where it was in training, so that it finds what the stages have cached."""
        use_arithmetic(self.encoder.backbone, arithmetic or self.arithmetic, len(self.encoder.blocks))
        note(f"running on {describe_running(self.encoder.backbone)}")
        halves = cut_below(self.encoder, trained_from(self.record, len(self.encoder.blocks))) if self.record else None
        return Embedder(self.encoder, halves, cache_gb, workers)

    def familiar(self, crops: Sequence[Picture], others: Iterable[Picture] = ()) -> list[Picture]:
        """The crops whose photo this model was trained on, or is among `others`; resized or saved anew too."""
        digests = self.record["photos"].tolist() if self.record else []
        sketches = self.record["sketches"].numpy().tobytes() if "sketches" in self.record else b""
        return copies_among(crops, others, digests, sketches)


def trained_from(record: Record, depth: int) -> int:
    """The lowest block that trained. Formats 1 and 2 give it only by way of their settings."""
    blocks = record["settings"]["train_blocks"]
    return record.get("frozen_blocks", depth // 2 if blocks is None else depth - blocks)


def save_checkpoint(path: Path, encoder: Encoder, record: Record) -> None:
    additions = {
        part.stored_as: {name: tensor.cpu() for name, tensor in part.state_dict().items()}
        for part in (encoder.pooling, encoder.finish)
        if part.stored_as
    }
    version = 3 if encoder.trim == "plain" else 2 if encoder.pooling.stored_as else 1
    if isinstance(encoder.pooling, WordsHead) or "heights" in record:
        version = 4
    if encoder.backbone.focus:
        version = 5
    save_file(path, "checkpoint", version, record | additions | pack_backbone(encoder.backbone, path))


def read_record(path: Path) -> Record:
    return read_file(path, "checkpoint", VERSION)


def load_checkpoint(path: Path, size: int | None = None, device: str | None = None) -> Model:
    record = read_record(path)
    try:
        backbone = unpack_backbone(record, size).to(choose_device(device))
        cut = trained_from(record, len(backbone.blocks))
        pooling = next((head(backbone, cut, record.pop(name)) for name, head in HEADS.items() if name in record), None)
        finish = Correction(**record.pop("correction")) if "correction" in record else None
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is a damaged checkpoint ({error!r:.80}): copy or train it again") from None
    return Model(Encoder(backbone, pooling, finish).requires_grad_(False), record)


def load_model(name: str | Path, size: int | None = None, device: str | None = None, trim: Trim = "plain") -> Model:
    """A checkpoint, which has its own way of trimming, or a frozen backbone."""
    if isinstance(name, Path) or Path(name).is_file() or name.endswith(".pt"):
        return load_checkpoint(Path(name), size, device)
    return Model(Encoder(load_backbone(name, size, trim).to(choose_device(device))), {})

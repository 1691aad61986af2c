"""Files of tensors and plain values, with a kind and a format version. Only reading a tensor imports torch."""

import pickle
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cat2real.data.writing import whole_file
from cat2real.errors import UserError, refuse_newer
from cat2real.feedback import is_leader

Record = dict[str, Any]


def save_file(path: Path, kind: str, version: int, content: Record) -> None:
    import torch

    with whole_file(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format": f"cat2real {kind}"} | content | {"version": version}, file)
        except RuntimeError as error:
            raise UserError(f"cannot write {path}: is the disk full?") from error


def read_file(path: Path, kind: str, newest: int) -> Record:
    """Nothing but tensors and plain values is unpickled, so a file cannot run code."""
    import torch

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
    refuse_newer(path, version, newest)
    return content


@contextmanager
def refusing_damage(path: Path, kind: str) -> Iterator[None]:
    """For taking apart what `read_file` has given."""
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise UserError(f"the GPU has no room for {path}: free its memory, or choose another --device") from None
        raise UserError(f"{path} is a damaged {kind} ({error!r:.80}): copy or train it again") from None


class WithoutTensors(pickle.Unpickler):
    """It imports nothing that the file names, so the file cannot run code. A tensor comes out as None."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *_: None

    def persistent_load(self, place: object) -> None:
        return None


def plain_values(path: Path) -> dict[str, Any] | None:
    """Read without torch; None if that fails. `read_file` says why, when it is opened in earnest."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(WithoutTensors(archive.open(name)).load())
    except Exception:
        return None


class ResumeFile:
    """The state of an unfinished training. `identity` tells it from every other by its `run`."""

    KIND, VERSION = "resume file", 3

    def __init__(self, path: Path, identity: Record, every: float) -> None:
        self.path, self.identity, self.every, self.saved = path, identity, every, time.monotonic()

    def read(self) -> Record:
        return read_file(self.path, self.KIND, self.VERSION)

    def save_if_due(self, state: Callable[[], Record]) -> None:
        """At most once in `every` seconds."""
        if is_leader() and time.monotonic() - self.saved >= self.every:
            save_file(self.path, self.KIND, self.VERSION, self.identity | state())
            self.saved = time.monotonic()

"""A checkpoint's plain values, read without torch."""

import pickle
import zipfile
from pathlib import Path
from typing import Any


class WithoutTensors(pickle.Unpickler):
    """It imports nothing that the file names, so the file cannot run code. A tensor comes out as None."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *_: None

    def persistent_load(self, place: object) -> None:
        return None


def plain_values(path: Path) -> dict[str, Any] | None:
    """None if the file cannot be read so. files.py says why, when it is opened in earnest."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(WithoutTensors(archive.open(name)).load())
    except Exception:
        return None
